"""Shows how two versions of an object differ, without showing a secret."""

import difflib

from reconciler.model.data import Json, Object
from reconciler.model.yaml_writer import write_documents

_ABSENT = object()


def unified(before: Object | None, after: Object | None, *, secret: bool) -> list[str]:
    """Lines of a unified diff. If `secret`, they say which values differ but not what they are."""
    if secret:
        before, after = _masked(before, after, "old"), _masked(after, before, "new")
    old, new = (write_documents([obj]).splitlines() if obj else [] for obj in (before, after))
    return list(difflib.unified_diff(old, new, lineterm=""))[2:]


def _masked(obj: Object | None, other: Object | None, side: str) -> Object | None:
    if obj is None:
        return None
    masked: Object = _mask(obj, other or _ABSENT, side)
    masked["metadata"] |= {
        key: obj["metadata"][key] for key in ("name", "namespace") if key in obj["metadata"]
    }
    return masked | {key: obj[key] for key in ("apiVersion", "kind")}


def _mask(value: Json, other: Json, side: str) -> Json:
    if isinstance(value, dict):
        others = other if isinstance(other, dict) else {}
        return {key: _mask(item, others.get(key, _ABSENT), side) for key, item in value.items()}
    if isinstance(value, list):
        padded = [*(other if isinstance(other, list) else ()), *[_ABSENT] * len(value)]
        return [_mask(item, twin, side) for item, twin in zip(value, padded, strict=False)]
    return "(hidden)" if value == other or other is _ABSENT else f"(hidden, {side} value)"
