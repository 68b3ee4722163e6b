"""What is still in use goes last: a dependency, an operator, and whatever Pods mount."""

import asyncio
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from reconciler.api.data import Object, dig
from reconciler.api.dependencies import depends_on_bundle, find_cycle
from reconciler.api.kinds import BUILT_IN_GROUPS, CRD, MOUNTED, NAMESPACE, Key, group_of
from reconciler.apply.objects import is_ready
from reconciler.apply.order import needed_by
from reconciler.interpret import pods
from reconciler.kube.client import METADATA
from reconciler.kube.errors import ApiError
from reconciler.ledger.entries import Entry, Tombstone
from reconciler.runtime.tasks import together
from reconciler.state.clusters import ManagedCluster, Node
from reconciler.state.deployments import RepoSync

_OPERATORS = {("apps", "Deployment"), ("apps", "StatefulSet")}
_MOST_OWNERS = 5  # From a Pod upwards.
_RUNNING = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}


class Use(NamedTuple):
    """Why an object may not go yet."""

    reason: str
    lasting: bool = False  # It will not end by itself, so an approval overrides it.
    user: Key | None = None  # An object that is on its way out, if that is what it waits for.
    unwatched: bool = False  # No watch will show its end.


class InUse:
    """Says what still uses each of a bundle's tombstones. It serves one pass, whose reads it shares."""

    def __init__(self, cluster: ManagedCluster, sync: RepoSync, bundle: str, entry: Entry) -> None:
        self._cluster = cluster
        self._sync = sync
        self._bundle = bundle
        self._entry = entry
        self._workloads: dict[Key, Object | None] = {}
        # By namespace: for each object, the metadata of a Pod that needs it.
        self._mounts: dict[str, dict[Key, Object]] = {}
        self._turn = asyncio.Lock()

    async def use_of(self, tombstone: Tombstone) -> Use | None:
        approved = tombstone.approved_uid is not None
        if use := self.use_of_bundle(approved=approved):
            return use
        # An operator needs its account, roles and webhooks too. A deletion group states an order of its own.
        if tombstone.group is None and tombstone.key.group in BUILT_IN_GROUPS and self._custom_resources:
            return _waiting_for(self._custom_resources[0])
        if tombstone.key.type in MOUNTED and not approved:
            return await self._mount_of(tombstone)
        return None

    def use_of_bundle(self, *, approved: bool) -> Use | None:
        return next((use for use in self._dependants if not (use.lasting and approved)), None)

    def use_as_operator(self) -> Use | None:
        """Returns a use if another bundle's resources, which have yet to go, need this bundle's operator."""
        others = (key for key in self._custom_resources if key not in self._entry.tombstones)
        return next(map(_waiting_for, others), None)

    @cached_property
    def _dependants(self) -> list[Use]:
        """If the bundle has left, these are the uses by the bundles that depend on it and are still there."""
        if self._entry.release:
            return []
        uses = []
        for sync, name in self._dependants_of((self._sync, self._bundle)):
            dependant = sync.ledger.entries[name]
            if dependant.release:
                if self._is_last_match(sync, name):
                    uses.append(Use(f"bundle {name} still depends on its bundle", lasting=True))
            elif find_cycle((sync, name), self._dependants_of) is None:
                uses += _still_leaving(name, dependant)
        return uses

    def _is_last_match(self, sync: RepoSync, dependant: str) -> bool:
        others = [
            (name, entry.labels)
            for each in self._cluster.in_workspace_of(sync)
            for name, entry in each.ledger.entries.items()
            if entry.release and (each, name) != (sync, dependant)
        ]
        return any(
            depends_on_bundle(dependency, self._bundle, self._entry.labels)
            and not any(depends_on_bundle(dependency, name, labels) for name, labels in others)
            for dependency in sync.ledger.entries[dependant].depends_on
        )

    @cached_property
    def _custom_resources(self) -> list[Key]:
        """If an operator is leaving, these are its resources that have yet to go, and may need its finalizer."""
        entry = self._entry
        if _OPERATORS.isdisjoint(key.type for key in entry.tombstones):
            return []
        last = entry.previous.declared if entry.previous and entry.release is None else frozenset()
        definitions = {key.name for key in (*entry.tombstones, *last) if key.type == CRD}
        if not definitions:
            return []
        kinds = self._cluster.kube.mapper.preferred
        return [
            key
            for key in self._leaving
            if key.group not in BUILT_IN_GROUPS and key.type in kinds
            if key in entry.tombstones or f"{kinds[key.type].plural}.{key.group}" in definitions
        ]

    @cached_property
    def _leaving(self) -> dict[Key, Tombstone]:
        """What any repository is to delete from the cluster, now or once it is approved."""
        indexes = (sync.records.tombstones for sync in self._cluster.syncs.values())
        return {each.key: each for tombstones in indexes for each in tombstones.values() if not each.keep}

    def _dependants_of(self, node: Node) -> Iterator[Node]:
        own, bundle = node
        entry = own.ledger.entries.get(bundle)
        if entry is None:
            return
        for sync in self._cluster.in_workspace_of(own):
            for name in sorted(sync.dependants):
                needs = sync.ledger.entries[name].depends_on
                if (sync, name) == node:
                    continue
                if any(depends_on_bundle(each, bundle, entry.labels) for each in needs):
                    yield sync, name

    async def _mount_of(self, tombstone: Tombstone) -> Use | None:
        cache = self._cluster.cache
        workloads = [tracked for key in tombstone.used_by for tracked in cache.wanted(key)]
        remaining = await self._still_there([key for key in tombstone.used_by if not cache.wanted(key)])
        for key in remaining:
            if key in self._leaving:
                return _waiting_for(key) if tombstone.group is None else None
        if tombstone.used_by and not (workloads or remaining):
            return None  # Their Pods go with them.
        interpreters = cache.interpreters
        moving_on = [
            each for each in workloads if tombstone.key not in needed_by(each.manifest, interpreters)
        ]
        # A copy that `propagateDeps` made has no files, and waits only for the Pods that really mount it.
        is_copy = not self._entry.origin.recipe
        for tracked in moving_on:
            if not (is_copy or (tracked.confirmed and is_ready(tracked.health))):
                return Use(f"waiting for {tracked.key} to be ready, since its old Pods use it")
        if pod := (await self._mounts_in(tombstone.key.namespace)).get(tombstone.key):
            all_move_on = bool(moving_on) and len(moving_on) == len(workloads) + len(remaining)
            lasting = not (all_move_on or await self._goes_with_its_owner(pod))
            user = Key("", "Pod", tombstone.key.namespace, pod["name"])
            return Use(f"{user} still uses it", lasting=lasting, unwatched=True)
        return None

    async def _goes_with_its_owner(self, pod: Object) -> bool:
        """Returns whether an owner of the Pod, such as an operator's resource, is leaving or has gone."""
        metadata = pod
        for _ in range(_MOST_OWNERS):
            if not (owners := metadata.get("ownerReferences")):
                break
            group = group_of(owners[0]["apiVersion"])
            owner = Key(group, owners[0]["kind"], pod["namespace"], owners[0]["name"])
            try:
                found = None if owner in self._leaving else await self._metadata_of(owner)
            except ApiError as error:
                if error.status != 403:
                    raise
                break
            if found is None:
                return True
            metadata = found
        return False

    async def _still_there(self, workloads: list[Key]) -> list[Key]:
        """Returns those of the workloads, which have left Git, that are held, kept or have yet to be deleted."""
        async with self._turn:
            unread = [key for key in workloads if key not in self._workloads]
            self._workloads.update(zip(unread, await together(map(self._metadata_of, unread)), strict=True))
        return [key for key in workloads if self._workloads[key]]

    async def _metadata_of(self, key: Key) -> Object | None:
        """Returns None if the object has gone, or is being deleted."""
        kube = self._cluster.kube
        if (resource := kube.mapper.preferred.get(key.type)) is None:
            return None
        found = await kube.client.get(resource.path_of(key), accept=METADATA)
        metadata: Object | None = dig(found, "metadata")
        return metadata if metadata and "deletionTimestamp" not in metadata else None

    async def _mounts_in(self, namespace: str) -> dict[Key, Object]:
        kube = self._cluster.kube
        async with self._turn:
            if namespace not in self._mounts:
                resource = kube.mapper.preferred["", "Pod"]
                running = []
                try:
                    if await kube.may_list(resource, namespace):
                        running = await kube.client.list(resource.path(namespace), _RUNNING)
                except ApiError as error:
                    if error.status != 403:
                        raise
                self._mounts[namespace] = {
                    Key("", needed["kind"], namespace, needed["name"]): metadata
                    for pod in running
                    if "deletionTimestamp" not in (metadata := pod["metadata"])
                    for needed in pods.dependencies(pod["spec"], namespace)
                }
        return self._mounts[namespace]


def _waiting_for(user: Key) -> Use:
    return Use(f"waiting for {user} to go", user=user)


def _still_leaving(name: str, dependant: Entry) -> list[Use]:
    """Returns the use, if any, that a departing bundle still makes of a bundle that it depends on.

    A held volume needs nothing of the dependency, but a held custom resource may.
    A Namespace or a CRD may contain the dependency's objects, and then waits for them.
    """
    for key, tombstone in dependant.tombstones.items():
        if tombstone.keep or key.type in (NAMESPACE, CRD):
            continue
        if tombstone.hold is None or key.group not in BUILT_IN_GROUPS:
            return [Use(f"waiting for {key} to go, since its bundle {name} depends on this one", user=key)]
    progress = dependant.progress
    if progress.finalizing and not (dependant.tombstones or progress.post_delete_failed_at):
        return [Use(f"waiting for the delete hooks of bundle {name}, which depends on this one")]
    return []
