"""Shows how two versions of an object differ, without showing a secret.

`unified` gives a text diff. `field_changes` lists the fields that differ, with no context, so that clusters
whose objects differ elsewhere still show the same change.
"""

import difflib
import re
from collections.abc import Iterator
from typing import NamedTuple

from reconciler.api.data import Json, Object, encode, leaves
from reconciler.api.secrecy import HIDDEN, Secrecy, Shape
from reconciler.api.yaml_writer import write_documents

_ABSENT = object()
UNKNOWN = "(unknown)"  # Stands for a value that differs from one render to the next.


def unified(before: Object | None, after: Object | None, secrecy: Secrecy) -> list[str]:
    """Returns the lines of a unified diff. Of secret values, they say which differ but not what they are."""
    if secrecy.hides_anything:
        old = before and _masked(before, after or _ABSENT, (), secrecy, "old")
        after = after and _masked(after, before or _ABSENT, (), secrecy, "new")
        before = old
    old_lines, new_lines = (write_documents([obj]).splitlines() if obj else [] for obj in (before, after))
    return list(difflib.unified_diff(old_lines, new_lines, lineterm=""))[2:]


def _masked(value: Json, counterpart: Json, shape: Shape, secrecy: Secrecy, side: str) -> Json:
    """Returns one side of a change with its secrets replaced. `counterpart` is the other side."""
    if isinstance(value, dict):
        others = counterpart if isinstance(counterpart, dict) else {}
        names = secrecy.keys(shape, value, others)
        return {
            names[key]: _masked(item, others.get(key, _ABSENT), (*shape, key), secrecy, side)
            for key, item in value.items()
        }
    if isinstance(value, list):
        pairs = zip(value, _counterparts(value, counterpart), strict=True)
        return [_masked(item, other, (*shape, None), secrecy, side) for item, other in pairs]
    if value is _ABSENT or value == UNKNOWN or secrecy.shows(shape, value):
        return value
    return HIDDEN if value == counterpart or counterpart is _ABSENT else f"(hidden, {side} value)"


def _counterparts(items: list[Json], others: Json) -> list[Json]:
    """Returns the member of `others` that corresponds to each item: by its name, or else by its index."""
    if not isinstance(others, list):
        return [_ABSENT] * len(items)
    names = _by_name(items)
    named = _by_name(others)
    if names and named and (len(items) != len(others) or list(names) == list(named)):
        return [named.get(name, _ABSENT) for name in names]
    return [others[index] if index < len(others) else _ABSENT for index in range(len(items))]


class FieldChange(NamedTuple):
    path: str
    before: Json
    after: Json

    def described(self) -> Object:
        """Returns the change as JSON data, without a side that lacks the field."""
        return {key: value for key, value in self._asdict().items() if value is not _ABSENT}


class _Field(NamedTuple):
    """One place in two versions of an object."""

    path: str
    shape: Shape
    before: Json
    after: Json


def path_to(parent: str, key: str) -> str:
    if re.fullmatch(r"[\w-]+|\(hidden key( \d+)?\)", key):
        return f"{parent}.{key}" if parent else key
    return f"{parent}[{encode(key).decode()}]"


def field_changes(before: Json, after: Json, secrecy: Secrecy) -> Iterator[FieldChange]:
    """Yields each field that differs, without any value or key that must be hidden."""
    return _changes(_Field("", (), before, after), secrecy)


def _changes(field: _Field, secrecy: Secrecy) -> Iterator[FieldChange]:
    path, shape, before, after = field
    if before is not _ABSENT and after is not _ABSENT and encode(before) == encode(after):
        return
    if parts := _parts(field, secrecy):
        for part in parts:
            yield from _changes(part, secrecy)
    elif secrecy.hides_anything:
        sides = _masked(before, after, shape, secrecy, "old"), _masked(after, before, shape, secrecy, "new")
        if any(map(_is_all_hidden, sides)):
            before, after = (side if side is _ABSENT or side == UNKNOWN else HIDDEN for side in sides)
        else:
            before, after = sides
        yield FieldChange(path, before, after)
    else:
        yield FieldChange(path, before, after)


def _is_all_hidden(masked: Json) -> bool:
    values = set(leaves(masked))
    return bool(values) and values <= {HIDDEN, "(hidden, old value)", "(hidden, new value)"}


def blurred(one: Json, other: Json) -> Json:
    """Returns what two renders of the same input agree on, with UNKNOWN where they differ."""
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        return {key: blurred(value, other[key]) for key, value in one.items()}
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        return list(map(blurred, one, other))
    return one if one == other else UNKNOWN


def unknown_paths(value: Json, secrecy: Secrecy) -> Iterator[str]:
    waiting = [_Field("", (), value, value)]
    while waiting:
        field = waiting.pop()
        if field.before == UNKNOWN:
            yield field.path
        waiting += _parts(field, secrecy)


def _parts(field: _Field, secrecy: Secrecy) -> list[_Field]:
    """Pairs the children of two maps or lists. Values that cannot be paired have none."""
    path, shape, before, after = field
    if secrecy.hides_anything and _ABSENT in (before, after) and _has_secret(field, secrecy):
        before, after = ({} if side is _ABSENT else side for side in (before, after))
    if isinstance(before, dict) and isinstance(after, dict):
        return [
            _Field(path_to(path, name), (*shape, key), before.get(key, _ABSENT), after.get(key, _ABSENT))
            for key, name in secrecy.keys(shape, before, after).items()
        ]
    if not (isinstance(before, list) and isinstance(after, list)):
        return []
    old = _by_name(before)
    new = _by_name(after)
    below = (*shape, None)
    # Order can matter, as among init containers.
    same_order = [name for name in old if name in new] == [name for name in new if name in old]
    if old and new and same_order and all(secrecy.shows((*below, "name"), name) for name in old | new):
        return [
            _Field(f"{path}[name={name}]", below, old.get(name, _ABSENT), new.get(name, _ABSENT))
            for name in old | new
        ]
    if len(before) != len(after):
        return []
    return [_Field(f"{path}[{index}]", below, item, after[index]) for index, item in enumerate(before)]


def _has_secret(field: _Field, secrecy: Secrecy) -> bool:
    value = field.after if field.before is _ABSENT else field.before
    return bool(_masked(value, _ABSENT, field.shape, secrecy, "") != value)


def _by_name(items: list[Json]) -> Object:
    named = {i["name"]: i for i in items if isinstance(i, dict) and isinstance(i.get("name"), str)}
    return named if len(named) == len(items) else {}
