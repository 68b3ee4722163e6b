"""Reads a chart repository's `index.yaml`.

An index can hold tens of megabytes of descriptions, so only three fields of each version are ever built.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import yaml

from reconciler.api import limits
from reconciler.api.errors import ReconcilerError

_OPENING = (yaml.MappingStartEvent, yaml.SequenceStartEvent)
_CLOSING = (yaml.MappingEndEvent, yaml.SequenceEndEvent)
_MOST_DEPTH = 100


class Release(NamedTuple):
    url: str
    sha256: str


Index = dict[str, dict[str, Release]]  # Chart name -> version -> release.


def read_index(data: bytes) -> Index | None:
    """None if this is no index, as when a server answers with a login page."""
    reader = _Reader(yaml.CSafeLoader(data).get_event)
    try:
        return reader.index()
    except (yaml.YAMLError, ValueError):
        return None


class _Reader:
    """Each method is given a node's first event, and consumes the rest of that node."""

    def __init__(self, next_event: Callable[[], Any]) -> None:
        self._next_event = next_event
        self._values = 0

    def _next(self) -> Any:
        event = self._next_event()
        self._values += type(event) not in _CLOSING
        if self._values > limits.INDEX_VALUES:
            problem = f"the chart repository's index passes the limit of {limits.INDEX_VALUES:,} values"
            raise ReconcilerError(f"{problem}; name the chart's archive by its URL")
        return event

    def index(self) -> Index | None:
        self._next()  # The stream starts.
        if type(self._next()) is not yaml.DocumentStartEvent:
            return None
        for key, event in self._pairs(self._next()):
            if key == "entries":
                return {name: self._versions(versions) for name, versions in self._pairs(event)}
            self._text(event)
        return None

    def _versions(self, event: Any) -> dict[str, Release]:
        versions: dict[str, Release] = {}
        for item in self._items(event):
            urls, fields = [], {}
            for key, value in self._pairs(item):
                if key == "urls":
                    urls = [self._text(url) for url in self._items(value)]
                else:
                    fields[key] = self._text(value)
            if urls and fields.get("version") and fields.get("removed") != "true":
                sha256 = fields.get("digest", "").removeprefix("sha256:").lower()
                versions.setdefault(fields["version"], Release(urls[0], sha256 if len(sha256) == 64 else ""))
        return versions

    def _pairs(self, event: Any) -> Iterator[tuple[str, Any]]:
        for key in self._items(event, yaml.MappingStartEvent):
            yield self._text(key), self._next()

    def _items(self, event: Any, kind: type = yaml.SequenceStartEvent) -> Iterator[Any]:
        if type(event) is not kind:
            self._text(event)
            return
        while type(item := self._next()) not in _CLOSING:
            yield item

    def _text(self, event: Any) -> str:
        """A scalar as written, so that version 1.10 stays 1.10. Anything else is skipped."""
        depth = int(type(event) in _OPENING)
        while depth:
            kind = type(self._next())
            depth += (kind in _OPENING) - (kind in _CLOSING)
            if depth > _MOST_DEPTH:
                raise ValueError
        return getattr(event, "value", "")
