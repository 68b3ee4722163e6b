"""Writes one object, with what it takes when a plain apply is not enough."""

import logging
from collections.abc import Awaitable, Callable

from reconciler.api.annotations import REPO_LABEL
from reconciler.api.data import Object, dig, without_nulls
from reconciler.api.kinds import HOLDS_DATA, NAMESPACE
from reconciler.converge import fields
from reconciler.converge.applying import adoption, creation, exclusion, hand_edits, recreation
from reconciler.converge.item import Item
from reconciler.converge.link import Link
from reconciler.kube.errors import ApiError

log = logging.getLogger(__name__)

_REPLICA_KEEPER = "reconciler-handover"


def must_read_first(item: Item) -> bool:
    view = item.view
    return (
        view is None
        or view.inherits
        or item.whole
        or item.manifest.policy.disable_updates
        or _replaces(item)
        or (view.headless and recreation.wants_an_address(item.manifest.parse()))
        or (view.owns_replicas and dig(item.manifest.parse(), "spec", "replicas") is None)
    )


async def create(link: Link, path: str, item: Item, body: Object) -> Object:
    return await _minding_nulls(lambda sent: creation.create(link, path, sent, item.identity.manager), body)


async def apply(link: Link, path: str, item: Item, body: Object, *, dry_run: bool = False) -> Object:
    return await _minding_nulls(
        lambda sent: link.apply(path, sent, item.identity.manager, dry_run=dry_run), body
    )


async def update(
    link: Link, path: str, item: Item, body: Object, uid: str, live: Object | None
) -> Object | None:
    """The object as written, or None if it was deleted so that it can be made again."""
    adopting = live is not None and _takes_over(item, body, live)
    guard = {"uid": uid}  # Refuses another object of the same name.
    if live:
        live = await _prepare(link, path, item, body, live)
        if recreation.is_headless(live, item.identity.manager) and recreation.wants_an_address(body):
            await recreation.make_way(link, path, item, body, live, ["spec.clusterIP"])
            return None
        if item.reads_live or adopting:  # Refuses a change since the values, or the owner, that we read.
            guard["resourceVersion"] = live["metadata"]["resourceVersion"]
    try:
        written: Object | None = await apply(link, path, item, _guarded(body, guard))
    except ApiError as error:
        if error.status != 422 or is_race(error):
            raise
        written = await _overcome(link, path, item, body, uid, error)
    if written and adopting:
        log.info("adopted %s, which was there already", item.key)
        return await adoption.take_shared_fields(link, path, written, item.identity.manager)
    if written and item.reads_live:
        # A later commit may change the ignore rules, and then no longer shows which values were Git's.
        return await hand_edits.take_committed(link, path, item, body, written)
    return written


def is_race(error: ApiError) -> bool:
    """Whether the object is no longer the one that we saw."""
    return error.status == 409 or any(cause.field == "metadata.uid" for cause in error.causes)


def may_be_exclusion(item: Item, refusal: ApiError) -> bool:
    """Whether to look for other managers' fields whose removal would make the server accept ours."""
    if refusal.status != 422 or recreation.immutable_fields(refusal):
        return False
    # Others' fields are not ours to trade for admission.
    return item.key.type not in HOLDS_DATA and not refusal.by_policy


def donors(item: Item, body: Object, live: Object) -> list[Object]:
    """The entries of `managedFields` whose fields go, unless Git sets them."""
    manager = item.identity.manager
    if _replaces(item):
        return list(fields.others(live, manager))
    found = adoption.predecessors(live, manager, taking_over=_takes_over(item, body, live))
    if dig(live, "metadata", "labels", REPO_LABEL) == item.identity.label:
        # Our object has lost its `managedFields`, so the untracked fields include those of other managers.
        found = [entry for entry in found if entry["manager"] != adoption.UNTRACKED]
    if item.key.type == NAMESPACE:  # Other repositories may declare it too.
        return [
            e for e in found if e["manager"] == manager or not e["manager"].startswith(fields.OUR_MANAGERS)
        ]
    return found


def replicas_to_keep(link: Link, item: Item, body: Object, live: Object) -> int | None:
    """Dropping the field as its only owner would reset it to 1, before an autoscaler could take over."""
    resource, count = link.catalog.preferred.get(item.key.type), dig(live, "spec", "replicas")
    dropped = isinstance(count, int) and dig(body, "spec", "replicas") is None
    return count if dropped and resource and resource.scalable else None


def _takes_over(item: Item, body: Object, live: Object) -> bool:
    marked = dig(body, "metadata", "labels", REPO_LABEL) is not None  # Not so for a Namespace that we share.
    return marked and not fields.owned_by(live, item.identity.manager)


def _replaces(item: Item) -> bool:
    return item.manifest.policy.replace or (item.settings.force and item.key.type not in HOLDS_DATA)


def _guarded(body: Object, guard: Object) -> Object:
    return body | {"metadata": body["metadata"] | guard}


async def _minding_nulls(send: Callable[[Object], Awaitable[Object]], body: Object) -> Object:
    """A null is a value in a custom resource, but only where its schema allows one."""
    try:
        return await send(body)
    except ApiError as error:
        if error.status != 422 or '"null"' not in error.message or without_nulls(body) == body:
            raise
    return await send(without_nulls(body))


async def _prepare(link: Link, path: str, item: Item, body: Object, live: Object) -> Object:
    manager = item.identity.manager
    if found := donors(item, body, live):
        live = await adoption.inherit(link, path, live, found, manager, body)
    live = await hand_edits.take_committed(link, path, item, body, live)
    count = replicas_to_keep(link, item, body, live)
    if count is not None and fields.owns_replicas(live, manager):
        metadata = {key: live["metadata"][key] for key in ("name", "resourceVersion")}
        keeper = {"apiVersion": body["apiVersion"], "kind": body["kind"], "metadata": metadata}
        live = await link.apply(path, keeper | {"spec": {"replicas": count}}, _REPLICA_KEEPER)
    return live


async def _overcome(
    link: Link, path: str, item: Item, body: Object, uid: str, refusal: ApiError
) -> Object | None:
    manager, live = item.identity.manager, await link.client.get(path)
    if live is None or live["metadata"]["uid"] != uid:
        raise refusal
    if immutable := recreation.immutable_fields(refusal):
        await recreation.make_way(link, path, item, body, live, immutable)
        return None
    if not may_be_exclusion(item, refusal):
        raise refusal
    patched = await exclusion.resolve(link, path, live, body, manager, refusal)
    # That patch made us a second, non-apply manager, whose fields would outlive their removal from Git.
    own_patches = adoption.predecessors(patched, manager, taking_over=False)
    await adoption.inherit(link, path, patched, own_patches, manager, body)
    return await apply(link, path, item, _guarded(body, {"uid": uid}))
