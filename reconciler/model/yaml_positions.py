"""Finds where a value stands in a file. Parsing again on demand keeps the common path free of positions."""

import contextlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import yaml

Position = tuple[int, str | None]
_Positions = dict[tuple[str, ...], Position]


def locate(text: str, first_line: int, at: Sequence[str | int]) -> Position:
    """The line, and the scalar as typed, at a path in the document that starts on `first_line`."""
    positions = _index(text).get(first_line, {}) if at else {}
    path = tuple(str(step).lower() for step in at)
    for length in range(len(path), 0, -1):
        if found := positions.get(path[:length]):
            return found if length == len(path) else (found[0], None)
    return first_line, None


@lru_cache(maxsize=1)
def _index(text: str) -> dict[int, _Positions]:
    documents: dict[int, _Positions] = {}
    loader = yaml.CSafeLoader(text)
    with contextlib.suppress(yaml.YAMLError):  # A JSON stream is not YAML past its first object.
        while (event := loader.get_event()) is not None:
            if isinstance(event, yaml.DocumentStartEvent):
                first: Any = loader.get_event()
                line = first.start_mark.line + 1
                _visit(loader, first, (), line, documents.setdefault(line, {}))
    return documents


def _visit(loader: Any, event: Any, path: tuple[str, ...], line: int, positions: _Positions) -> None:
    positions[path] = (line, getattr(event, "value", None))
    if isinstance(event, yaml.MappingStartEvent):
        while not isinstance(key := loader.get_event(), yaml.MappingEndEvent):
            step = getattr(key, "value", "").lower()
            _visit(loader, loader.get_event(), (*path, step), key.start_mark.line + 1, positions)
    elif isinstance(event, yaml.SequenceStartEvent):
        index = 0
        while not isinstance(item := loader.get_event(), yaml.SequenceEndEvent):
            _visit(loader, item, (*path, str(index)), item.start_mark.line + 1, positions)
            index += 1
