"""What is still in use goes last: a dependency, an operator, and whatever Pods mount."""

import asyncio
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from reconciler.api.data import Object, dig
from reconciler.api.kinds import BUILT_IN_GROUPS, CRD, MOUNTED, NAMESPACE, Key, group_of
from reconciler.api.ledger import FAREWELL, Entry, Tombstone
from reconciler.converge.bundles.order import needed_by
from reconciler.converge.health import is_ready
from reconciler.converge.scope import RepoScope
from reconciler.interpret import pods
from reconciler.kube.client import METADATA
from reconciler.kube.errors import ApiError
from reconciler.plan.dependencies import find_cycle, names
from reconciler.plan.removal import POST_DELETE_FAILED
from reconciler.runtime.tasks import together

_OPERATORS = {("apps", "Deployment"), ("apps", "StatefulSet")}
_MOST_OWNERS = 5  # From a Pod upwards.
_RUNNING = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}

Node = tuple[RepoScope, str]  # A bundle, and its repository.


class Use(NamedTuple):
    """Why an object may not go yet."""

    reason: str
    lasting: bool = False  # It will not end by itself, so an approval overrides it.
    user: Key | None = None  # An object that is on its way out, if that is what it waits for.
    unwatched: bool = False  # No watch will show its end.


class InUse:
    """For one pass over a bundle's tombstones, which share its reads."""

    def __init__(self, repo: RepoScope, bundle: str, entry: Entry) -> None:
        self._repo, self._cluster, self._bundle, self._entry = repo, repo.cluster, bundle, entry
        # By namespace: for each object, the metadata of a Pod that needs it.
        self._mounts: dict[str, dict[Key, Object]] = {}
        self._turn = asyncio.Lock()

    async def use_of(self, stone: Tombstone) -> Use | None:
        approved = stone.approved_uid is not None
        if use := self.use_of_bundle(approved=approved):
            return use
        # An operator needs its account, roles and webhooks too. A deletion group states an order of its own.
        if stone.group is None and stone.key.group in BUILT_IN_GROUPS and self._custom_resources:
            return _waiting_for(self._custom_resources[0])
        return await self._mount_of(stone) if stone.key.type in MOUNTED and not approved else None

    def use_of_bundle(self, *, approved: bool) -> Use | None:
        return next((use for use in self._dependants if not (use.lasting and approved)), None)

    def use_as_operator(self) -> Use | None:
        """Whether another bundle's resources, which have yet to go, still need this bundle's operator."""
        others = (key for key in self._custom_resources if key not in self._entry.tombstones)
        return next(map(_waiting_for, others), None)

    @cached_property
    def _dependants(self) -> list[Use]:
        """Of a bundle that has left: the bundles that depend on it, and that are still there."""
        if self._entry.release:
            return []
        uses = []
        for repo, name in _dependants_of((self._repo, self._bundle)):
            dependant = repo.ledger.entries[name]
            if dependant.release:
                if self._is_last_match(repo, name):
                    uses.append(Use(f"bundle {name} still depends on its bundle", lasting=True))
            elif find_cycle((repo, name), _dependants_of) is None:
                uses += _still_leaving(name, dependant)
        return uses

    def _is_last_match(self, repo: RepoScope, dependant: str) -> bool:
        others = [
            (name, entry.labels)
            for each in _in_workspace_of(repo)
            for name, entry in each.ledger.entries.items()
            if entry.release and (each, name) != (repo, dependant)
        ]
        return any(
            names(dependency, self._bundle, self._entry.labels)
            and not any(names(dependency, name, labels) for name, labels in others)
            for dependency in repo.ledger.entries[dependant].depends_on
        )

    @cached_property
    def _custom_resources(self) -> list[Key]:
        """If an operator is leaving: its resources that have yet to go, and may need its finalizer."""
        entry = self._entry
        if _OPERATORS.isdisjoint(key.type for key in entry.tombstones):
            return []
        last = entry.previous.declared() if entry.previous and entry.release is None else set()
        definitions = {key.name for key in (*entry.tombstones, *last) if key.type == CRD}
        if not definitions:
            return []
        kinds = self._cluster.link.catalog.preferred
        return [
            key
            for key in self._leaving
            if key.group not in BUILT_IN_GROUPS and key.type in kinds
            if key in entry.tombstones or f"{kinds[key.type].plural}.{key.group}" in definitions
        ]

    @cached_property
    def _leaving(self) -> dict[Key, Tombstone]:
        """What any repository is to delete from the cluster, now or once it is approved."""
        entries = (entry for repo in self._cluster.repos() for entry in repo.ledger.entries.values())
        return {key: stone for entry in entries for key, stone in entry.tombstones.items() if not stone.keep}

    async def _mount_of(self, stone: Tombstone) -> Use | None:
        workloads = [item for key in stone.used_by for _, item in self._cluster.wanted(key)]
        remaining = await self._still_there([key for key in stone.used_by if not self._cluster.wanted(key)])
        for key in remaining:
            if key in self._leaving:
                return _waiting_for(key) if stone.group is None else None
        if stone.used_by and not (workloads or remaining):
            return None  # Their Pods go with them.
        interpreters = self._cluster.interpreters
        moving_on = [item for item in workloads if stone.key not in needed_by(item.manifest, interpreters)]
        # A copy that `propagateDeps` made has no files, and waits only for the Pods that really mount it.
        is_copy = not self._entry.origin.recipe
        for item in moving_on:
            if not (is_copy or (item.confirmed and is_ready(item.health))):
                return Use(f"waiting for {item.key} to be ready, since its old Pods use it")
        if pod := (await self._mounts_in(stone.key.namespace)).get(stone.key):
            all_move_on = bool(moving_on) and len(moving_on) == len(workloads) + len(remaining)
            lasting = not (all_move_on or await self._goes_with_its_owner(pod))
            user = Key("", "Pod", stone.key.namespace, pod["name"])
            return Use(f"{user} still uses it", lasting=lasting, unwatched=True)
        return None

    async def _goes_with_its_owner(self, pod: Object) -> bool:
        """Whether an object that owns the Pod, such as an operator's resource, is leaving or has gone."""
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
        """Of the workloads that have left Git, those that are held, kept or have yet to be deleted."""
        found = await together(map(self._metadata_of, workloads))
        return [key for key, metadata in zip(workloads, found, strict=True) if metadata]

    async def _metadata_of(self, key: Key) -> Object | None:
        """None if the object has gone, or is being deleted."""
        link = self._cluster.link
        if (resource := link.catalog.preferred.get(key.type)) is None:
            return None
        metadata: Object | None = dig(
            await link.client.get(resource.path_of(key), accept=METADATA), "metadata"
        )
        return metadata if metadata and "deletionTimestamp" not in metadata else None

    async def _mounts_in(self, namespace: str) -> dict[Key, Object]:
        link = self._cluster.link
        async with self._turn:
            if namespace not in self._mounts:
                resource, running = link.catalog.preferred["", "Pod"], []
                try:
                    if await link.may_list(resource, namespace):
                        running = await link.client.list(resource.path(namespace), _RUNNING)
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


def _in_workspace_of(repo: RepoScope) -> Iterator[RepoScope]:
    return (each for each in repo.cluster.repos() if each.identity.workspace == repo.identity.workspace)


def _dependants_of(node: Node) -> Iterator[Node]:
    own, bundle = node
    entry = own.ledger.entries.get(bundle)
    if entry is None:
        return
    for repo in _in_workspace_of(own):
        for name in repo.index.dependants:
            needs = repo.ledger.entries[name].depends_on
            if (repo, name) != node and any(names(each, bundle, entry.labels) for each in needs):
                yield repo, name


def _still_leaving(name: str, dependant: Entry) -> list[Use]:
    """A volume that is held needs nothing of the dependency. A custom resource that is held may.

    A Namespace or a CRD may contain the dependency's objects, and then waits for them.
    """
    for key, stone in dependant.tombstones.items():
        if stone.keep or key.type in (NAMESPACE, CRD):
            continue
        if stone.hold is None or key.group not in BUILT_IN_GROUPS:
            return [Use(f"waiting for {key} to go, since its bundle {name} depends on this one", user=key)]
    if FAREWELL in dependant.notes and not (dependant.tombstones or POST_DELETE_FAILED in dependant.notes):
        return [Use(f"waiting for the delete hooks of bundle {name}, which depends on this one")]
    return []
