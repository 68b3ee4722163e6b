"""Shows how two versions of an object differ, without showing a secret."""

import difflib

from reconciler.api.data import Json, Object, leaves
from reconciler.api.secrecy import HIDDEN, shown_keys
from reconciler.api.yaml_writer import write_documents

_ABSENT = object()


def unified(
    before: Object | None, after: Object | None, *, secret: bool, public: Object | None = None
) -> list[str]:
    """Lines of a unified diff.

    If `secret`, they say which values differ but not what they are, except for the values of `public`, a
    manifest that is known to hold no secret.
    """
    if secret:
        known = set(leaves(public or {}))
        before, after = _masked(before, after, "old", known), _masked(after, before, "new", known)
    old, new = (write_documents([obj]).splitlines() if obj else [] for obj in (before, after))
    return list(difflib.unified_diff(old, new, lineterm=""))[2:]


def _masked(obj: Object | None, other: Object | None, side: str, known: set[Json]) -> Object | None:
    def mask(value: Json, twin: Json) -> Json:
        if isinstance(value, dict):
            twins = twin if isinstance(twin, dict) else {}
            names = shown_keys(value, twins)
            return {names[key]: mask(item, twins.get(key, _ABSENT)) for key, item in value.items()}
        if isinstance(value, list):
            by_index = dict(enumerate(twin)) if isinstance(twin, list) else {}
            return [mask(item, by_index.get(index, _ABSENT)) for index, item in enumerate(value)]
        if value in known:
            return value
        return HIDDEN if value == twin or twin is _ABSENT else f"(hidden, {side} value)"

    if obj is None:
        return None
    masked: Object = mask(obj, other or _ABSENT)
    masked["metadata"] |= {
        key: obj["metadata"][key] for key in ("name", "namespace") if key in obj["metadata"]
    }
    return masked | {key: obj[key] for key in ("apiVersion", "kind")}
