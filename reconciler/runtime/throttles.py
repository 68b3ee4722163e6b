"""Remembers which servers have asked, with `Retry-After`, to be left alone for a while."""

import contextlib
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import NamedTuple

from reconciler.runtime import clock

LONGEST_SECONDS = 3600  # A mistaken header must not stop deployments for days.
_DEFAULT_SECONDS = 5  # For a 429 that names no time.


class Throttle(NamedTuple):
    status: int
    until: float  # A Unix time.

    def __str__(self) -> str:
        until = time.strftime("%H:%M:%S", time.gmtime(self.until))
        return f"answered {self.status}, and gets no request until {until} UTC"


class Throttles:
    """Holds the throttle of each server. A client asks `current` before a request, and calls `note` after it."""

    def __init__(self) -> None:
        self.by_server: dict[str, Throttle] = {}

    def current(self, server: str) -> Throttle | None:
        throttle = self.by_server.get(server)
        # The upper bound ends a throttle if the clock is set back.
        return throttle if throttle and 0 < throttle.until - clock.timestamp() <= LONGEST_SECONDS else None

    def note(self, server: str, status: int, headers: Mapping[str, str]) -> Throttle | None:
        """Returns the throttle that an answer imposes, if it imposes one."""
        if status not in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
            return None
        seconds = _retry_after(headers)
        if seconds is None:
            seconds = _DEFAULT_SECONDS if status == HTTPStatus.TOO_MANY_REQUESTS else 0
        if seconds <= 0:
            return None
        return self.impose(server, Throttle(status, clock.timestamp() + min(seconds, LONGEST_SECONDS)))

    def impose(self, server: str, throttle: Throttle) -> Throttle:
        """Never shortens a throttle, since answers to concurrent requests come in any order."""
        current = self.current(server)
        self.by_server[server] = current if current and current.until > throttle.until else throttle
        return self.by_server[server]


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """Reads a number of seconds, or a date. The date is on the server's clock, which may differ from ours."""
    text = headers.get("Retry-After", "").strip()
    if text.isascii() and text.isdecimal():
        return float(text)
    until = http_time(text)
    return None if until is None else until - (http_time(headers.get("Date", "")) or clock.timestamp())


def http_time(text: str) -> float | None:
    """Returns the Unix time of a date in an HTTP header."""
    with contextlib.suppress(ValueError, OverflowError):
        date: datetime = parsedate_to_datetime(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    return None
