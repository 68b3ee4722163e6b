"""The connection to one cluster, and the requests that every part of converging shares."""

import asyncio
import copy
import time

from reconciler.api.annotations import is_the_daemons
from reconciler.api.data import Object
from reconciler.api.errors import ReconcilerError
from reconciler.api.kinds import BUILT_IN_GROUPS, NAMESPACE, SECRET, Key, group_of
from reconciler.api.release import Settings
from reconciler.converge.ledger.store import HOME_NAMESPACE, NAME_PREFIX
from reconciler.kube.aggregation import ApiServices
from reconciler.kube.client import APPLY, JSON_PATCH, METADATA_LIST, Client
from reconciler.kube.discovery import NAMESPACES, SECRETS, Catalog, Discovery, Resource
from reconciler.kube.errors import ApiError
from reconciler.runtime.tasks import KeyLocks

_HELM_CACHE_SECONDS = 2
_RIGHTS_CACHE_SECONDS = 60
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


class KindUnavailable(ReconcilerError):
    pass


class OutOfBounds(ReconcilerError):
    pass


def _write_options(manager: str, dry_run: bool) -> dict[str, str]:
    return {"fieldManager": manager} | ({"dryRun": "All"} if dry_run else {})


def refuse_own(live: Object | None) -> None:
    if live and is_the_daemons(live["metadata"]):
        raise OutOfBounds("it is one of the daemon's own records; rename it")


class Link:
    def __init__(self, client: Client, confined_to: str) -> None:
        self.client, self.confined_to = client, confined_to
        self.ledger_namespace = confined_to or HOME_NAMESPACE
        self.discovery = Discovery(client)
        self.api_services = ApiServices(client, readable=not confined_to)
        self.locks = KeyLocks()  # At most one request at a time writes any object.
        self._namespaces: set[str] | None = None
        self._helm_releases: dict[str, tuple[float, set[str] | None]] = {}
        self._list_rights: dict[Resource, tuple[float, bool]] = {}
        self._version = ""
        self._accounts: dict[str, Link] = {}

    @property
    def catalog(self) -> Catalog:
        return self.discovery.catalog

    def acting_as(self, service_account: str) -> "Link":
        """For requests made on a bundle's behalf. Lists, watches and the ledger keep the daemon's own rights."""
        if not service_account:
            return self
        if service_account not in self._accounts:
            other = self._accounts[service_account] = copy.copy(self)
            other.client = self.client.impersonating(
                f"system:serviceaccount:{service_account.replace('/', ':')}"
            )
            other._namespaces, other._helm_releases = None, {}
        return self._accounts[service_account]

    async def resource(self, api_version: str, kind: str) -> Resource:
        if (api_version, kind) not in self.catalog.served:
            await self.discovery.refresh()
        if resource := self.catalog.served.get((api_version, kind)):
            return resource
        if group_of(api_version) in self.catalog.failing_groups:
            raise KindUnavailable(f"the API {api_version} is failing; see `kubectl get apiservices`")
        if other := self.catalog.preferred.get((group_of(api_version), kind)) or self._namesake(
            api_version, kind
        ):
            raise KindUnavailable(
                f"the cluster does not serve {kind} as {api_version}; use {other.api_version}"
                + ("" if other.kind == kind else f" and {other.kind}")
            )
        raise KindUnavailable(
            f"the cluster has no kind {kind} in {api_version}; install its CRD, or correct the name"
        )

    def _namesake(self, api_version: str, kind: str) -> Resource | None:
        """For a slip of case, or a built-in kind that has left the `extensions` group."""
        group = group_of(api_version)
        groups = BUILT_IN_GROUPS if group in ("", "extensions") else {group}
        resources = self.catalog.preferred.values()
        return next((r for r in resources if r.group in groups and r.kind.lower() == kind.lower()), None)

    def check_bounds(self, key: Key, settings: Settings) -> None:
        """Checked here, beside the write, because only the cluster knows which kinds have a namespace."""
        # Options such as `namespaceLabels` declare the very Namespace that the bundle is forced into.
        own_namespace = key == Key(*NAMESPACE, "", settings.namespace) and settings.added_objects > 0
        forced_into = settings.namespace if settings.namespace_forced and not own_namespace else ""
        for bound in (self.confined_to, forced_into):
            if bound and key.namespace != bound:
                raise OutOfBounds(f"it is outside namespace {bound}, to which the bundle is confined")
        if key.type == SECRET and key.name.startswith(NAME_PREFIX):
            raise OutOfBounds(f"names that start with {NAME_PREFIX} are kept for ledgers; rename it")

    async def apply(self, path: str, body: Object, manager: str, *, dry_run: bool = False) -> Object:
        query = _write_options(manager, dry_run) | {"force": "true"}
        return await self.client.send("PATCH", path, body, query=query, content_type=APPLY)

    async def patch(
        self, path: str, live: Object, operations: list[Object], manager: str, *, dry_run: bool = False
    ) -> Object:
        """A JSON Patch that gives 409 if the object has changed since `live` was read."""
        version = live["metadata"]["resourceVersion"]
        guarded = [*operations, {"op": "replace", "path": "/metadata/resourceVersion", "value": version}]
        query = _write_options(manager, dry_run)
        return await self.client.send("PATCH", path, guarded, query=query, content_type=JSON_PATCH)

    async def create(self, path: str, body: Object, manager: str) -> Object:
        """An apply that gives 409 if the object exists, where a plain one would silently take it."""
        return await self.apply(
            path, body | {"metadata": body["metadata"] | {"resourceVersion": "1"}}, manager
        )

    async def delete(self, path: str, live: Object) -> Object | None:
        """Deletes exactly the object that was read. Returns it if finalizers are holding it."""
        preconditions = {key: live["metadata"][key] for key in ("uid", "resourceVersion")}
        try:
            answer = await self.client.send(
                "DELETE", path, {"preconditions": preconditions, "propagationPolicy": "Background"}
            )
        except ApiError as error:
            if error.status == 404:
                return None
            raise
        return answer if "deletionTimestamp" in (answer.get("metadata") or {}) else None

    async def ensure_namespace(self, name: str) -> None:
        """Without the right to see or create namespaces, the write that needs this one says what is wrong."""
        if self.confined_to or (self._namespaces is not None and name in self._namespaces):
            return
        async with self.locks.hold("namespaces"):
            if self._namespaces is None:
                found = await self._list_if_allowed(NAMESPACES.path(), {})
                self._namespaces = {namespace["metadata"]["name"] for namespace in found or ()}
            known = self._namespaces
        async with self.locks.hold(("namespace", name)):
            if name not in known:
                reply = await self.client.exchange("POST", NAMESPACES.path(), {"metadata": {"name": name}})
                if reply.status not in (201, 403, 409):
                    raise ApiError(reply.status, reply.body)
                known.add(name)

    def forget_namespaces(self) -> None:
        self._namespaces = None

    async def has_helm_release(self, namespace: str, name: str) -> bool | None:
        """None if we may not look."""
        async with self.locks.hold(("helm", namespace)):
            read_at, names = self._helm_releases.get(namespace, (float("-inf"), None))
            if time.monotonic() - read_at > _HELM_CACHE_SECONDS:
                query = {"labelSelector": "owner=helm,status!=uninstalled,status!=superseded"}
                found = await self._list_if_allowed(SECRETS.path(namespace), query)
                names = None if found is None else {s["metadata"]["labels"].get("name") for s in found}
                self._helm_releases[namespace] = time.monotonic(), names
        return None if names is None else name in names

    async def version(self) -> str:
        async with self.locks.hold("version"):
            self._version = self._version or (await self.client.send("GET", "/version"))["gitVersion"]
        return self._version

    async def refresh_capabilities(self) -> None:
        """Only a cluster that runs a chart needs them fresh."""
        if self._version:
            self._version = ""
            await asyncio.gather(self.discovery.refresh(), self.version())

    async def may_list(self, resource: Resource, namespace: str) -> bool:
        """For a list that we can do without. A confined daemon often lacks the right, so it asks first,
        since each refusal would show in the cluster's audit log."""
        if not self.confined_to:
            return True
        async with self.locks.hold(("rights", resource)):
            asked_at, allowed = self._list_rights.get(resource, (float("-inf"), False))
            if time.monotonic() - asked_at > _RIGHTS_CACHE_SECONDS:
                attributes = {"verb": "list", "group": resource.group, "resource": resource.plural}
                review = {"spec": {"resourceAttributes": attributes | {"namespace": namespace}}}
                allowed = (await self.client.send("POST", _ACCESS_REVIEWS, review))["status"]["allowed"]
                self._list_rights[resource] = time.monotonic(), allowed
        return allowed

    async def _list_if_allowed(self, path: str, query: dict[str, str]) -> list[Object] | None:
        try:
            return await self.client.list(path, query, accept=METADATA_LIST)
        except ApiError as error:
            if error.status != 403:
                raise
        return None
