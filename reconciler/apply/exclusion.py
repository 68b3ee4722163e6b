"""Undoes edits that a forced apply cannot, because someone else's field excludes ours.

After `kubectl set env --from`, an entry has `valueFrom` where Git has `value`; applying gives it both, and
the server refuses. So it is with probe types, volume sources, renumbered ports and much else. Rather
than list the cases, this asks the server by dry runs for the fewest fields that have to go.
"""

import re
from collections.abc import Awaitable, Callable, Iterator

from reconciler.api.data import Json, Object, clone
from reconciler.kube import fields
from reconciler.kube.cluster import ClusterClient
from reconciler.kube.errors import ApiError

Place = tuple[str | int, ...]  # The map keys and list indexes that lead to a field.

_MOST_TRIALS = 100
_NOT_CONTENT = ("apiVersion", "kind", "metadata", "status")


async def resolve(
    kube: ClusterClient,
    path: str,
    live: Object,
    body: Object,
    manager: str,
    refusal: ApiError,
    *,
    dry_run: bool = False,
) -> Object:
    """Removes the excluding fields and sets ours, in one patch. Raises `refusal` if no removal helps."""
    extras: list[Place] = []
    content = _merge_maps(_content(live), _content(body), _managed(live), (), extras)
    named = [re.sub(r"\[[^\[\]]*\]", "", cause.field).split(".") for cause in refusal.causes]
    emptied = named if '"null"' in refusal.message else []
    ours = fields.owned_by(live, manager)
    remnants = [p for p in extras if _is_remnant(p, named, emptied) and fields.owns_part(live, ours, p)]
    trials = 0

    async def send(removed: list[Place], *, dry_run: bool) -> Object:
        result = _without(content, [*remnants, *removed])
        edits = [{"op": "add", "path": f"/{key}", "value": result.get(key)} for key in content]
        return await kube.patch(path, live, edits, manager, dry_run=dry_run)

    async def is_valid_without(removed: list[Place]) -> bool:
        nonlocal trials
        trials += 1
        if trials > _MOST_TRIALS:
            raise refusal
        try:
            await send(removed, dry_run=True)
        except ApiError as error:
            if error.status != 422:
                raise
            return False
        return True

    for suspects in _suspects([place for place in extras if place not in remnants], named):
        if await is_valid_without(suspects):
            return await send(await _fewest(suspects, is_valid_without), dry_run=dry_run)
    raise refusal


def merged(live: Object, body: Object) -> Object:
    """Returns what applying `body` would give, if the apply removed nothing."""
    return _merge_maps(live, body, _managed(live), (), [])


def _managed(live: Object) -> Object:
    return fields.union(map(fields.of, fields.entries(live)))


async def _fewest(places: list[Place], suffice: Callable[[list[Place]], Awaitable[bool]]) -> list[Place]:
    """Returns a subset of `places` that suffices, and from which no single place can be dropped."""
    before = None
    while before != places:  # One pass is not enough, since one field may be valid only beside another.
        before = places
        for place in before:
            fewer = [other for other in places if other != place]
            if await suffice(fewer):
                places = fewer
    return places


def _content(obj: Object) -> Object:
    return {key: value for key, value in obj.items() if key not in _NOT_CONTENT}


def _merge(live: Json, ours: Json, managed: Object, at: Place, extras: list[Place]) -> Json:
    """Returns what applying `ours` would give. Adds to `extras` each place that only the live object has.

    The field sets stand in for the schema: a map or list with no owned parts is replaced whole.
    """
    if isinstance(live, dict) and isinstance(ours, dict) and (managed or not ours):
        return _merge_maps(live, ours, managed, at, extras)
    if isinstance(live, list) and isinstance(ours, list) and any(step[0] == "k" for step in managed):
        return _merge_lists(live, ours, managed, at, extras)
    return ours


def _merge_maps(live: Object, ours: Object, managed: Object, at: Place, extras: list[Place]) -> Object:
    extras += [(*at, key) for key in live if key not in ours]
    merged = dict(live)
    for key, value in ours.items():
        merged[key] = _merge(live.get(key), value, managed.get(f"f:{key}", {}), (*at, key), extras)
    return merged


def _merge_lists(live: Json, ours: Json, managed: Object, at: Place, extras: list[Place]) -> list[Object]:
    owned = [(fields.list_key(step), below) for step, below in managed.items() if step[0] == "k"]
    merged = []
    unmatched = list(ours)
    for index, item in enumerate(live):
        key = {name: item.get(name) for name in owned[0][0]}
        twin = next((other for other in unmatched if fields.has_key(other, key)), None)
        if twin is None:
            extras.append((*at, index))
            merged.append(item)
        else:
            unmatched.remove(twin)
            below: Object = next((below for other, below in owned if other == key), {})
            merged.append(_merge_maps(item, twin, below, (*at, index), extras))
    return merged + unmatched


def _is_remnant(place: Place, named: list[list[str]], emptied: list[list[str]]) -> bool:
    """Returns whether the server refuses the way in which an apply removes a place that Git has dropped.

    An apply leaves behind the parts that others own, and turns a custom resource's emptied map into null.
    `named` holds the paths that the server refused, and `emptied` those that it refused for being null.
    """
    return any(_starts(path, _names(place)) for path in named) or _names(place[:-1]) in emptied


def _suspects(extras: list[Place], named: list[list[str]]) -> Iterator[list[Place]]:
    """Yields ever wider sets of places to remove, starting beside the fields that the server named."""
    previous = None
    for levels_up in range(1, max(map(len, named), default=0) + 1):
        near = [place for place in extras if any(_starts(_names(place), path[:-levels_up]) for path in named)]
        if near != previous:
            previous = near
            yield near


def _names(place: Place) -> list[str]:
    """Returns the place without its list indexes, because the server's may differ from ours."""
    return [step for step in place if isinstance(step, str)]


def _starts(path: list[str], prefix: list[str]) -> bool:
    return path[: len(prefix)] == prefix


def _without(obj: Object, places: list[Place]) -> Object:
    result: Object = clone(obj)
    # Places are removed from the end, so that removing a list item moves none that is still to go.
    for *parents, last in sorted(places, key=lambda place: [str(s).zfill(9) for s in place], reverse=True):
        node: Json = result
        for step in parents:
            node = node[step]
        del node[last]
    return result
