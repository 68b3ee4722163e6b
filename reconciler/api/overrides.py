"""Eno's overrides: conditional edits of a manifest, and the paths that they name."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from reconciler.api import limits
from reconciler.api.data import Json, Object, clone


class Where(NamedTuple):
    """The list items whose `field` equals `value`, or all of them if there is no field."""

    field: str = ""
    value: str = ""


Step = str | int | Where

_STEP = re.compile(
    r"""\.(?P<field>[\w-]+) | \[(?: (?P<index>\d{1,9}) | (?P<all>\*)
        | (?:(?P<by>[\w-]+)=)? (?P<quote>['"])(?P<text>.*?)(?P=quote) )\]""",
    re.VERBOSE,
)
_IDENTITY = {("apiVersion",), ("kind",), ("metadata",), ("metadata", "name"), ("metadata", "namespace")}


@dataclass(frozen=True, slots=True)
class Override:
    path: tuple[Step, ...]
    value: Json
    value_expression: str
    condition: str


def parse_overrides(text: str) -> tuple[Override, ...]:
    """Raises ValueError."""
    try:
        entries = clone(json.loads(text))  # Cloning refuses huge numbers and deep nesting.
    except (ValueError, TypeError, RecursionError):
        raise ValueError("should be a JSON list") from None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("should be a JSON list of objects")
    return tuple(map(_parse_entry, entries))


def _parse_entry(entry: Object) -> Override:
    if unknown := entry.keys() - {"path", "value", "valueExpression", "condition"}:
        raise ValueError(f"has the unknown key {min(unknown)!r}")
    path, expression, condition = (entry.get(key, "") for key in ("path", "valueExpression", "condition"))
    if not all(isinstance(text, str) for text in (path, expression, condition)):
        raise ValueError("should give path, valueExpression and condition as text")
    if expression and entry.get("value") is not None:
        raise ValueError("should give value or valueExpression, not both")
    return Override(_parse_path(path), entry.get("value"), expression, condition)


def _parse_path(path: str) -> tuple[Step, ...]:
    steps: list[Step] = []
    position = len("self") if path.startswith("self") else 0
    while position and (match := _STEP.match(path, position)):
        position = match.end()
        if match["index"]:
            steps.append(int(match["index"]))
        elif match["all"] or match["by"]:
            steps.append(Where(match["by"] or "", match["text"] or ""))
        else:
            steps.append(match["field"] or match["text"])
    if not steps or position < len(path):
        raise ValueError(f"has the path {path!r}, which should look like self.spec.ports[name='web'].port")
    if len(steps) > limits.NESTING:
        raise ValueError(f"has a path of more than {limits.NESTING} steps")
    if tuple(steps) in _IDENTITY:
        raise ValueError(f"may not change {path}")
    return tuple(steps)


def assign(node: Json, path: tuple[Step, ...], value: Json) -> None:
    """Sets a value, making maps on the way. None removes it, and the maps that this empties."""
    step, rest = path[0], path[1:]
    for slot in list(_slots(node, step)):
        absent = isinstance(node, dict) and slot not in node
        if value is None and absent:
            continue
        if not rest and value is not None:
            node[slot] = clone(value)
        elif not rest:
            if isinstance(node, dict):
                del node[slot]
        elif not absent or all(isinstance(later, str) for later in rest):
            child = node.setdefault(slot, {}) if absent else node[slot]
            had_content = bool(child)
            assign(child, rest, value)
            if had_content and child == {} and isinstance(node, dict):
                del node[slot]


def _slots(node: Json, step: Step) -> Iterator[str | int]:
    if isinstance(step, str):
        yield from [step] if isinstance(node, dict) else []
    elif isinstance(node, list):
        for index, item in enumerate(node):
            if isinstance(step, int):
                chosen = index == step
            else:
                chosen = not step.field or (isinstance(item, dict) and item.get(step.field) == step.value)
            if chosen:
                yield index
