"""Growing, jittered delays between attempts."""

import random


class Backoff:
    """Counts failures in a row. Each doubles the delay, from `first` up to `longest` seconds."""

    __slots__ = ("_first", "_longest", "attempts")

    def __init__(self, first: float = 0.25, longest: float = 15.0) -> None:
        self._first = first
        self._longest = longest
        self.attempts = 0

    def next_delay(self) -> float:
        self.attempts += 1
        return exponential(self.attempts, self._first, self._longest) * random.uniform(0.8, 1)

    def reset(self) -> None:
        self.attempts = 0


def exponential(attempt: int, first: float, longest: float, factor: float = 2.0) -> float:
    """Returns the delay after the given attempt, counting from 1."""
    return min(longest, first * factor ** min(attempt - 1, 32))
