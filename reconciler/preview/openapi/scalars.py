"""Judges a single value: its type, its format and its bounds. No result quotes the value."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from reconciler.api.data import Json, encode
from reconciler.interpret import quantities
from reconciler.preview.openapi.schema import Schema

_MOST_CHOICES_SHOWN = 12

_WORDS = {
    "object": "a map of keys",
    "array": "a list",
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
}
_TYPE_NAMES = {dict: "object", list: "array", str: "string", int: "integer", float: "number", bool: "boolean"}
_SIZES: dict[type, tuple[str, str]] = {
    str: ("Length", "characters"),
    list: ("Items", "items"),
    dict: ("Properties", "keys"),
}

# Each of these accepts all that the server's own check accepts, and some of them accept a little more.
_FORMATS = {
    name: (re.compile(pattern, re.IGNORECASE | re.DOTALL), description)
    for name, pattern, description in (
        ("byte", r"[a-z0-9+/_=\r\n-]*", "base64"),
        ("date", r"\d{4}-\d\d-\d\d", "a date such as 2030-01-31"),
        (
            "date-time",
            r"\d{4}-\d\d-\d\dT\d\d?:\d\d:\d\d(.\d++)?(Z|[+-]\d\d:\d\d).*",
            "a time such as 2030-01-31T12:00:00Z",
        ),
        ("ipv4", r"([0-9a-f]*+:)*+\d++(\.\d++){3}", "an IPv4 address"),
        ("ipv6", r"([0-9a-f]*+:){2,}+[0-9a-f.]*", "an IPv6 address"),
        ("cidr", r"[0-9a-f:.]++/\d+", "a range of addresses such as 10.0.0.0/8"),
        ("uuid", r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", "a UUID"),
    )
}


class Complaint(NamedTuple):
    problem: str  # This follows the name of the field.
    remedy: str = "correct it"


def wrong_type(value: Json, schema: Schema) -> Complaint | None:
    found = _TYPE_NAMES.get(type(value), "")
    if found == schema.type and found:
        return None
    if found == "number" and value.is_integer():
        found = "integer"
    if schema.is_quantity:
        wanted = ["number", "string"]
    elif schema.is_int_or_string:
        wanted = ["integer", "string"]
    else:
        wanted = [schema.type] if schema.type else []
    if not wanted or found in wanted or (found == "integer" and "number" in wanted):
        return None
    expected = " or ".join(_WORDS[each] for each in wanted)
    if not found:
        return Complaint(f"should be {expected}, but is empty", "fill it in, or remove it")
    actual = {"integer": "a number", "number": "a fraction"}.get(found) or _WORDS[found]
    return Complaint(f"should be {expected}, not {actual}", _remedy_for_type(wanted[-1], found))


def _remedy_for_type(wanted: str, found: str) -> str:
    if wanted == "array":
        return "start each item with '- '"
    if wanted == "object" or found in ("object", "array"):
        return "check its indentation"
    if wanted == "string":
        return "quote it"
    return "write it as one, without quotes" if found == "string" else "correct it"


def wrong_content(value: Json, schema: Schema) -> Iterator[Complaint]:
    """Yields what is wrong with a value that has the right type. Patterns are left to the caller."""
    if schema.choices and encode(value) not in schema.encoded_choices:
        choices = [each if isinstance(each, str) else encode(each).decode() for each in schema.choices]
        shown = ", ".join(choice[:60] for choice in choices[:_MOST_CHOICES_SHOWN] if choice)
        more = ", ..." if len(choices) > _MOST_CHOICES_SHOWN else ""
        yield Complaint("is not one of the allowed values", f"use one of {shown}{more}")
    if isinstance(value, str):
        if schema.is_quantity and not _is_quantity(value):
            yield Complaint("should be a quantity such as 250m or 512Mi")
        if schema.format in _FORMATS and not _FORMATS[schema.format][0].fullmatch(value):
            yield Complaint(f"should be {_FORMATS[schema.format][1]}")
    if schema.limits and type(value) in (int, float):
        yield from _out_of_range(value, schema)
    elif schema.limits and type(value) in _SIZES:
        keyword, unit = _SIZES[type(value)]
        if len(value) < (least := schema.limits.get(f"min{keyword}", 0)):
            yield Complaint(f"has too few {unit}", f"give it at least {least}")
        if len(value) > (most := schema.limits.get(f"max{keyword}", len(value))):
            yield Complaint(f"has too many {unit}", f"give it at most {most}")


def _out_of_range(number: float, schema: Schema) -> Iterator[Complaint]:
    if (least := schema.limits.get("minimum")) is not None:
        exclusive = schema.says("exclusiveMinimum")
        if number < least or (exclusive and number == least):
            yield Complaint(f"should be {'more than' if exclusive else 'at least'} {least}")
    if (most := schema.limits.get("maximum")) is not None:
        exclusive = schema.says("exclusiveMaximum")
        if number > most or (exclusive and number == most):
            yield Complaint(f"should be {'less than' if exclusive else 'at most'} {most}")
    factor = schema.limits.get("multipleOf")
    # The server allows for rounding in fractions, so those are not judged.
    if factor and isinstance(factor, int) and isinstance(number, int) and number % factor:
        yield Complaint(f"should be a multiple of {factor}")


def _is_quantity(text: str) -> bool:
    for spelling in (text.strip(), f"0{text.strip()}"):  # The server reads a bare `Gi` as zero.
        with contextlib.suppress(ValueError):
            quantities.parse(spelling)
            return bool(text.strip())
    return False
