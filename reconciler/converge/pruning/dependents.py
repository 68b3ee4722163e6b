"""What the garbage collector would delete along with an object, through owners at any depth."""

import asyncio

from reconciler.api.data import Object, dig
from reconciler.api.kinds import BUILT_IN_GROUPS, HOLDS_DATA, SECRET, Key, group_of
from reconciler.converge.scope import ClusterScope
from reconciler.kube.client import METADATA, METADATA_LIST
from reconciler.kube.discovery import Resource
from reconciler.kube.errors import ApiError

Listed = dict[Key, Object]  # The metadata of objects that are not being deleted.


async def list_metadata(cluster: ClusterScope, resource: Resource, namespace: str) -> Listed:
    objects = await cluster.link.client.list(resource.path(namespace), {}, accept=METADATA_LIST)
    return {
        Key(resource.group, resource.kind, metadata.get("namespace", ""), metadata["name"]): metadata
        for metadata in (obj["metadata"] for obj in objects)
        if "deletionTimestamp" not in metadata
    }


async def holds_data(cluster: ClusterScope, live: Object) -> bool:
    """Whether deleting the object destroys what Git cannot bring back."""
    key, interpreters = Key.of(live), cluster.interpreters
    if key.type in HOLDS_DATA:
        return True
    if key.group in BUILT_IN_GROUPS and not interpreters.has(live["apiVersion"], key.kind, "holdsData"):
        return False
    return await asyncio.to_thread(interpreters.holds_data, live)


async def listed_holds_data(cluster: ClusterScope, resource: Resource, key: Key, metadata: Object) -> bool:
    """The same for an object from `list_metadata`. It is read in full if its kind has a rule."""
    if cluster.interpreters.has(resource.api_version, resource.kind, "holdsData"):
        live = await cluster.link.client.get(resource.path_of(key))
        return live is not None and await holds_data(cluster, live)
    return await holds_data(
        cluster, {"apiVersion": resource.api_version, "kind": key.kind, "metadata": metadata}
    )


class Dependents:
    """For one pass over a bundle's tombstones, which share its reads.

    The API cannot list what an object owns. So this lists the kinds that are worth protecting, and follows
    their owner references upwards.
    """

    def __init__(self, cluster: ClusterScope) -> None:
        self._cluster, self._link = cluster, cluster.link
        self._owned: dict[tuple[Resource, str], Listed] = {}
        self._owners_of: dict[str, list[Object]] = {}  # The owner references of each object, by its UID.
        self._turn = asyncio.Lock()

    async def precious(self, key: Key, uid: str) -> Key | None:
        """An object that would go with this one, and that holds data or is a Secret in Git."""
        async with self._turn:
            for resource in self._protected_kinds(key):
                for other, metadata in (await self._list_owned(resource, key.namespace)).items():
                    if other.type == SECRET and not self._cluster.wanted(other):
                        continue
                    if not await self._descends(metadata, other.namespace, uid):
                        continue
                    if other.type == SECRET or await listed_holds_data(
                        self._cluster, resource, other, metadata
                    ):
                        return other
        return None

    def _protected_kinds(self, owner: Key) -> list[Resource]:
        """A cluster may have hundreds of kinds that hold data. Only operators make those, for custom resources."""
        preferred, interpreters = self._link.catalog.preferred, self._cluster.interpreters
        resources = [preferred[kind] for kind in sorted(HOLDS_DATA)]
        if owner.group not in BUILT_IN_GROUPS or owner.kind == "StatefulSet":
            resources.append(preferred[SECRET])
        if owner.group not in BUILT_IN_GROUPS:
            resources += [
                r for r in preferred.values() if interpreters.has(r.api_version, r.kind, "holdsData")
            ]
        return [r for r in resources if r.listable and (r.namespaced or not owner.namespace)]

    async def _list_owned(self, resource: Resource, namespace: str) -> Listed:
        if (resource, namespace) not in self._owned:
            found: Listed = {}
            try:
                if await self._link.may_list(resource, namespace):
                    found = await list_metadata(self._cluster, resource, namespace)
            except ApiError as error:
                if error.status not in (403, 404):
                    raise
            owned = {key: metadata for key, metadata in found.items() if metadata.get("ownerReferences")}
            self._owned[resource, namespace] = owned
        return self._owned[resource, namespace]

    async def _descends(self, metadata: Object, namespace: str, ancestor: str) -> bool:
        # A Pod owns the claims of its ephemeral volumes, which are meant to go with it.
        references = [each for each in metadata["ownerReferences"] if each.get("kind") != "Pod"]
        visited = set()
        while references:
            reference = references.pop()
            if reference["uid"] == ancestor:
                return True
            if reference["uid"] not in visited:
                visited.add(reference["uid"])
                references += await self._owners(reference, namespace)
        return False

    async def _owners(self, reference: Object, namespace: str) -> list[Object]:
        uid = reference["uid"]
        if uid not in self._owners_of:
            resource = self._link.catalog.preferred.get(
                (group_of(reference["apiVersion"]), reference["kind"])
            )
            owner = None
            try:
                if resource:
                    path = resource.path(namespace, reference["name"])
                    owner = await self._link.client.get(path, accept=METADATA)
            except ApiError as error:
                if error.status != 403:
                    raise
            is_the_one = dig(owner, "metadata", "uid") == uid
            self._owners_of[uid] = dig(owner, "metadata", "ownerReferences") or [] if is_the_one else []
        return self._owners_of[uid]
