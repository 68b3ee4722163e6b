"""How kubectl types an unquoted YAML scalar. Its rules are neither YAML 1.1's nor 1.2's."""

import base64
import math
import re
import struct
from decimal import Decimal

Scalar = str | int | float | bool | None

_SPELLINGS: dict[Scalar, str] = {True: "y yes true on", False: "n no false off", None: "~ null"}
_WORDS: dict[str, Scalar] = {
    spelling: value
    for value, words in _SPELLINGS.items()
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
}
_WORDS[""] = None
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_OCTAL = re.compile(r"[-+]?0[0-7]+")
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+|0|[1-9][0-9]{0,19})")
_SIGNED_BINARY = re.compile(r"0b([-+][01]+)")
_FLOAT = re.compile(r"[-+]?(\.[0-9]++|[0-9]++(\.[0-9]*+)?)([eE][-+]?[0-9]++)?")
_BARE_FRACTION = re.compile(r"\.[0-9]++(?:_[0-9]++)*+([eE][-+]?[0-9]++(?:_[0-9]++)*+)?")
_TAG = "tag:yaml.org,2002:"
_TAG_TYPES: dict[str, tuple[type, ...]] = {
    _TAG + "bool": (bool,),
    _TAG + "float": (int, float),
    _TAG + "int": (int,),
    _TAG + "null": (type(None),),
}
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103
# JSON may hold these as they are, but YAML refuses them, or folds them with the spaces around them.
_NOT_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


def json_as_yaml(data: bytes) -> bytes:
    """Returns JSON that keeps its meaning when it is read as YAML, as helm's values and an apply's body are."""
    if data.isascii() and b"\x7f" not in data:
        return data
    return _NOT_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", data.decode()).encode()


def plain(text: str) -> Scalar:
    """Returns the value of an unquoted scalar. Raises ValueError for `.inf` and `.nan`, which JSON lacks."""
    value = resolve(text)
    return number(value) if type(value) is int or type(value) is float else value


def tagged(text: str, tag: str) -> Scalar:
    """Returns the value of a scalar with an explicit tag. Raises ValueError if the two disagree."""
    if tag == _TAG + "binary":
        data = base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
        # Go replaces each invalid byte, where Python's "replace" takes a run of them as one.
        return re.sub("[\udc80-\udcff]", "\ufffd", data.decode(errors="surrogateescape"))
    if tag not in _TAG_TYPES:
        return text
    if type(resolve(text)) not in _TAG_TYPES[tag]:
        raise ValueError("not a value of its tag")
    return plain(text)


def resolve(text: str) -> Scalar:
    """Returns what YAML makes of an unquoted scalar, before JSON narrows it."""
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789":
        return text
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    if text[0] == "." and not _BARE_FRACTION.fullmatch(text):
        return text
    digits = text.replace("_", "")
    whole = _integer(digits)
    if whole is not None and -(2**63) <= whole < 2**64:
        return whole
    if _FLOAT.fullmatch(digits) and math.isfinite(real := float(digits)):
        return real
    return text


def number(value: float) -> int | float:
    """Makes an integer of a whole number that fits 64 bits, and a float of any other. Raises ValueError."""
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError("not a finite number")
        if not value.is_integer():
            return value
        value = int(Decimal(repr(value)))  # A float travels as its shortest digits, not its exact value.
    return value if -(2**63) <= value < 2**63 else float(value)


def key_text(key: float | bool) -> str:
    """Returns the text that a number or a boolean becomes when it is a map's key."""
    if not isinstance(key, float):
        return str(key).lower()
    if math.isnan(key):
        return ".nan"
    if abs(key) >= _FLOAT32_OVERFLOW:
        return ".inf" if key > 0 else "-.inf"
    # Go's shortest %g of a 32-bit float.
    bits = struct.pack("f", key)
    (single,) = struct.unpack("f", bits)
    spellings = (f"{single:.{places}e}" for places in range(9))
    shortest = next(s for s in spellings if struct.pack("f", float(s)) == bits)
    return format(Decimal(shortest), "f") if -4 <= int(shortest.partition("e")[2]) < 6 else shortest


def _integer(digits: str) -> int | None:
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _INTEGER.fullmatch(digits):
        return int(digits, 0)
    if signed := _SIGNED_BINARY.fullmatch(digits):
        return int(signed[1], 2)
    return None
