"""Shows how two versions of an object differ, without showing a secret.

`unified` gives a text diff. `field_changes` lists the fields that differ, with no context, so that clusters
whose objects differ elsewhere still show the same change.
"""

import difflib
import re
from collections.abc import Iterator
from typing import NamedTuple

from reconciler.api.data import Json, Object, encode, leaves
from reconciler.api.secrecy import HIDDEN, shown_keys
from reconciler.api.yaml_writer import write_documents

_ABSENT = object()
UNKNOWN = "(unknown)"  # Stands for a value that differs from one render to the next.


def unified(
    before: Object | None, after: Object | None, *, secret: bool, public: Object | None = None
) -> list[str]:
    """Returns the lines of a unified diff.

    If `secret`, the lines say which values differ but not what they are, except for the values of `public`, a
    manifest that is known to hold no secret.
    """
    if secret:
        known = set(leaves(public or {}))
        before, after = _masked(before, after, "old", known), _masked(after, before, "new", known)
    old, new = (write_documents([obj]).splitlines() if obj else [] for obj in (before, after))
    return list(difflib.unified_diff(old, new, lineterm=""))[2:]


def _masked(obj: Object | None, other: Object | None, side: str, known: set[Json]) -> Object | None:
    def mask(value: Json, counterpart: Json) -> Json:
        if isinstance(value, dict):
            counterparts = counterpart if isinstance(counterpart, dict) else {}
            names = shown_keys(value, counterparts)
            return {names[key]: mask(item, counterparts.get(key, _ABSENT)) for key, item in value.items()}
        if isinstance(value, list):
            by_index = dict(enumerate(counterpart)) if isinstance(counterpart, list) else {}
            return [mask(item, by_index.get(index, _ABSENT)) for index, item in enumerate(value)]
        if value in known:
            return value
        return HIDDEN if value == counterpart or counterpart is _ABSENT else f"(hidden, {side} value)"

    if obj is None:
        return None
    masked: Object = mask(obj, other or _ABSENT)
    for key in obj["metadata"].keys() & {"name", "namespace"}:
        masked["metadata"][key] = obj["metadata"][key]
    return masked | {key: obj[key] for key in ("apiVersion", "kind")}


class FieldChange(NamedTuple):
    path: str
    before: Json
    after: Json

    def described(self) -> Object:
        """Returns the change as JSON data, without a side that lacks the field."""
        return {key: value for key, value in self._asdict().items() if value is not _ABSENT}


def path_to(parent: str, key: str) -> str:
    if re.fullmatch(r"[\w-]+|\(hidden key( \d+)?\)", key):
        return f"{parent}.{key}" if parent else key
    return f"{parent}[{encode(key).decode()}]"


def field_changes(before: Json, after: Json, *, secret: bool, path: str = "") -> Iterator[FieldChange]:
    """Yields each field that differs. If `secret`, a change has no value and no key that must be hidden."""
    if before is not _ABSENT and after is not _ABSENT and encode(before) == encode(after):
        return
    if parts := _parts(before, after, path, secret):
        for below, old, new in parts:
            yield from field_changes(old, new, secret=secret, path=below)
    elif secret:
        yield FieldChange(path, _hidden(before), _hidden(after))
    else:
        yield FieldChange(path, before, after)


def blurred(one: Json, other: Json) -> Json:
    """Returns what two renders of the same input agree on, with UNKNOWN where they differ."""
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        return {key: blurred(value, other[key]) for key, value in one.items()}
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        return list(map(blurred, one, other))
    return one if one == other else UNKNOWN


def unknown_paths(value: Json, path: str = "") -> Iterator[str]:
    if value == UNKNOWN:
        yield path
    for below, item, _ in _parts(value, value, path, secret=True):
        yield from unknown_paths(item, below)


def _hidden(value: Json) -> Json:
    return value if value is _ABSENT or value == UNKNOWN else HIDDEN


def _parts(before: Json, after: Json, path: str, secret: bool) -> list[tuple[str, Json, Json]]:
    """Pairs the children of two maps or lists as (path, old, new). Values that cannot be paired have none."""
    if secret and _ABSENT in (before, after):
        before, after = ({} if side is _ABSENT else side for side in (before, after))
    if isinstance(before, dict) and isinstance(after, dict):
        names = shown_keys(before, after) if secret else {key: key for key in sorted(before | after)}
        return [
            (path_to(path, name), before.get(key, _ABSENT), after.get(key, _ABSENT))
            for key, name in names.items()
        ]
    if not (isinstance(before, list) and isinstance(after, list)):
        return []
    old, new = _by_name(before), _by_name(after)
    # Order can matter, as among init containers.
    same_order = [name for name in old if name in new] == [name for name in new if name in old]
    if old and new and same_order and not secret:  # A name is a value, and so may be secret.
        return [
            (f"{path}[name={name}]", old.get(name, _ABSENT), new.get(name, _ABSENT)) for name in old | new
        ]
    if len(before) != len(after):
        return []
    return [(f"{path}[{index}]", item, after[index]) for index, item in enumerate(before)]


def _by_name(items: list[Json]) -> Object:
    named = {i["name"]: i for i in items if isinstance(i, dict) and isinstance(i.get("name"), str)}
    return named if len(named) == len(items) else {}
