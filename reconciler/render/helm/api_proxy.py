"""The API server that one helm process sees, so that helm never holds a cluster's credentials.

`--api-versions` only adds to helm's built-in list, which holds versions removed long ago, so a server is the
one way to give a chart true capabilities. Those are answered from memory. Only `lookup` reaches the cluster.
"""

import contextlib
import hmac
import re
import secrets
from collections.abc import AsyncIterator
from http import HTTPStatus
from urllib.parse import quote

import orjson
from aiohttp import web

from reconciler.api.data import Json, Object, dig
from reconciler.api.errors import InputError, ReconcilerError, TransientError
from reconciler.render.helm.chart import Chart
from reconciler.render.job import Answer, ClusterView

_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
_NOT_FOUND = Answer(HTTPStatus.NOT_FOUND, "text/plain", b"")
_GROUP_VERSION = re.compile(r"/api/(v1)|/apis/([^/]+/[^/]+)")
# A group version, then perhaps a namespace, a resource and perhaps a name. No subresource or watch fits.
_OBJECTS = re.compile(
    rf"(?:{_GROUP_VERSION.pattern})(?!/watch/)(/namespaces/[^/]+)?/(?P<resource>[^/]+)(/[^/]+)?"
)


class ApiProxy:
    """Serves one run of helm on the loopback interface. It answers only GET, and only with its own token."""

    def __init__(self, cluster: ClusterView, chart: Chart, *, lookups: bool) -> None:
        self._cluster = cluster
        self._chart = chart
        self._lookups = lookups
        # Go's client sends no bearer token without TLS, so the token leads the path.
        self._token = secrets.token_hex(16)
        self._failure: Exception | None = None
        self._resources: dict[str, Answer] = {}
        self.secrets: list[Json] = []  # What lookups of Secrets found.

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Yields the proxy's URL. Afterwards raises any failure to answer, whatever helm made of it."""
        runner = web.ServerRunner(web.Server(self._handle, access_log=None), shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}/{self._token}"
        finally:
            await runner.cleanup()
        if self._failure:
            raise self._failure

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        token, _, path = request.path[1:].partition("/")
        if request.method != "GET" or not hmac.compare_digest(token.encode(), self._token.encode()):
            return web.Response(status=HTTPStatus.FORBIDDEN)
        try:  # The query is dropped, and with it any watch.
            answer = await self._answer("/" + path, request.headers.get("Accept", ""))
        except Exception as error:
            self._failure = self._failure or error
            return web.Response(status=HTTPStatus.BAD_GATEWAY)
        headers = {"Content-Type": answer.content_type}
        return web.Response(status=answer.status, body=answer.body, headers=headers)

    async def _answer(self, path: str, accept: str) -> Answer:
        if path == "/version":
            major, minor, *_ = re.findall(r"\d+", self._cluster.version)
            return _json({"major": major, "minor": minor, "gitVersion": self._cluster.version})
        if path in ("/api", "/apis") and "apidiscovery" in accept:
            return _json(self._discovery(core=path == "/api"), _DISCOVERY)
        if {".", ".."} & set(path.split("/")):
            return _NOT_FOUND
        if found := _GROUP_VERSION.fullmatch(path):
            return await self._resources_of(path, found[1] or found[2])
        if not (found := _OBJECTS.fullmatch(path)):
            return _NOT_FOUND
        answer = await self._ask(path)
        if found[1] and found["resource"] == "secrets" and answer.status == HTTPStatus.OK:
            body = orjson.loads(answer.body)
            self.secrets += [{"data": dig(secret, "data")} for secret in body.get("items", [body]) or ()]
        return answer

    async def _resources_of(self, path: str, group_version: str) -> Answer:
        """Lists a group's resources, which `lookup` asks for first. A group that is not installed has none."""
        if path not in self._resources:
            answer = await self._ask(path)
            empty = {"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": group_version}
            self._resources[path] = answer if answer.status == HTTPStatus.OK else _json(empty)
        return self._resources[path]

    async def _ask(self, path: str) -> Answer:
        """Returns an object or a definite 404, and else raises: a chart answers "not found" with a new password."""
        where = self._chart.path or "."
        if not self._lookups:  # This render is shared with other clusters.
            problem = "`lookup` is called by a template that is put together while rendering"
            raise InputError(where, None, problem, remedy="write the call out in a template or a value")
        answer = await self._cluster.get(quote(path, safe="/:@"))
        if answer.status == HTTPStatus.FORBIDDEN:
            raise ReconcilerError(f"{where}: `lookup` is not allowed to read {path}")
        if answer.status not in (HTTPStatus.OK, HTTPStatus.NOT_FOUND):
            raise TransientError(f"{where}: the cluster answered {answer.status} to a `lookup` of {path}")
        return answer

    def _discovery(self, *, core: bool) -> Object:
        # Helm installs `crds/` before it renders, so the chart's own kinds count as served.
        served = [*self._cluster.api_versions, *self._chart.own_kinds]
        groups: dict[str, dict[str, set[str]]] = {}
        for entry in served:
            steps = entry.split("/")
            group, version, *kind = ["", *steps] if steps[0] == "v1" else steps
            if core == (not group):
                groups.setdefault(group, {}).setdefault(version, set()).update(kind)
        items = [
            {"metadata": {"name": group}, "versions": [_version(group, *each) for each in versions.items()]}
            for group, versions in groups.items()
        ]
        return {"kind": "APIGroupDiscoveryList", "apiVersion": "apidiscovery.k8s.io/v2", "items": items}


def _version(group: str, version: str, kinds: set[str]) -> Object:
    """Describes a version for discovery. Capabilities take only the kinds from it, so the rest need not be true."""
    resources = [
        {"resource": kind.lower(), "responseKind": {"group": group, "version": version, "kind": kind}}
        for kind in sorted(kinds)
    ]
    return {"version": version, "resources": resources}


def _json(value: Json, content_type: str = "application/json") -> Answer:
    return Answer(HTTPStatus.OK, content_type, orjson.dumps(value))
