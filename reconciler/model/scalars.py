"""How kubectl types an unquoted YAML scalar. Its rules are neither YAML 1.1's nor 1.2's."""

import math
import re

Scalar = str | int | float | bool | None

_SPELLINGS = {True: "y yes true on", False: "n no false off", None: "~ null"}
_WORDS: dict[str, Scalar] = {
    spelling: value
    for value, words in _SPELLINGS.items()
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None}
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_OCTAL = re.compile(r"[-+]?0[0-7]+")
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+|0|[1-9][0-9]*)")
_SIGNED_BINARY = re.compile(r"0b([-+][01]+)")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_BARE_FRACTION = re.compile(r"\.[0-9]+(_[0-9]+)*([eE][-+]?[0-9]+(_[0-9]+)*)?")
_LONGEST_NUMBER = 400


def plain(text: str) -> Scalar:
    """The value of an unquoted scalar. Raises ValueError for `.inf` and `.nan`, which JSON cannot hold."""
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789" or len(text) > _LONGEST_NUMBER:
        return text
    if _NOT_FINITE.fullmatch(text):
        raise ValueError(text)
    if text[0] == "." and not _BARE_FRACTION.fullmatch(text):
        return text
    digits = text.replace("_", "")
    whole = _integer(digits)
    if whole is not None and -(2**63) <= whole < 2**64:
        return number(whole)
    if _FLOAT.fullmatch(digits) and math.isfinite(real := float(digits)):
        return number(real)
    return text


def number(value: float) -> int | float:
    """Whole numbers that fit 64 bits are integers, and all others are floats."""
    return int(value) if -(2**63) <= value < 2**63 and value == int(value) else float(value)


def _integer(digits: str) -> int | None:
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _INTEGER.fullmatch(digits):
        return int(digits, 0)
    if signed := _SIGNED_BINARY.fullmatch(digits):
        return int(signed[1], 2)
    return None
