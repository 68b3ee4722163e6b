"""Removes one object, on positive evidence only: a tombstone, our mark, and the UID that was read."""

import logging
from typing import Literal

from reconciler.converge import fields
from reconciler.converge.link import Link
from reconciler.converge.observer import Feed
from reconciler.converge.scope import Blocked, RepoScope
from reconciler.converge.tasks import together
from reconciler.kube.client import JSON_PATCH, METADATA_LIST
from reconciler.kube.discovery import Resource
from reconciler.kube.errors import ApiError
from reconciler.model.annotations import BUNDLE_MARK, MARKS, REPO_LABEL, asks_to_be_kept
from reconciler.model.data import Object, dig
from reconciler.model.kinds import CRD, HOLDS_DATA, NAMESPACE, Key
from reconciler.model.ledger import Tombstone
from reconciler.telemetry import metrics

log = logging.getLogger(__name__)

Result = Literal["done", "terminating", "replaced", "spared"]

_RACES = 5


async def feed_for(repo: RepoScope, stone: Tombstone) -> Feed | None:
    """None if the cluster no longer has the kind, and so has no such object."""
    link, key = repo.cluster.link, stone.key
    if key.type not in link.catalog.preferred:
        await link.discovery.refresh()
    resource = link.catalog.served.get((stone.api_version, key.kind)) or link.catalog.preferred.get(key.type)
    if resource is None and key.group in link.catalog.failing_groups:
        raise Blocked(f"the API {stone.api_version} is failing, so nothing is known of the object")
    try:
        return await repo.cluster.observer.feed(resource) if resource else None
    except ApiError as error:
        if error.status == 404:
            await link.discovery.refresh()
        raise


def is_ours(repo: RepoScope, live: Object | None) -> bool:
    marked = dig(live, "metadata", "annotations", BUNDLE_MARK) is not None
    return marked and dig(live, "metadata", "labels", REPO_LABEL) == repo.identity.label


async def remove(repo: RepoScope, stone: Tombstone, feed: Feed, *, may_delete: bool) -> Result:
    key = repo.cluster.link.catalog.identify(stone.key)
    async with repo.cluster.link.locks.hold(key):
        for _ in range(_RACES):
            try:
                return await _remove(repo, stone, key, feed, may_delete)
            except ApiError as error:
                if error.status != 409:
                    raise
    raise Blocked("it keeps changing while it is being removed", hopeful=True)


async def _remove(repo: RepoScope, stone: Tombstone, key: Key, feed: Feed, may_delete: bool) -> Result:
    link, path = repo.cluster.link.acting_as(stone.service_account), feed.resource.path_of(key)
    if link.confined_to and key.namespace != link.confined_to:
        return "done"  # It was never ours to write.
    live = await repo.cluster.link.client.get(
        path
    )  # What the account could never write needs no right to forget.
    feed.answered(key, live)
    if live is None or key in repo.index.items or _is_alias(repo, key, live):
        return "done"
    shares_it = key.type == NAMESPACE and fields.owned_by(live, repo.identity.manager)
    if not is_ours(repo, live) and not shares_it:
        return "done"
    if "deletionTimestamp" in live["metadata"]:
        return "terminating"
    if is_ours(repo, live) and not may_delete:
        return "spared"
    permanent = key.type == NAMESPACE and (
        key.name in ("default", link.ledger_namespace) or key.name.startswith("kube-")
    )
    kept = stone.keep or permanent or asks_to_be_kept(live["metadata"])
    if kept or not is_ours(repo, live) or _wanted_by_others(repo, key, live):
        feed.answered(key, await _let_go(repo, link, path, live))
        metrics.PRUNES.labels("kept").inc()
        log.info("%s: %s is kept, and no longer tracked", repo.cluster.name, key)
        return "done"
    if stone.approved_uid not in (None, live["metadata"]["uid"]):
        return "replaced"
    if key.type in (NAMESPACE, CRD):
        await _check_contents(repo, stone, key, live)
    if repo.changing or key in repo.index.items:
        raise Blocked("a newer commit is arriving", hopeful=True)
    remaining = await link.delete(path, live)
    feed.answered(key, remaining)
    metrics.PRUNES.labels("deleted").inc()
    log.info("%s: %s is deleted", repo.cluster.name, key)
    return "terminating" if remaining else "done"


def _is_alias(repo: RepoScope, key: Key, live: Object) -> bool:
    """Whether a declared object is this one, served under another API group."""
    for resource, feed in repo.cluster.observer.feeds.items():
        twin = Key(resource.group, resource.kind, key.namespace, key.name)
        seen = feed.objects.get(twin)
        if seen and seen.uid == live["metadata"]["uid"] and twin in repo.index.items:
            return True
    return False


def _wanted_by_others(repo: RepoScope, key: Key, live: Object) -> bool:
    managers = (entry.get("manager", "") for entry in fields.others(live, repo.identity.manager))
    shared = key.type == NAMESPACE and any(manager.startswith(fields.OUR_MANAGERS) for manager in managers)
    return shared or bool(repo.cluster.wanted(key))


async def _let_go(repo: RepoScope, link: Link, path: str, live: Object) -> Object:
    """Takes off our marks and gives up our fields, whose values stay."""
    remaining = [entry for entry in fields.entries(live) if entry.get("manager") != repo.identity.manager]
    patch = [
        {"op": "replace", "path": "/metadata/resourceVersion", "value": live["metadata"]["resourceVersion"]},
        {
            "op": "add",
            "path": "/metadata/managedFields",
            "value": remaining or [{}],
        },  # [] would mean "as is".
    ]
    if is_ours(repo, live):
        marks = [
            ("labels", REPO_LABEL),
            *(("annotations", m) for m in MARKS if m in live["metadata"]["annotations"]),
        ]
        patch += [
            {"op": "remove", "path": f"/metadata/{where}/{key.replace('/', '~1')}"} for where, key in marks
        ]
    return await link.client.send("PATCH", path, patch, content_type=JSON_PATCH)


async def _check_contents(repo: RepoScope, stone: Tombstone, key: Key, live: Object) -> None:
    """Deleting a Namespace or a CRD deletes all that it holds, so the guards apply to each of those too."""
    cluster, catalog = repo.cluster, repo.cluster.link.catalog
    if key.type == NAMESPACE:
        namespace, resources = (
            key.name,
            [r for r in catalog.preferred.values() if r.namespaced and r.listable],
        )
        declared = (other for other in cluster.wanted_keys() if other.namespace == key.name)
    else:
        kind = (live["spec"]["group"], live["spec"]["names"]["kind"])
        namespace, resources = "", [catalog.preferred[kind]] if kind in catalog.preferred else []
        declared = (other for other in cluster.wanted_keys() if other.type == kind)
    if inside := next(declared, None):
        raise Blocked(f"it still holds {inside}, which is in Git")
    stones = {
        catalog.identify(s.key): s
        for entry in repo.ledger.entries.values()
        for s in entry.tombstones.values()
    }
    for resource, objects in await together(_list(repo, resource, namespace) for resource in resources):
        for metadata in (obj["metadata"] for obj in objects if "deletionTimestamp" not in obj["metadata"]):
            inside = Key(resource.group, resource.kind, metadata.get("namespace", ""), metadata["name"])
            if reason := _protection(repo, metadata, inside, stones.get(inside), stone):
                raise Blocked(f"it still holds {inside}, which {reason}")


def _protection(
    repo: RepoScope, metadata: Object, key: Key, own: Tombstone | None, container: Tombstone
) -> str:
    owner = (metadata.get("labels") or {}).get(REPO_LABEL)
    applied = any(
        e.get("manager") == f"{fields.OUR_MANAGERS}{owner}" for e in metadata.get("managedFields") or ()
    )
    if (asks_to_be_kept(metadata) and not metadata.get("ownerReferences")) or (own and own.keep):
        return "asks to be kept"
    if own and own.hold:
        return "is held"
    if applied and owner != repo.identity.label:
        return f"belongs to repository {owner}"
    if key.type in HOLDS_DATA and container.approved_uid is None and own is None:
        return "holds data and is not in Git"
    return ""


async def _list(repo: RepoScope, resource: Resource, namespace: str) -> tuple[Resource, list[Object]]:
    return resource, await repo.cluster.link.client.list(resource.path(namespace), {}, accept=METADATA_LIST)
