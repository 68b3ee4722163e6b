"""A small blocking Kubernetes client. It shares no code with the daemon's, so it can check that one."""

import json
import ssl
from collections.abc import Mapping
from urllib.parse import quote, urlencode

import urllib3

from reconciler.api.data import Json, Object
from reconciler.sandbox.processes import SandboxError

_PATCH_TYPES = {
    "apply": "application/apply-patch+yaml",
    "json": "application/json-patch+json",
    "merge": "application/merge-patch+json",
    "strategic": "application/strategic-merge-patch+json",
}
_MANAGER = "sandbox"


class ApiError(SandboxError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status


class Client:
    """A `kind` is `Deployment`, or `Deployment.apps` where two groups share the name."""

    def __init__(self, url: str, token: str, authority: bytes) -> None:
        self.url, self.token = url, token
        self.tls = ssl.create_default_context(cadata=authority.decode())
        self._pool = urllib3.PoolManager(ssl_context=self.tls, maxsize=8, retries=False, timeout=60)
        self._kinds: dict[str, tuple[str, Object]] = {}

    def request(
        self,
        method: str,
        path: str,
        body: Json = None,
        *,
        params: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Json:
        """The answer as JSON, or as text if it is not JSON. Raises ApiError for a status of 400 or more."""
        defaults = {
            "Authorization": f"Bearer {self.token}",
            "Content-Type": "application/json",
            "User-Agent": _MANAGER,
        }
        try:
            response = self._pool.request(
                method,
                self.url + path + (f"?{urlencode(params)}" if params else ""),
                body=None if body is None else json.dumps(body, ensure_ascii=False).encode(),
                headers={**defaults, **(headers or {})},
            )
        except urllib3.exceptions.HTTPError as error:
            raise SandboxError(f"{self.url} did not answer: {error}") from error
        if response.status >= 400:
            raise ApiError(response.status, f"{method} {path}: {response.data.decode()}")
        return (
            response.json() if "json" in response.headers.get("Content-Type", "") else response.data.decode()
        )

    def get(self, kind: str, name: str, namespace: str | None = None) -> Object | None:
        """The object, or None if it or its kind does not exist."""
        try:
            return self._object("GET", self.path(kind, name, namespace))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def create(self, obj: Object, *, manager: str = _MANAGER) -> Object:
        return self._object("POST", self._collection_of(obj), obj, params={"fieldManager": manager})

    def apply(self, obj: Object, manager: str = _MANAGER, *, force: bool = True) -> Object:
        params = {"fieldManager": manager, "force": str(force).lower()}
        return self._object("PATCH", self.path_of(obj), obj, params, _PATCH_TYPES["apply"])

    def patch(
        self,
        kind: str,
        name: str,
        namespace: str | None,
        patch: Json,
        type: str = "merge",
        subresource: str | None = None,
        manager: str = _MANAGER,
    ) -> Object:
        path = self.path(kind, name, namespace) + (f"/{subresource}" if subresource else "")
        return self._object("PATCH", path, patch, {"fieldManager": manager}, _PATCH_TYPES[type])

    def delete(self, kind: str, name: str, namespace: str | None = None, **options: Json) -> Object:
        """`options` are the fields of DeleteOptions."""
        return self._object("DELETE", self.path(kind, name, namespace), options or None)

    def path(self, kind: str, name: str | None, namespace: str | None, api_version: str | None = None) -> str:
        """A named object with no namespace is in `default`; a collection with none spans them all."""
        preferred, resource = self._resource(kind)
        version = api_version or preferred
        steps = ["/apis" if "/" in version else "/api", version]
        if resource["namespaced"] and (name or namespace):
            steps += ["namespaces", namespace or "default"]
        return "/".join([*steps, resource["name"], *([quote(name)] if name else [])])

    def path_of(self, obj: Object) -> str:
        return f"{self._collection_of(obj)}/{quote(obj['metadata']['name'])}"

    def _collection_of(self, obj: Object) -> str:
        kind = f"{obj['kind']}.{obj['apiVersion'].rpartition('/')[0]}"
        return self.path(kind, None, obj["metadata"].get("namespace", "default"), obj["apiVersion"])

    def _object(
        self,
        method: str,
        path: str,
        body: Json = None,
        params: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Object:
        return dict(self.request(method, path, body, params=params, headers={"Content-Type": content_type}))

    def _resource(self, kind: str) -> tuple[str, Object]:
        if kind not in self._kinds:
            self._kinds = self._discover()
        if kind not in self._kinds:
            raise ApiError(404, f"the server has no kind {kind}")
        return self._kinds[kind]

    def _discover(self) -> dict[str, tuple[str, Object]]:
        accept = {"Accept": "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"}
        kinds: dict[str, tuple[str, Object]] = {}
        groups = [g for root in ("/api", "/apis") for g in self.request("GET", root, headers=accept)["items"]]
        for group in groups:
            name = group["metadata"].get("name", "")
            for version in group["versions"]:  # The preferred one comes first.
                for resource in version.get("resources", []):
                    kind = resource.get("responseKind", {}).get("kind")
                    found = {"name": resource["resource"], "namespaced": resource["scope"] == "Namespaced"}
                    for key in (kind, f"{kind}.{name}"):
                        kinds.setdefault(key, (f"{name}/{version['version']}".lstrip("/"), found))
        return kinds

    # Last, because its name hides the built-in from the annotations below it.
    def list(self, kind: str, namespace: str | None = None, *, selector: str = "") -> list[Object]:
        listing = self._object("GET", self.path(kind, None, namespace), params={"labelSelector": selector})
        type_fields = {"apiVersion": listing["apiVersion"], "kind": kind.partition(".")[0]}
        return [type_fields | item for item in listing["items"]]
