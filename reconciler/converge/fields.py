"""`managedFields`: which manager owns what, and the values at those places."""

from collections.abc import Iterator
from functools import lru_cache

import orjson

from reconciler.model.data import Json, Object, deep_merge, dig

OUR_MANAGERS = "reconciler/"


def entries(obj: Object) -> list[Object]:
    found: list[Object] = obj["metadata"].get("managedFields") or []
    return found


def is_ours(entry: Object, manager: str) -> bool:
    return entry.get("manager") == manager and entry["operation"] == "Apply" and not entry.get("subresource")


def owned_by(obj: Object, manager: str) -> Object:
    return next((entry.get("fieldsV1") or {} for entry in entries(obj) if is_ours(entry, manager)), {})


def others(obj: Object, manager: str) -> Iterator[Object]:
    """The entries of everyone else who wrote more than the status."""
    return (e for e in entries(obj) if not is_ours(e, manager) and e.get("subresource") != "status")


def last_rival(obj: Object, manager: str) -> str:
    """Who most recently wrote the object. Times have whole seconds, so a tie goes to an Update."""
    rivals = [entry for entry in others(obj, manager) if entry.get("manager") != manager]
    latest = max(rivals, key=lambda entry: (entry.get("time") or "", entry["operation"]), default={})
    return str(latest.get("manager") or "")


def extended_by_others(obj: Object, manager: str) -> bool:
    sets = (entry.get("fieldsV1") or {} for entry in others(obj, manager) if not entry.get("subresource"))
    return any(fields.keys() - {"f:metadata", "f:status"} for fields in sets)


def union(sets: Iterator[Object] | list[Object]) -> Object:
    merged: Object = {}
    for fields in sets:
        merged = deep_merge(merged, fields)
    return merged


@lru_cache(maxsize=4096)
def list_key(step: str) -> Object:
    """The fields that identify a list item, from a step such as `k:{"name":"web"}`."""
    key: Object = orjson.loads(step[2:])
    return key


def owned_values(obj: Object, manager: str) -> list[Json]:
    """Each place that `manager` owns and the object has, with its value."""
    found: list[Json] = []

    def visit(node: Json, fields: Object, path: tuple[str, ...]) -> None:
        for step, below in fields.items():
            value = _child(node, step)
            if value is None:
                continue
            here = (*path, step)
            if below and (len(below) > 1 or "." not in below):
                visit(value, below, here)
            elif isinstance(value, dict) and (
                step[0] == "k" or any(dig(e, "fieldsV1", *here) for e in entries(obj))
            ):
                found.append((here, {}))  # We own that the map exists, and others own what is in it.
            else:
                found.append((here, value))

    visit(obj, owned_by(obj, manager), ())
    return found


def _child(node: Json, step: str) -> Json:
    if step[0] == "f":
        return node.get(step[2:]) if isinstance(node, dict) else None
    if step == "." or not isinstance(node, list):
        return None
    if step[0] == "k":
        key = list_key(step).items()
        return next((item for item in node if isinstance(item, dict) and key <= item.items()), None)
    return True if step[0] == "v" and orjson.loads(step[2:]) in node else None
