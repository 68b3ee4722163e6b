"""Waiting on conditions."""

import time


def until(condition, timeout=30, *, describe=None):
    """Calls `condition` until it gives a true value, and returns that. `describe()` explains a time-out."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"not true within {timeout} s; last: {describe() if describe else value!r}")
        time.sleep(0.05)
    return value
