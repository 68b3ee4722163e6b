"""Which fields differ between two versions of an object. Unlike a diff it has no context, so that clusters
whose objects differ elsewhere still show the same change."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from reconciler.api.data import Json, Object, encode
from reconciler.api.secrecy import HIDDEN, shown_keys

ABSENT = object()
UNKNOWN = "(unknown)"


class FieldChange(NamedTuple):
    path: str
    before: Json
    after: Json

    def described(self) -> Object:
        """A side that lacks the field is left out."""
        return {key: value for key, value in self._asdict().items() if value is not ABSENT}


def path_to(parent: str, key: str) -> str:
    if re.fullmatch(r"[\w-]+|\(hidden key( \d+)?\)", key):
        return f"{parent}.{key}" if parent else key
    return f"{parent}[{encode(key).decode()}]"


def field_changes(before: Json, after: Json, *, secret: bool, path: str = "") -> Iterator[FieldChange]:
    """If `secret`, they give no value, and only the keys that may be shown."""
    if before is not ABSENT and after is not ABSENT and encode(before) == encode(after):
        return
    if parts := _parts(before, after, path, secret):
        for below, old, new in parts:
            yield from field_changes(old, new, secret=secret, path=below)
    elif secret:
        yield FieldChange(path, _hidden(before), _hidden(after))
    else:
        yield FieldChange(path, before, after)


def blurred(one: Json, other: Json) -> Json:
    """What two renders of the same input agree on."""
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
    return value if value is ABSENT or value == UNKNOWN else HIDDEN


def _parts(before: Json, after: Json, path: str, secret: bool) -> list[tuple[str, Json, Json]]:
    if secret and ABSENT in (before, after):
        before, after = ({} if side is ABSENT else side for side in (before, after))
    if isinstance(before, dict) and isinstance(after, dict):
        names = shown_keys(before, after) if secret else {key: key for key in sorted(before | after)}
        return [
            (path_to(path, name), before.get(key, ABSENT), after.get(key, ABSENT))
            for key, name in names.items()
        ]
    if not (isinstance(before, list) and isinstance(after, list)):
        return []
    old, new = _by_name(before), _by_name(after)
    # A name is a value, and so may be secret. Order can matter, as among init containers.
    if old and new and not secret and [n for n in old if n in new] == [n for n in new if n in old]:
        return [(f"{path}[name={name}]", old.get(name, ABSENT), new.get(name, ABSENT)) for name in old | new]
    if len(before) != len(after):
        return []
    return [(f"{path}[{index}]", item, after[index]) for index, item in enumerate(before)]


def _by_name(items: list[Json]) -> Object:
    named = {i["name"]: i for i in items if isinstance(i, dict) and isinstance(i.get("name"), str)}
    return named if len(named) == len(items) else {}
