"""What has happened lately: releases and decisions. Losing it changes nothing."""

import contextlib
from pathlib import Path

import orjson

from reconciler.api.data import Object
from reconciler.runtime import clock
from reconciler.runtime.files import write_atomically

_MOST_EVENTS = 5000
_NAMED_CLUSTERS = 20


class History:
    """Keeps the newest events, in memory and in a file of the state directory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._started = clock.timestamp()
        self._events: dict[tuple[str, ...], Object] = {}
        self._unsaved = False
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            self._events = {
                (*_key(event), str(event["time"])): event for event in orjson.loads(path.read_bytes())
            }

    @property
    def events(self) -> list[Object]:
        return list(self._events.values())

    def add(
        self, event: str, repo: str, bundle: str, *, commit: str = "", cluster: str = "", message: str = ""
    ) -> None:
        """One release is one event, however many clusters take it."""
        new = {
            "time": clock.timestamp(),
            "event": event,
            "repo": repo,
            "bundle": bundle,
            "commit": commit,
            "message": message,
        }
        key = _key(new) if cluster else (*_key(new), str(new["time"]))
        kept = self._events.setdefault(key, new | {"clusters": [], "count": 0})
        if cluster:
            kept["count"] += 1
            kept["clusters"] = [*kept["clusters"], cluster][:_NAMED_CLUSTERS]
        if len(self._events) > _MOST_EVENTS:
            del self._events[next(iter(self._events))]
        self._unsaved = True

    def since_start(self, event: str) -> list[Object]:
        return [each for each in self.events if each["event"] == event and each["time"] >= self._started]

    def save(self) -> None:
        if self._unsaved:
            with contextlib.suppress(OSError):
                write_atomically(self._path, orjson.dumps(self.events))
                self._unsaved = False


def _key(event: Object) -> tuple[str, ...]:
    return event["event"], event["repo"], event["bundle"], event["commit"], event["message"]
