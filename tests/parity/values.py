"""Writes random values as YAML text, so that each reader makes its own sense of the odd scalars."""

from dataclasses import dataclass

SCALARS = [
    "null", "null", "null", "~", "", "Null", "true", "false", "yes", "No", "on", "OFF", "y", "n",
    "0", "7", "-3", "+4", "010", "08", "0o17", "0x1F", "0b101", "1_000", "1000000", "10000000", "12345678901",
    "9007199254740993", "9223372036854775807", "18446744073709551615", "123456789012345678901234567890",
    "1.0", "1.10", ".5", "5.", "1e3", "1E-7", "1e21", "6.02e+23", "0.1234567890123456789", "1.2.3", "12:30",
    "2024-01-02", "2024-01-02T03:04:05Z", "plain", "two words", "=", "'1'", "'true'", "'null'", "''", '"1e3"',
    "'it''s'", '"tab\\there"', '"line\\nbreak"', '"\\u00e9\\U0001F600\\u2028"', "héllo", "'<b>&'", "'# hash'",
    "'a: b'", "'---'", "!!str 5", "!!float 2", "!!binary aGk=", "[]", "{}", "[1, null, {k: null}]", "[[yes], '2']",
    "|\n  kept\n  lines", ">-\n  folded\n  text", "|+\n  trailing\n",
]  # fmt: skip
KEYS = ["a", "a", "b", "b", "c"]  # Few keys make the layers collide.
ODD_KEYS = ["1", "1.50", "on", "'no'", "x.y", "with space", "ü", "0x10", "'<<'"]
TAGS = ["front", "back"]
SWITCHES = ["true", "true", "false", "false", "null", "'false'"]
TEMPLATES = [
    "'{{ .Release.Name }}'",
    "'r{{ .Release.Revision }}'",
    "'{{ with .Release }}{{ .Revision }}{{ end }}'",
    "'{{ .Files.Get \".env\" }}'",
    "'{{ .Values.a | toJson }}'",
    "fixed",
]


@dataclass
class Scope:
    """The keys under which a chart's subcharts get their values."""

    below: dict[str, "Scope"]


def random_values(chance, scope, *, top=True):
    """Returns nested dicts whose keys and leaves are YAML text."""
    values = _tree(chance, 2)
    for key, odds, make in (
        ("global", 0.5, lambda: _tree(chance, 2)),
        ("exports", 0.3, lambda: {"shared": _tree(chance, 1)}),
        ("text", 0.2, lambda: chance.choice(TEMPLATES)),
        ("extra", 0.4, lambda: chance.choice(SWITCHES)),
        ("enabled", 0.3, lambda: chance.choice(SWITCHES)),
        ("tags", 0.3 * top, lambda: {chance.choice(TAGS): chance.choice(SWITCHES)}),
    ):
        if chance.random() < odds:
            values[key] = make()
    for name, inner in scope.below.items():
        if chance.random() < 0.6:
            values[name] = random_values(chance, inner, top=False)
        elif chance.random() < 0.02:
            values[name] = "null"
    return values


def _tree(chance, depth):
    keys = chance.sample(KEYS, chance.randint(0, 3))
    if chance.random() < 0.15:
        keys.append(chance.choice(ODD_KEYS))
    return {
        key: _tree(chance, depth - 1) if depth and chance.random() < 0.55 else _leaf(chance) for key in keys
    }


def _leaf(chance):
    return "null" if chance.random() < 0.25 else chance.choice(SCALARS)


def as_yaml(values):
    if not values:
        return "{}\n"
    lines = []
    for key, value in values.items():
        if isinstance(value, dict):
            lines.append(f"{key}:\n{indented(as_yaml(value), 2)}")
        else:
            lines.append(f"{key}: {value}\n")
    return "".join(lines)


def indented(text, spaces):
    return "".join(" " * spaces + line for line in text.splitlines(keepends=True))


def values_file(chance, scope):
    """Returns a file's text, now and then empty, in several documents, with anchors, or as Windows saves it."""
    if chance.random() < 0.05:
        return chance.choice(["", "# Nothing.\n", "---\n", "null\n"])
    documents = [random_values(chance, scope) for _ in range(chance.choice([1, 1, 1, 2, 3]))]
    if chance.random() < 0.15:
        documents[0] |= {"base": "&base {a: 1, b: null}", "copy": "{<<: *base, a: 2}", "same": "*base"}
    text = chance.choice(["", "---\n", "# Comment.\n"]) + "---\n".join(map(as_yaml, documents))
    return text.replace("\n", "\r\n") if chance.random() < 0.1 else text
