"""Finds a manifest that ran into another one because the `---` between them is missing or mistyped.

The result is often valid YAML in which one of the two objects no longer appears, and a sync would delete it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from reconciler.api.data import Json, Object, dig
from reconciler.api.kinds import BUILT_IN_GROUPS, group_of

_Path = tuple[str | int, ...]

_FIRST_KEYS = ("apiVersion", "kind", "metadata", "spec", "data")
_ADD_SEPARATOR = "put '---' on a line of its own, not indented, between the two"
_ADD_DASH = "start each item with '- '"


class RepeatedKey(NamedTuple):
    """A key that was written again in the same map. As in kubectl, the later value counts."""

    holder: Object
    key: str
    overwritten: Json
    line: int


class LostManifest(NamedTuple):
    place: int | _Path  # A line, or the way to a key.
    problem: str
    remedy: str


def find_lost_manifest(root: Json, repeated: Sequence[RepeatedKey]) -> LostManifest | None:
    by_holder: defaultdict[int, list[RepeatedKey]] = defaultdict(list)
    for repeat in repeated:
        by_holder[id(repeat.holder)].append(repeat)
    for at, manifest in _manifest_places(root, ()):
        repeats = by_holder.get(id(manifest), [])
        if any(map(_changes_identity, repeats)):
            problem = f"a second manifest overwrites the one above it, starting with {repeats[0].key!r}"
            return LostManifest(repeats[0].line, problem, _ADD_DASH if at else _ADD_SEPARATOR)
        if inside := _indented_manifest(manifest):
            problem = "a second manifest is indented, which makes it a part of the one above it"
            return LostManifest((*at, *inside), problem, f"remove the indentation, and {_ADD_SEPARATOR}")
    return None


def _manifest_places(value: Json, at: _Path) -> Iterator[tuple[_Path, Object]]:
    """The document itself, and the items of a List."""
    if not isinstance(value, dict):
        return
    yield at, value
    if "kind" in value and isinstance(value.get("items"), list):
        for index, item in enumerate(value["items"]):
            yield from _manifest_places(item, (*at, "items", index))


def _changes_identity(repeat: RepeatedKey) -> bool:
    """Charts repeat keys by accident, and helm installs them. That is harmless if the object stays the same."""
    manifest, earlier = repeat.holder, repeat.overwritten
    later = manifest[repeat.key]
    if repeat.key == "metadata":
        named = dig(earlier, "name") or dig(earlier, "generateName")
        fields = ("name", "generateName", "namespace")
        return bool(named) and any(dig(earlier, field) != dig(later, field) for field in fields)
    if not earlier or "kind" not in manifest or not ("metadata" in manifest or "items" in manifest):
        return False
    if repeat.key == "apiVersion":
        return group_of(str(earlier)) != group_of(str(later))
    return repeat.key in ("kind", "items") and earlier != later


def _indented_manifest(manifest: Object) -> _Path:
    """The way to a manifest that starts in the middle of a map at the end of this one, or () if none does.

    A manifest that is embedded on purpose has a map to itself. Custom resources embed them in many shapes,
    so only their top-level fields are searched.
    """
    if not _is_complete(manifest) or "items" in manifest:
        return ()
    built_in = group_of(manifest["apiVersion"]) in BUILT_IN_GROUPS
    at: _Path = ()
    value: Json = manifest
    while value and isinstance(value, dict | list) and (built_in or not at):
        step = next(reversed(value)) if isinstance(value, dict) else len(value) - 1
        at = (*at, step)
        value = value[step]
        if _is_complete(value) and next(iter(value)) not in _FIRST_KEYS:
            return (*at, "apiVersion")
    return ()


def _is_complete(value: Json) -> bool:
    identity = (dig(value, "apiVersion"), dig(value, "kind"), dig(value, "metadata", "name"))
    return all(isinstance(part, str) for part in identity)
