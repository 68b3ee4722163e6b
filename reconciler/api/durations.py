"""Durations in Go's notation, as Kubernetes users write them."""

import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_TERM = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ns|us|µs|ms|s|m|h)")


def parse_duration(text: object) -> float:
    """Returns the seconds in a duration such as `1h30m`. Raises ValueError."""
    if text in ("0", 0):
        return 0.0
    if not isinstance(text, str) or not 0 < len(text) < 64 or _TERM.sub("", text):
        raise ValueError("should be a duration with a unit, such as 45s or 1h30m")
    return sum(float(amount) * _UNITS[unit] for amount, unit in _TERM.findall(text))
