"""Growing, jittered delays between attempts."""

import random


class Backoff:
    __slots__ = ("_first", "_longest", "attempts")

    def __init__(self, first: float = 0.25, longest: float = 15.0) -> None:
        self._first, self._longest = first, longest
        self.attempts = 0

    def next_delay(self) -> float:
        self.attempts += 1
        return min(self._longest, self._first * 2.0 ** min(self.attempts - 1, 32)) * random.uniform(0.8, 1)

    def reset(self) -> None:
        self.attempts = 0
