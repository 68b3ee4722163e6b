"""Undoes edits that a forced apply cannot, because someone else's field excludes ours.

After `kubectl set env --from`, an entry has `valueFrom` where Git has `value`; applying gives it both, and
the server refuses. So it is with probe types, volume sources, renumbered ports and much else. Rather
than list the cases, this asks the server by dry runs for the fewest fields that have to go.
"""

import re
from collections.abc import Iterator

from reconciler.converge import fields
from reconciler.kube.client import JSON_PATCH, Client
from reconciler.kube.errors import ApiError
from reconciler.model.data import Json, Object, clone

Place = tuple[str | int, ...]

_MOST_TRIALS = 100
_NOT_CONTENT = ("apiVersion", "kind", "metadata", "status")


async def resolve(
    client: Client, path: str, live: Object, body: Object, manager: str, refusal: ApiError
) -> bool:
    """Removes the excluding fields and sets ours in one patch. False if no removal makes the object valid."""
    managed = fields.union([entry.get("fieldsV1") or {} for entry in fields.entries(live)])
    extras: list[Place] = []
    merged = _merge(_content(live), _content(body), managed, (), extras)
    trials = 0

    async def send(removed: list[Place], *, dry_run: bool) -> bool:
        nonlocal trials
        trials += 1
        result = _without(merged, removed)
        patch = [
            {
                "op": "replace",
                "path": "/metadata/resourceVersion",
                "value": live["metadata"]["resourceVersion"],
            }
        ]
        patch += [{"op": "add", "path": f"/{key}", "value": result.get(key)} for key in merged]
        query = {"fieldManager": manager, **({"dryRun": "All"} if dry_run else {})}
        try:
            await client.send("PATCH", path, patch, query=query, content_type=JSON_PATCH)
        except ApiError as error:
            if dry_run and error.status == 422:
                return False
            raise
        return True

    for removed in _suspects(extras, refusal):
        if await send(removed, dry_run=True):
            break
    else:
        return False
    needed = None
    while needed != removed:  # Again and again, since one field may be valid only beside another.
        needed = removed
        for place in needed:
            if trials > _MOST_TRIALS:
                return False
            if await send(fewer := [other for other in removed if other != place], dry_run=True):
                removed = fewer
    return await send(removed, dry_run=False)


def _content(obj: Object) -> Object:
    return {key: value for key, value in obj.items() if key not in _NOT_CONTENT}


def _merge(live: Json, ours: Json, managed: Object, at: Place, extras: list[Place]) -> Json:
    """What applying `ours` would give. Adds to `extras` each place that only the live object has."""
    keys = [fields.list_key(step) for step in managed if step[0] == "k"]
    if isinstance(live, dict) and isinstance(ours, dict) and (managed or not ours or at == ()):
        extras += [(*at, key) for key in live if key not in ours]
        return live | {
            k: _merge(live.get(k), v, managed.get(f"f:{k}", {}), (*at, k), extras) for k, v in ours.items()
        }
    if not (keys and isinstance(live, list) and isinstance(ours, list)):
        return ours
    merged, unmatched = [], list(ours)
    for index, item in enumerate(live):
        key = {name: item.get(name) for name in keys[0]}
        # A key that the manifest leaves out, such as a port's protocol, has its default.
        twin = next(
            (o for o in unmatched if all(o.get(name, value) == value for name, value in key.items())), None
        )
        if twin is None:
            extras.append((*at, index))
            merged.append(item)
        else:
            unmatched.remove(twin)
            below: Object = next(
                (v for k, v in managed.items() if k[0] == "k" and fields.list_key(k) == key), {}
            )
            merged.append(_merge(item, twin, below or {".": {}}, (*at, index), extras))
    return merged + unmatched


def _suspects(extras: list[Place], refusal: ApiError) -> Iterator[list[Place]]:
    """Ever wider sets, starting beside the fields that the server named."""
    named = [re.sub(r"\[.*?\]", "", cause.field).split(".") for cause in refusal.causes]
    previous: list[Place] = []
    for levels_up in range(1, max(map(len, named), default=0) + 1):
        prefixes = [path[:-levels_up] for path in named]
        near = [
            p for p in extras if any([s for s in p if isinstance(s, str)][: len(x)] == x for x in prefixes)
        ]
        if near != previous:
            yield (previous := near)


def _without(obj: Object, places: list[Place]) -> Object:
    result: Object = clone(obj)
    for *parents, last in sorted(
        places, key=lambda place: [str(step).zfill(9) for step in place], reverse=True
    ):
        node: Json = result
        for step in parents:
            node = node[step]
        del node[last]
    return result
