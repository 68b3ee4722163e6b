"""Reads and edits at JSON pointers, where an absent path is no error."""

from collections.abc import Iterable

from reconciler.api.annotations import Step, assign
from reconciler.api.data import Json, Object, clone


def _steps(obj: Object, pointer: str) -> tuple[tuple[Step, ...], Json]:
    steps: list[Step] = []
    node: Json = obj
    for part in (part.replace("~1", "/").replace("~0", "~") for part in pointer.split("/")[1:]):
        if isinstance(node, list) and part.isdecimal():
            steps.append(index := int(part))
            node = node[index] if index < len(node) else None
        else:
            steps.append(part)
            node = node.get(part) if isinstance(node, dict) else None
    return tuple(steps), node


def value_at(obj: Object, pointer: str) -> Json:
    return _steps(obj, pointer)[1]


def without(obj: Object, pointers: Iterable[str]) -> Object:
    """A list item is blanked rather than removed, so that the other pointers keep their meaning."""
    copy: Object = clone(obj)
    for pointer in pointers:
        steps, _ = _steps(copy, pointer)
        assign(copy, steps, {} if isinstance(steps[-1], int) else None)
    return copy


def carry_over(desired: Object, live: Object, pointers: Iterable[str]) -> None:
    """Where Git sets an ignored field, gives it the cluster's value."""
    for pointer in pointers:
        steps, declared = _steps(desired, pointer)
        if declared is not None:
            value = value_at(live, pointer)
            assign(desired, steps, _within(value, declared) if steps[0] == "metadata" else value)


def _within(live: Json, declared: Json) -> Json:
    """Labels and annotations that Git does not set stay their owners' alone."""
    if isinstance(live, dict) and isinstance(declared, dict):
        return {key: live[key] for key in declared if key in live}
    return live
