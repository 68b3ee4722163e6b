"""Judges what a template can do from its `{{ }}` actions, without running it. In doubt, the answer is "it can"."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import orjson

from reconciler.api.data import Json, Object

# Functions that answer differently for equal inputs.
UNSTABLE = re.compile(
    r"(rand|gen)[A-Z]\w*|lookup|getHostByName|now|ago|uuidv4|htpasswd|bcrypt|encryptAES|shuffle"
)

# An unclosed string or comment takes the rest of the text, so that no input is scanned twice.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?|`[^`]*+`?' + r"|'(?:[^'\\\n]|\\.)*+'?"
_ACTION = re.compile(rf"\{{\{{(?:-\s)?(?:/\*.*?(?:\*/|\Z)|((?:{_STRING}|[^}}]|\}}(?!\}}))*+))", re.DOTALL)
_TOKEN = re.compile(rf"{_STRING}|[\w.$]+", re.DOTALL)
_FILE_READ = re.compile(r"\.Files\.(Get|GetBytes|Lines|Glob)\Z")
_FIXED_START = re.compile(r'["`]([^"`*?\[{\\]*)')
_MOST_PREFIXES = 1000

_PRINTED = re.compile(
    rb"""^[ -]*namespace: ["']?\{\{ *\$?\.Release\.Namespace *(\| *quote *)?\}\}["']? *\r?$""", re.MULTILINE
)
_MAY_READ_NAMESPACE = re.compile(rb"\bRelease\b(?!\.(Name|Service|IsInstall|IsUpgrade|Revision)\b)")
# Through these, a template's output becomes a string that can be hashed or encoded.
_INCLUDES_A_FILE = re.compile(rb"\bTemplate\b|templates/")
# Charts often build a context with `dict "Release" .Release`. Whatever reads that still says `.Release`.
_FORWARDED_RELEASE = re.compile(rb'"Release" {1,9}[\w$.]{0,99}\.Release\b(?!\.)')
_WHOLE_RELEASE = re.compile(rb'\{\{[^{}]{0,500}(\.Release\b(?!\.)|["`]Release\\?["`])')
_DEFINES = re.compile(rb"\{\{-?\s*(define|block)\b")


@dataclass(slots=True)
class TemplateUsage:
    """Adds up what the scanned templates call and read."""

    unstable: set[str] = field(default_factory=set)
    tpl: bool = False
    file_prefixes: set[str] = field(default_factory=set)  # Of the paths given to `.Files`; "" for any path.

    def scan(self, template: str) -> None:
        for action in _ACTION.findall(template):
            tokens = _TOKEN.findall(action)
            for token, following in zip(tokens, [*tokens[1:], ""], strict=False):
                self._note(token, following)
        if len(self.file_prefixes) > _MOST_PREFIXES:  # Each file of the chart is compared with each prefix.
            self.file_prefixes = {""}

    def _note(self, token: str, following: str) -> None:
        if token[0] in '"`':
            if token[1:-1] == "Files":
                self.file_prefixes.add("")
            elif "{{" in token:  # Perhaps an argument of `tpl`.
                self.unstable.update(filter(UNSTABLE.fullmatch, re.findall(r"[\w.$]+", token)))
                if "Files" in token:
                    self.file_prefixes.add("")
        elif _FILE_READ.search(token) and (start := _FIXED_START.match(following)):
            self.file_prefixes.add(start[1])
        elif "Files" in token.split("."):
            self.file_prefixes.add("")
        elif token == "tpl":
            self.tpl = True
        elif UNSTABLE.fullmatch(token):
            self.unstable.add(token)


def strings(value: Json) -> Iterator[str]:
    """Yields every key and every string within a value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from strings(item)
    elif isinstance(value, list):
        for item in value:
            yield from strings(item)


def is_portable(files: Mapping[str, bytes]) -> bool:
    """Whether a chart only prints its namespace after `namespace:`, so that one render can serve all namespaces."""
    texts = {n: data for n, data in files.items() if b"{{" in data and not n.endswith("templates/NOTES.txt")}
    included = any(map(_INCLUDES_A_FILE.search, texts.values()))
    for name, text in texts.items():
        direct = "templates" in name.split("/") and not (included or _DEFINES.search(text))
        if _MAY_READ_NAMESPACE.search(_PRINTED.sub(b"", text) if direct else text):
            return False
    return True


def reads_revision(text: bytes) -> bool:
    """Whether a template may read `.Release.Revision`.

    One that takes `.Release` as a whole may print it, or pass it to a template in another file.
    """
    if b"Release" not in text:
        return False
    return b"Release.Revision" in text or bool(_WHOLE_RELEASE.search(_FORWARDED_RELEASE.sub(b"", text)))


def holds_template(values: Object) -> bool:
    """Whether values hold a template, which a chart could run through `tpl`."""
    return b"{{" in orjson.dumps(values)
