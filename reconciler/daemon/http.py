"""The HTTP interface. A route needs the token unless it is listed as open."""

import hmac
from collections.abc import Awaitable, Callable
from functools import partial
from operator import itemgetter
from types import SimpleNamespace

import orjson
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, REGISTRY, generate_latest
from pydantic import TypeAdapter, ValidationError

from reconciler.daemon import webhook
from reconciler.daemon.collector import gauges
from reconciler.daemon.service import Service
from reconciler.model.data import Json, dig
from reconciler.model.errors import ReconcilerError
from reconciler.pipeline import approvals, operations, status
from reconciler.pipeline.aggregation import summarise_objects

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_OPEN = {"/metrics", "/healthz", "/readyz", "/webhook"}
_MOST_BODY_BYTES = 16 * 1024 * 1024


def application(service: Service, token: str) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path not in _OPEN and not hmac.compare_digest(offered, f"Bearer {token}".encode()):
            raise web.HTTPUnauthorized(
                text="this needs the daemon's token\n", headers={"WWW-Authenticate": "Bearer"}
            )
        try:
            return await handler(request)
        except ReconcilerError as error:
            raise web.HTTPConflict(text=f"{error}\n") from None

    app = web.Application(middlewares=[guard], client_max_size=_MOST_BODY_BYTES)
    app.router.add_get("/healthz", _alive)
    app.router.add_get("/readyz", partial(_ready, service))
    app.router.add_get("/metrics", partial(_metrics, service))
    app.router.add_post("/webhook", partial(webhook.receive, service))
    app.router.add_get("/api/status", partial(_status, service))
    app.router.add_post("/api/approve", partial(_approve, service))
    app.router.add_post("/api/{decision:pause|resume|rollback}", partial(_decide, service))
    app.router.add_get("/api/history", partial(_history, service))
    return app


def _json(value: Json) -> web.Response:
    return web.Response(body=orjson.dumps(value), content_type="application/json")


async def _alive(request: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def _ready(service: Service, request: web.Request) -> web.Response:
    return web.Response(text="ok\n") if service.ready else web.Response(status=503, text="starting\n")


async def _metrics(service: Service, request: web.Request) -> web.Response:
    state = SimpleNamespace(collect=partial(gauges, service.engine, config_failed=bool(service.config_error)))
    body = generate_latest(REGISTRY) + generate_latest(state)
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


async def _status(service: Service, request: web.Request) -> web.Response:
    objects = await summarise_objects(service.engine)
    return _json(status.describe(service.engine, service.config_error) | {"objects": objects})


async def _approve(service: Service, request: web.Request) -> web.Response:
    try:
        ids = set(dig(orjson.loads(await request.read()), "ids"))
    except (orjson.JSONDecodeError, TypeError):
        raise web.HTTPBadRequest(
            text='send {"ids": [...]}, with ids from the held entries of /api/status\n'
        ) from None
    approved = await approvals.approve(service.engine, lambda target, held: target.request_id(held) in ids)
    return _json({"approved": approved + await operations.approve_partitions(service.engine, ids)})


async def _decide(service: Service, request: web.Request) -> web.Response:
    try:
        selection = TypeAdapter(operations.Selection).validate_json(await request.read())
    except ValidationError:
        raise web.HTTPBadRequest(text='send {"bundle": "", "repos": [], "clusters": []}\n') from None
    if (decision := request.match_info["decision"]) == "rollback":
        return _json({"done": await operations.roll_back(service.engine, selection)})
    return _json({"done": await operations.set_paused(service.engine, selection, decision == "pause")})


async def _history(service: Service, request: web.Request) -> web.Response:
    repairs = [
        {"time": drift.at, "event": "repaired", "repo": drift.repo, "bundle": drift.bundle, "commit": ""}
        | {"clusters": [member.cluster.name], "count": 1, "message": f"{drift.key}, which was {drift.cause}"}
        for member in service.engine.members.values()
        for drift in member.site.drifts
    ]
    return _json({"events": sorted([*service.engine.history.events, *repairs], key=itemgetter("time"))})
