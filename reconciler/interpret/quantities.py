"""Reads and writes Kubernetes quantities such as `250m` and `1Gi`, exactly."""

import math
import re
from collections.abc import Iterable
from fractions import Fraction
from typing import Literal, NamedTuple

from reconciler.api.data import Json

Notation = Literal["binary", "decimal", "exponent"]

_BINARY = ("", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei")
_DECIMAL = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_SUFFIXES = {power: suffix for suffix, power in _DECIMAL.items()}
_NANO = 10**9
_QUANTITY = re.compile(
    r"([-+]?(?:[0-9]{1,64}\.?[0-9]{0,64}|\.[0-9]{1,64}))(?:[eE]([-+]?[0-9]{1,3})|([KMGTPE]i|[numkMGTPE]?))"
)


class Quantity(NamedTuple):
    value: Fraction
    notation: Notation = "decimal"

    def __str__(self) -> str:
        """Writes the canonical form: no fraction, and the largest suffix that allows it."""
        if not self.value:
            return "0"
        if self.notation == "binary" and self.value.denominator == 1 and abs(self.value) >= 1024:
            digits, steps = _strip(int(self.value), 1024, len(_BINARY) - 1)
            return f"{digits}{_BINARY[steps]}"
        digits, steps = _strip(int(self.value * _NANO), 1000, len(_DECIMAL) - 1)
        power = 3 * steps - 9
        return f"{digits}e{power}" if self.notation == "exponent" and power else f"{digits}{_SUFFIXES[power]}"


def parse(given: Json) -> Quantity:
    """Reads a quantity, rounded up to billionths as Kubernetes does. Raises ValueError."""
    match = _QUANTITY.fullmatch(str(given))
    if match is None:
        raise ValueError("a quantity is malformed")
    number, exponent, suffix = match.groups()
    notation: Notation
    if exponent:
        scale, notation = Fraction(10) ** int(exponent), "exponent"
    elif suffix in _DECIMAL:
        scale, notation = Fraction(10) ** _DECIMAL[suffix], "decimal"
    else:
        scale, notation = Fraction(1024) ** _BINARY.index(suffix), "binary"
    return Quantity(round_up(Fraction(number) * scale, _NANO), notation)


def round_up(value: Fraction, parts: int) -> Fraction:
    """Rounds away from zero, to a whole number of `parts` of a unit."""
    return Fraction(math.ceil(abs(value) * parts), parts) * (-1 if value < 0 else 1)


def add(terms: Iterable[Json]) -> str:
    """Returns the sum, in the notation of the first term that is not zero."""
    present = [quantity for quantity in map(parse, terms) if quantity.value]
    total = sum((quantity.value for quantity in present), Fraction())
    return str(Quantity(total, present[0].notation)) if present else "0"


def compare(left: Json, right: Json) -> int:
    difference = parse(left).value - parse(right).value
    return (difference > 0) - (difference < 0)


def _strip(digits: int, base: int, most: int) -> tuple[int, int]:
    steps = 0
    while steps < most and digits % base == 0:
        digits, steps = digits // base, steps + 1
    return digits, steps
