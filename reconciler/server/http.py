"""The HTTP interface. `guard` says which routes need which token."""

from functools import partial
from types import SimpleNamespace

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, REGISTRY, generate_latest
from pydantic import TypeAdapter, ValidationError

from reconciler.commands import operations
from reconciler.server import pages, reports, webhook
from reconciler.server.access import Tokens
from reconciler.server.collector import gauges
from reconciler.server.guard import add_headers, guard
from reconciler.server.reports import as_json
from reconciler.server.service import Service

_MOST_BODY_BYTES = 16 * 1024 * 1024


def application(service: Service, tokens: Tokens) -> web.Application:
    app = web.Application(middlewares=[guard(tokens)], client_max_size=_MOST_BODY_BYTES)
    app.on_response_prepare.append(add_headers)
    app.router.add_get("/", _page)
    app.router.add_get("/healthz", _alive)
    app.router.add_get("/readyz", partial(_ready, service))
    app.router.add_get("/metrics", partial(_metrics, service))
    app.router.add_post("/webhook", partial(webhook.receive, service))
    app.router.add_get("/api/status", partial(reports.status, service), allow_head=False)
    app.router.add_get("/api/matrix", partial(reports.fleet, service, tokens))
    app.router.add_get("/api/target", partial(reports.target, service))
    app.router.add_get("/api/diff", partial(reports.diff, service))
    app.router.add_get("/api/explain", partial(reports.explanation, service))
    app.router.add_get("/api/history", partial(reports.history, service))
    app.router.add_post("/api/approve", partial(_approve, service))
    app.router.add_post("/api/{decision:pause|resume|rollback}", partial(_decide, service))
    return app


async def _page(request: web.Request) -> web.Response:
    return web.Response(text=pages.page(), content_type="text/html", headers=pages.headers())


async def _alive(request: web.Request) -> web.Response:
    return web.Response(text="ok\n")


async def _ready(service: Service, request: web.Request) -> web.Response:
    return web.Response(text="ok\n") if service.ready else web.Response(status=503, text="starting\n")


async def _metrics(service: Service, request: web.Request) -> web.Response:
    present = await gauges(service)
    body = generate_latest(REGISTRY) + generate_latest(SimpleNamespace(collect=lambda: present))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


async def _approve(service: Service, request: web.Request) -> web.Response:
    try:
        approval = TypeAdapter(operations.Approval).validate_json(await request.read())
    except ValidationError:
        usage = 'send {"ids": [...]}, with ids from the held entries of /api/status\n'
        raise web.HTTPBadRequest(text=usage) from None
    return as_json({"approved": await service.approve(approval.ids, approval.clusters)})


async def _decide(service: Service, request: web.Request) -> web.Response:
    try:
        selection = TypeAdapter(operations.Selection).validate_json(await request.read())
    except ValidationError:
        raise web.HTTPBadRequest(text='send {"bundle": "", "repos": [], "clusters": []}\n') from None
    if (decision := request.match_info["decision"]) == "rollback":
        return as_json({"done": await operations.roll_back(service.stores, selection)})
    return as_json({"done": await operations.set_paused(service.stores, selection, decision == "pause")})
