"""Reads one chart's versions from a repository's `index.yaml`, which may be tens of megabytes long."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import yaml

from reconciler.api import limits
from reconciler.api.errors import ReconcilerError
from reconciler.sources.semver import MOST_VERSIONS

_OPENING = (yaml.MappingStartEvent, yaml.SequenceStartEvent)
_CLOSING = (yaml.MappingEndEvent, yaml.SequenceEndEvent)
_MOST_DEPTH = 100
_ENTRIES = re.compile(rb"^entries:(?=\n  [^\s#])", re.MULTILINE)
_TOP_LEVEL_KEY = re.compile(rb"\n[^\s#]")
_NEXT_CHART = re.compile(rb"\n(?:[^\s#]|  (?!-\s)[^\s#])")


class ChartVersion(NamedTuple):
    url: str
    sha256: str


Versions = dict[str, ChartVersion]  # In the order of the index.


def read_versions(index: bytes, name: str) -> Versions | None:
    """Returns None if `index` is no index, as when a server answers with a login page."""
    return _parse(_section(index, name), name) or _parse(index, name)


def _section(index: bytes, name: str) -> bytes:
    """Cuts an index down to one chart, if it is laid out as helm writes it. That takes a fraction of a parse."""
    entries = _ENTRIES.search(index)
    start = index.find(b"\n  %b:\n" % name.encode(), entries.end()) if entries else -1
    if not entries or start < 0 or _TOP_LEVEL_KEY.search(index, entries.end(), start):
        return b""
    end = _NEXT_CHART.search(index, start + 1)
    return b"entries:" + index[start : end.start() + 1 if end else None]


def _parse(index: bytes, name: str) -> Versions | None:
    try:
        return _IndexReader(yaml.CSafeLoader(index).get_event).versions_of(name)
    except (yaml.YAMLError, ValueError):
        return None


def _too_many(limit: str) -> ReconcilerError:
    return ReconcilerError(
        f"the chart repository's index passes the limit of {limit}; name the chart's archive by its URL"
    )


class _IndexReader:
    """Builds only three fields of each version, since an index can hold tens of megabytes of descriptions.

    Each method is given a YAML node's first event, and consumes the rest of that node.
    """

    def __init__(self, next_event: Callable[[], Any]) -> None:
        self._next_event = next_event
        self._values = 0

    def _next(self) -> Any:
        event = self._next_event()
        if type(event) not in _CLOSING:
            self._values += 1
        if self._values > limits.INDEX_VALUES:
            raise _too_many(f"{limits.INDEX_VALUES:,} values")
        return event

    def versions_of(self, name: str) -> Versions | None:
        self._next()  # The stream starts.
        if type(self._next()) is not yaml.DocumentStartEvent:
            return None
        for key, entries in self._pairs(self._next()):
            if key != "entries":
                self._text(entries)
                continue
            for chart, event in self._pairs(entries):
                if chart == name:
                    return self._versions(event)
                self._text(event)
            return {}
        return None

    def _versions(self, event: Any) -> Versions:
        versions: Versions = {}
        for item in self._items(event):
            urls = []
            fields = {}
            for key, value in self._pairs(item):
                if key == "urls":
                    urls = [self._text(url) for url in self._items(value)]
                else:
                    fields[key] = self._text(value)
            if version := fields.get("version"):
                sha256 = fields.get("digest", "").removeprefix("sha256:").lower()
                entry = ChartVersion(urls[0] if urls else "", sha256 if len(sha256) == 64 else "")
                versions.setdefault(version, entry)
            if len(versions) > MOST_VERSIONS:
                raise _too_many(f"{MOST_VERSIONS:,} versions of a chart")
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
        """Returns a scalar as written, so that version 1.10 stays 1.10, and skips any other node."""
        depth = int(type(event) in _OPENING)
        while depth:
            kind = type(self._next())
            depth += (kind in _OPENING) - (kind in _CLOSING)
            if depth > _MOST_DEPTH:
                raise ValueError
        return getattr(event, "value", "")
