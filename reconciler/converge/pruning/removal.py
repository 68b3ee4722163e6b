"""Removes one object, on positive evidence only: a tombstone, our mark, and the UID that was read."""

import contextlib
import logging
from collections.abc import Callable
from typing import Literal

from reconciler.api.annotations import BUNDLE_MARK, MARKS, REPO_LABEL, asks_to_be_kept
from reconciler.api.data import Object, dig
from reconciler.api.errors import ReconcilerError
from reconciler.api.kinds import BUILT_IN_GROUPS, CRD, NAMESPACE, Key
from reconciler.api.ledger import Tombstone
from reconciler.converge import fields
from reconciler.converge.applying.claimants import gives_way
from reconciler.converge.link import Link
from reconciler.converge.observer import Feed
from reconciler.converge.pruning.objections import Objection, Objections
from reconciler.converge.scope import Blocked, RepoScope
from reconciler.kube.client import JSON_PATCH, METADATA_LIST
from reconciler.kube.errors import ApiError
from reconciler.runtime import metrics

log = logging.getLogger(__name__)

Result = Literal["done", "terminating", "spared"]
Fate = Literal["goes", "kept", "moves"]

_RACES = 5


class Claimed(ReconcilerError):
    """Another repository declares the object, but has not applied it."""


async def feed_for(repo: RepoScope, stone: Tombstone) -> Feed | None:
    """None if there can be no such object of ours, as when the cluster no longer has the kind."""
    link, key = repo.cluster.link, stone.key
    if key.type not in link.catalog.preferred:
        await link.discovery.refresh()
    if link.confined_to and link.catalog.identify(key).namespace != link.confined_to:
        return None  # It was never ours to write.
    resource = link.catalog.served.get((stone.api_version, key.kind)) or link.catalog.preferred.get(key.type)
    if resource is None:
        if key.group in link.catalog.failing_groups:
            raise Blocked(f"the API {stone.api_version} is failing, so nothing is known of the object")
        if await _is_defined(link, key):
            raise Blocked("its CRD is not being served, so nothing is known of the object")
        return None
    if not resource.listable:
        return None  # Nothing is applied before its kind has been listed.
    try:
        return await repo.cluster.observer.feed(resource)
    except ApiError as error:
        if error.status != 404:
            raise
    await link.discovery.refresh()
    raise Blocked("its kind has just changed", hopeful=resource not in link.catalog.served.values())


async def _is_defined(link: Link, key: Key) -> bool:
    """Discovery also lacks a kind while its server starts, and while its CRD serves no version."""
    if key.group in BUILT_IN_GROUPS:
        return False
    crds = link.catalog.preferred[CRD]
    try:
        for listed in await link.client.list(crds.path(), {}, accept=METADATA_LIST):
            if (name := listed["metadata"]["name"]).partition(".")[2] == key.group:
                crd = await link.client.get(crds.path(name=name))
                if dig(crd, "spec", "names", "kind") == key.kind:
                    return True
    except ApiError as error:
        if error.status != 403:
            raise
    return False


def is_ours(repo: RepoScope, live: Object | None) -> bool:
    marked = dig(live, "metadata", "annotations", BUNDLE_MARK) is not None
    return marked and dig(live, "metadata", "labels", REPO_LABEL) == repo.identity.label


class Remover:
    """For one pass. It deletes nothing once the offer that the pass began with has been replaced."""

    def __init__(self, repo: RepoScope, wake_on: Callable[[Key], None]) -> None:
        self._repo, self._link, self._offer = repo, repo.cluster.link, repo.desired
        self._objections = Objections(repo, wake_on)

    async def remove(self, stone: Tombstone, feed: Feed, *, may_delete: bool) -> Result:
        """Raises Objection if it is to be held after all."""
        key = self._link.catalog.identify(stone.key)
        async with self._link.locks.hold(key):
            for _ in range(_RACES):
                try:
                    return await self._attempt(stone, key, feed, may_delete)
                except ApiError as error:
                    if error.status != 409:
                        raise
        raise Blocked("it keeps changing while it is being removed", hopeful=True)

    async def foresee(self, stone: Tombstone, feed: Feed) -> Fate:
        """What `remove` would do, without doing it. Raises Objection if it would hold the object."""
        key = self._link.catalog.identify(stone.key)
        live = await self._read(key, feed)
        if live is None or "deletionTimestamp" in live["metadata"]:
            return "goes"
        if not is_ours(self._repo, live) or _claimants(self._repo, key, stone):
            return "kept" if key.type == NAMESPACE else "moves"
        if must_stay(self._repo, key, live):
            return "kept"
        with contextlib.suppress(Blocked):  # It would only wait for others to go first.
            await self._objections.check(stone, key, live)
        return "goes"

    async def _attempt(self, stone: Tombstone, key: Key, feed: Feed, may_delete: bool) -> Result:
        repo, live = self._repo, await self._read(key, feed)
        if live is None or key in repo.index.items or _is_alias(repo, key, live):
            return "done"
        ours = is_ours(repo, live)
        if not ours and not (key.type == NAMESPACE and fields.owned_by(live, repo.identity.manager)):
            return "done"
        if "deletionTimestamp" in live["metadata"]:
            return "terminating"
        if ours and not may_delete:
            return "spared"
        link, path = self._link.acting_as(stone.service_account), feed.resource.path_of(key)
        if not ours or stone.keep or must_stay(repo, key, live):
            feed.answered(key, await _let_go(repo, link, path, live))
            metrics.PRUNES.labels("kept").inc()
            log.info("%s: %s is kept, and no longer tracked", repo.cluster.name, key)
            return "done"
        if stone.approved_uid not in (None, live["metadata"]["uid"]):
            raise Objection("it was replaced after its removal was approved")
        if claimants := _claimants(repo, key, stone):
            raise Claimed(f"repository {claimants[0]} declares it too, but has not been able to apply it")
        await self._objections.check(stone, key, live)
        await repo.check_ledger()  # Another process may have brought a commit that has it again.
        claimed = key in repo.index.items or _claimants(repo, key, stone)
        if repo.changing or repo.desired is not self._offer or claimed:
            raise Blocked("a newer commit is arriving", hopeful=True)
        remaining = await link.delete(path, live)
        feed.answered(key, remaining)
        metrics.PRUNES.labels("deleted").inc()
        log.info("%s: %s is deleted", repo.cluster.name, key)
        return "terminating" if remaining else "done"

    async def _read(self, key: Key, feed: Feed) -> Object | None:
        """With the daemon's own rights: what an account could never write needs no right to be forgotten."""
        live = None
        try:
            live = await self._link.client.send("GET", feed.resource.path_of(key))
        except ApiError as error:
            if error.status != 404:
                raise
            if not error.missing_kind:  # It is the path that is missing, and the object may have another.
                await self._link.discovery.refresh()
                if feed.resource not in self._link.catalog.served.values():
                    raise Blocked("its kind has just changed", hopeful=True) from None
        feed.answered(key, live)
        return live


def _claimants(repo: RepoScope, key: Key, stone: Tombstone) -> list[str]:
    """The repositories that declare the object. A claim counts once it is applied, which ends the tombstone."""
    if stone.claimed and stone.approved_uid:
        return []
    return [other.identity.name for other, _ in repo.cluster.wanted(key)]


def invite_claimants(repo: RepoScope, stone: Tombstone) -> bool:
    """Lets other repositories that found the object taken try again. Says whether one is about to."""
    trying = False
    for other, item in repo.cluster.wanted(repo.cluster.link.catalog.identify(stone.key)):
        if other is repo or not gives_way(repo, stone, other):
            continue
        if item.failure and item.failure.request and item.failure.request.action == "take over":
            item.failure = None
            other.wake(item.bundle)
            trying = True
        trying = trying or item.attended or item.bundle in other.landing
    return trying


def _is_alias(repo: RepoScope, key: Key, live: Object) -> bool:
    """Whether a declared object is this one, served under another API group."""
    for resource, feed in repo.cluster.observer.feeds.items():
        twin = Key(resource.group, resource.kind, key.namespace, key.name)
        seen = feed.objects.get(twin)
        if seen and seen.uid == live["metadata"]["uid"] and twin in repo.index.items:
            return True
    return False


def must_stay(repo: RepoScope, key: Key, live: Object) -> bool:
    if asks_to_be_kept(live["metadata"]):
        return True
    if key.type != NAMESPACE:
        return False
    managers = (entry.get("manager", "") for entry in fields.others(live, repo.identity.manager))
    shared = any(manager.startswith(fields.OUR_MANAGERS) for manager in managers)
    return (
        shared or key.name in ("default", repo.cluster.link.ledger_namespace) or key.name.startswith("kube-")
    )


async def _let_go(repo: RepoScope, link: Link, path: str, live: Object) -> Object:
    """Takes off our marks and gives up our fields, whose values stay."""
    metadata = live["metadata"]
    others = [entry for entry in fields.entries(live) if entry.get("manager") != repo.identity.manager]
    patch = [
        {"op": "replace", "path": "/metadata/resourceVersion", "value": metadata["resourceVersion"]},
        {"op": "add", "path": "/metadata/managedFields", "value": others or [{}]},  # [] means "as it is".
    ]
    marks = [("labels", repo.identity.sharing_label)]
    if is_ours(repo, live):
        marks += [("labels", REPO_LABEL), *(("annotations", mark) for mark in MARKS)]
    patch += [
        {"op": "remove", "path": f"/metadata/{section}/{mark.replace('/', '~1')}"}
        for section, mark in marks
        if dig(metadata, section, mark) is not None
    ]
    return await link.client.send("PATCH", path, patch, content_type=JSON_PATCH)
