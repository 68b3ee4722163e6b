"""Writes one object that exists, with what it takes when a plain apply is not enough."""

import re

from reconciler.converge import adoption, exclusion, fields
from reconciler.converge.item import Item, content
from reconciler.converge.link import Link
from reconciler.converge.scope import Blocked, Refused
from reconciler.kube.errors import ApiError
from reconciler.model.annotations import PREFIX, REPO_LABEL, asks_to_be_kept
from reconciler.model.data import Object, dig, without_nulls
from reconciler.model.kinds import BUILT_IN_GROUPS, HOLDS_DATA

_REPLICA_KEEPER = "reconciler-handover"
_IMMUTABLE = re.compile(
    r"immutable|updates to statefulset spec|may not change once set|cannot change roleRef"
    r"|updates to \w+ are forbidden|pod updates may not change fields|may not be changed in an update"
)


def must_read_first(item: Item) -> bool:
    view = item.view
    return (
        view is None
        or view.inherits
        or item.whole
        or item.manifest.policy.disable_updates
        or _replaces(item)
        or (view.owns_replicas and dig(item.manifest.parse(), "spec", "replicas") is None)
    )


async def create(link: Link, path: str, item: Item, body: Object) -> Object:
    try:
        return await link.create(path, body, item.identity.manager)
    except ApiError as error:
        if not _about_nulls(error, body):
            raise
    return await link.create(path, without_nulls(body), item.identity.manager)


async def update(
    link: Link, path: str, item: Item, body: Object, uid: str, live: Object | None
) -> Object | None:
    """The object as written, or None if it was deleted so that it can be made again."""
    manager = item.identity.manager
    if live:
        live = await _prepare(link, path, item, body, live)
    # The UID refuses another object of the same name; the version, a change since the values that we read.
    guard = {"uid": uid} | (
        {"resourceVersion": live["metadata"]["resourceVersion"]} if live and item.reads_live else {}
    )
    try:
        return await link.apply(path, body | {"metadata": body["metadata"] | guard}, manager)
    except ApiError as error:
        if error.status != 422 or is_race(error):
            raise
        refusal = error
    if _about_nulls(refusal, body):
        return await update(link, path, item, without_nulls(body), uid, None)
    live = await link.client.get(path)
    if live is None or live["metadata"]["uid"] != uid:
        raise refusal
    if refusal.causes and all(_IMMUTABLE.search(cause.message) for cause in refusal.causes):
        await _make_way(link, path, item, live, refusal)
        return None
    if item.key.type in HOLDS_DATA or not await exclusion.resolve(
        link.client, path, live, body, manager, refusal
    ):
        raise refusal
    # That patch made us a second, non-apply manager, whose fields would outlive their removal from Git.
    patched = await link.client.send("GET", path)
    await adoption.inherit(
        link, path, patched, adoption.predecessors(patched, manager, taking_over=False), manager, body
    )
    return await link.apply(path, body | {"metadata": body["metadata"] | {"uid": uid}}, manager)


def is_race(error: ApiError) -> bool:
    """Whether the object is no longer the one that we saw."""
    return error.status == 409 or any(cause.field == "metadata.uid" for cause in error.causes)


def differs(live: Object, trial: Object) -> bool:
    return content(live) != content(trial)


def _replaces(item: Item) -> bool:
    return item.manifest.policy.replace or (item.settings.force and item.key.type not in HOLDS_DATA)


def _about_nulls(error: ApiError, body: Object) -> bool:
    """A null is a value in a custom resource, but only where its schema allows one."""
    return error.status == 422 and '"null"' in error.message and without_nulls(body) != body


async def _prepare(link: Link, path: str, item: Item, body: Object, live: Object) -> Object:
    manager = item.identity.manager
    if _replaces(item):
        donors = [entry for entry in fields.others(live, manager) if not entry.get("subresource")]
    else:
        marked = REPO_LABEL in (body["metadata"].get("labels") or {})  # Not so for a Namespace that we share.
        taking_over = marked and not fields.owned_by(live, manager)
        donors = adoption.predecessors(live, manager, taking_over=taking_over)
        if taking_over and item.key.kind == "Namespace" and not dig(live, "metadata", "labels", REPO_LABEL):
            donors = [e for e in donors if not e["manager"].startswith(fields.OUR_MANAGERS)]
    if donors:
        live = await adoption.inherit(link, path, live, donors, manager, body)
    count = dig(live, "spec", "replicas")
    ours = dig(fields.owned_by(live, manager), "f:spec", "f:replicas") is not None
    if ours and isinstance(count, int) and dig(body, "spec", "replicas") is None:
        # Dropping the field as its only owner would reset it to 1, before an autoscaler could take over.
        metadata = {key: live["metadata"][key] for key in ("name", "resourceVersion")}
        keeper = {"apiVersion": body["apiVersion"], "kind": body["kind"], "metadata": metadata}
        live = await link.apply(path, keeper | {"spec": {"replicas": count}}, _REPLICA_KEEPER)
    return live


async def _make_way(link: Link, path: str, item: Item, live: Object, refusal: ApiError) -> None:
    key = item.key
    problem = f"{', '.join(dict.fromkeys(cause.field for cause in refusal.causes))}: field is immutable"
    holds_data = (
        key.type in HOLDS_DATA
        or key.kind == "StatefulSet"
        or key.group not in BUILT_IN_GROUPS  # A custom resource may stand for a database.
        or (key.kind in ("Secret", "ConfigMap") and fields.extended_by_others(live, item.identity.manager))
    )
    if holds_data or item.manifest.policy.keep or asks_to_be_kept(live["metadata"]):
        raise Refused(f"{problem}; undo the change, or delete the object yourself, since it may hold data")
    if not item.manifest.policy.recreate:
        raise Refused(f'{problem}; undo the change, or annotate the object {PREFIX}recreate: "true"')
    if await link.delete(path, live):
        raise Blocked("waiting for the old object to go, so that it can be created again", hopeful=True)
