"""Finds where a value stands in a file. Parsing again on demand keeps the common path free of positions."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import yaml

Position = tuple[int, str | None]


class _Node(NamedTuple):
    line: int
    scalar: str | None
    children: dict[str, "_Node"] | None  # By key in lower case, or by index.


class _LastFile(threading.local):
    """Each thread keeps one index. Threads that shared one would parse their files again for every lookup."""

    text: str | None = None
    documents: dict[int, _Node] = {}


_LAST = _LastFile()


def locate(text: str, first_line: int, at: Sequence[str | int]) -> Position:
    """The line, and the scalar as typed, at a path in the document that starts on `first_line`."""
    if not (text and at):
        return first_line, None
    if _LAST.text != text:
        _LAST.documents = _index(text)
        _LAST.text = text
    node = _LAST.documents.get(first_line, _Node(first_line, None, None))
    for step in at:
        child = node.children.get(str(step).lower()) if node.children else None
        if child is None:
            return node.line, None
        node = child
    return node.line, node.scalar


def _index(text: str) -> dict[int, _Node]:
    documents: dict[int, _Node] = {}
    loader = yaml.CSafeLoader(text)
    with contextlib.suppress(yaml.YAMLError):  # A JSON stream is not YAML past its first object.
        while (event := loader.get_event()) is not None:
            if isinstance(event, yaml.DocumentStartEvent):
                first: Any = loader.get_event()
                line = first.start_mark.line + 1
                documents[line] = _node(loader, first, line)
    return documents


def _node(loader: Any, event: Any, line: int) -> _Node:
    children: dict[str, _Node] = {}
    if isinstance(event, yaml.MappingStartEvent):
        while not isinstance(key := loader.get_event(), yaml.MappingEndEvent):
            step = getattr(key, "value", "").lower()
            children[step] = _node(loader, loader.get_event(), key.start_mark.line + 1)
    elif isinstance(event, yaml.SequenceStartEvent):
        while not isinstance(item := loader.get_event(), yaml.SequenceEndEvent):
            children[str(len(children))] = _node(loader, item, item.start_mark.line + 1)
    return _Node(line, getattr(event, "value", None), children or None)
