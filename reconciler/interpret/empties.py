"""Karmada's rule for an empty table, which in Lua may be a map, a list or nothing."""

from collections.abc import Iterable, Iterator

from reconciler.api.data import Json

_DROPPED = object()


def restore_empties(value: Json, *references: Json) -> Json:
    """A nested empty value takes the form that a reference has at its path, and is otherwise dropped."""
    return _restore(value, list(references)) if value else value


def _restore(value: Json, references: list[Json]) -> Json:
    if not isinstance(value, dict | list):
        return value
    if not value:
        found = list(_with_items(references))
        return {} if {} in found else [] if [] in found else _DROPPED
    if isinstance(value, list):
        return [item for each in value if (item := _restore(each, references)) is not _DROPPED]
    maps = [each for each in _with_items(references) if isinstance(each, dict)]
    restored = ((key, _restore(item, [m[key] for m in maps if key in m])) for key, item in value.items())
    return {key: item for key, item in restored if item is not _DROPPED}


def _with_items(values: Iterable[Json]) -> Iterator[Json]:
    """A path leaves out list indexes, so the items of a list stand where the list does."""
    for value in values:
        yield value
        if isinstance(value, list):
            yield from _with_items(value)
