"""What only the cluster can show against a deletion: another owner, or all that would go with the object."""

import asyncio
from collections.abc import Callable

from reconciler.concurrency.tasks import together
from reconciler.converge import fields
from reconciler.converge.applying.claimants import claimant
from reconciler.converge.scope import Blocked, RepoScope
from reconciler.kube.client import METADATA_LIST
from reconciler.kube.discovery import Resource
from reconciler.kube.errors import ApiError
from reconciler.model.annotations import REPO_LABEL, asks_to_be_kept, read_policy
from reconciler.model.data import Object, dig
from reconciler.model.errors import ReconcilerError
from reconciler.model.kinds import BUILT_IN_GROUPS, CRD, HOLDS_DATA, NAMESPACE, SECRET, Key
from reconciler.model.ledger import HOLD_REASONS, Tombstone

_CLAIM = ("", "PersistentVolumeClaim")
_Found = dict[Key, Object]  # The metadata of objects that are not being deleted.


class Objection(ReconcilerError):
    """The removal is to be held for this reason."""


class Objections:
    """For one pass over a bundle's tombstones, which share its lists."""

    def __init__(self, repo: RepoScope, wake_on: Callable[[Key], None]) -> None:
        self._repo, self._link, self._wake_on = repo, repo.cluster.link, wake_on
        self._dependents: dict[tuple[Resource, str], _Found] = {}
        self._turn = asyncio.Lock()

    async def check(self, stone: Tombstone, key: Key, live: Object) -> None:
        """Raises Objection, or Blocked if waiting can help."""
        if stone.approved_uid is None:
            allowed = read_policy(live["metadata"]).allow_deletion
            if allowed is False:
                raise Objection(HOLD_REASONS["asked"])
            if not allowed:
                await self._check_owners(live)
                await self._check_dependents(key, live["metadata"]["uid"])
        if key.type in (NAMESPACE, CRD):
            await self._check_contents(stone, key, live)

    async def _check_owners(self, live: Object) -> None:
        """An object often leaves Git because a controller or another tool has taken it over."""
        identity, metadata = self._repo.identity, live["metadata"]
        ours = dig(fields.owned_by(live, identity.manager), "f:metadata") or {}
        theirs = {"managedFields": list(fields.others(live, identity.manager))} | {
            section: {
                key: value
                for key, value in (metadata.get(section) or {}).items()
                if key != REPO_LABEL and dig(ours, f"f:{section}", f"f:{key}") is None
            }
            for section in ("labels", "annotations")
        }
        owners = None if "f:ownerReferences" in ours else metadata.get("ownerReferences")
        as_they_see_it = live | {"metadata": metadata | theirs | {"ownerReferences": owners}}
        if claim := await claimant(as_they_see_it, self._link, identity.label):
            raise Objection(claim.partition(";")[0])  # Its remedy is for taking the object over.

    async def _check_dependents(self, key: Key, uid: str) -> None:
        """The garbage collector deletes what an object owns, such as the volumes of a database."""
        if key.group in BUILT_IN_GROUPS and key.kind != "StatefulSet":
            return
        for kind in (_CLAIM, SECRET) if key.namespace else sorted(HOLDS_DATA):
            resource = self._link.catalog.preferred[kind]
            for other, metadata in (await self._owned_objects(resource, key.namespace)).items():
                owned = any(owner.get("uid") == uid for owner in metadata["ownerReferences"])
                if owned and (kind in HOLDS_DATA or self._repo.cluster.wanted(other)):
                    raise Objection(f"deleting it also deletes {other}")

    async def _owned_objects(self, resource: Resource, namespace: str) -> _Found:
        async with self._turn:
            if (resource, namespace) not in self._dependents:
                try:
                    found = await self._list(resource, namespace)
                except ApiError as error:
                    if error.status != 403:
                        raise
                    found = {}
                owned = {key: metadata for key, metadata in found.items() if metadata.get("ownerReferences")}
                self._dependents[resource, namespace] = owned
        return self._dependents[resource, namespace]

    async def _check_contents(self, stone: Tombstone, key: Key, live: Object) -> None:
        """Deleting a Namespace or a CRD deletes all that it holds, so the guards apply to each of those too."""
        kind = (dig(live, "spec", "group"), dig(live, "spec", "names", "kind"))
        namespace = key.name if key.type == NAMESPACE else ""
        for other in self._repo.cluster.wanted_keys():
            if other.namespace == namespace if namespace else other.type == kind:
                # An approval must not lie in wait until, much later, the last object leaves.
                refusal = Objection if stone.approved_uid else Blocked
                raise refusal(f"it still holds {other}, which is in Git")
        await self._link.discovery.refresh()
        catalog = self._link.catalog
        failing = catalog.failing_groups if namespace else catalog.failing_groups & {kind[0]}
        if failing and stone.approved_uid is None:
            raise Objection(f"what it holds is unknown while the API {min(failing)} is failing")
        resources = [r for r in catalog.preferred.values() if r.listable and (r.namespaced or not namespace)]
        resources = [r for r in resources if namespace or (r.group, r.kind) == kind]
        entries = self._repo.ledger.entries.values()
        stones = {catalog.identify(s.key): s for entry in entries for s in entry.tombstones.values()}
        for found in await together(self._list(resource, namespace) for resource in resources):
            for inside, metadata in found.items():
                self._check_inside(stone, inside, metadata, stones.get(inside))

    def _check_inside(self, container: Tombstone, key: Key, metadata: Object, own: Tombstone | None) -> None:
        owner = dig(metadata, "labels", REPO_LABEL)
        if (asks_to_be_kept(metadata) and not metadata.get("ownerReferences")) or (own and own.keep):
            raise Objection(f"it still holds {key}, which asks to be kept")
        if own:
            self._wake_on(key)
            raise Blocked(f"it still holds {key}, which {'is held' if own.hold else 'goes first'}")
        applied = fields.owned_by({"metadata": metadata}, f"{fields.OUR_MANAGERS}{owner}")
        if applied and owner != self._repo.identity.label:
            raise Objection(f"it still holds {key}, which belongs to repository {owner}")
        if key.type in HOLDS_DATA and container.approved_uid is None:
            raise Objection(f"it still holds {key}, which holds data and is not in Git")

    async def _list(self, resource: Resource, namespace: str) -> _Found:
        objects = await self._link.client.list(resource.path(namespace), {}, accept=METADATA_LIST)
        return {
            Key(resource.group, resource.kind, metadata.get("namespace", ""), metadata["name"]): metadata
            for metadata in (obj["metadata"] for obj in objects)
            if "deletionTimestamp" not in metadata
        }
