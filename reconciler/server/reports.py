"""The routes that only read."""

import contextlib
from operator import itemgetter

import orjson
from aiohttp import web

from reconciler.api.config import DEFAULT_WORKSPACE, Ref
from reconciler.api.data import Json, Object, digest_bytes
from reconciler.apply.cache import Drift
from reconciler.server.access import Tokens
from reconciler.server.guard import offers
from reconciler.server.service import Service
from reconciler.status import detail
from reconciler.status.detail import summarise_objects
from reconciler.status.explanation import explain
from reconciler.status.matrix import matrix
from reconciler.status.report import Query, StatusReport
from reconciler.status.rows import paced

_MOST_AGGREGATED_TARGETS = 5000


def as_json(value: Json) -> web.Response:
    return web.Response(body=orjson.dumps(value), content_type="application/json")


async def status(service: Service, request: web.Request) -> web.StreamResponse:
    """Streams the status as JSON in pieces, so that a large fleet's report does not hold up the event loop."""
    query = _query(request)
    found = StatusReport(service.stores, query)
    async for cluster in paced(await service.status.clusters()):
        found.add(cluster)
    too_many = found.counts.total() > _MOST_AGGREGATED_TARGETS
    objects = [] if too_many else await summarise_objects(service.stores, found.chosen)
    if _flag(request, "brief"):
        async for _ in paced(found.abridge()):
            pass
    rollouts = query.entries([rollout async for rollout in paced(found.summary.rollouts())])
    rest = {"rollouts": rollouts, "objects": objects, "objectsOmitted": too_many}
    opening = orjson.dumps(found.surroundings() | rest)[:-1] + b',"targets":['

    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    with contextlib.suppress(ConnectionError):  # The reader has left.
        await response.prepare(request)
        await response.write(opening)
        async for piece in paced(found.encoded_targets()):
            await response.write(piece)
        await response.write_eof(b"]}")
    return response


async def fleet(service: Service, tokens: Tokens, request: web.Request) -> web.Response:
    found = await matrix(service.stores, await service.status.clusters())
    read_only = not offers(request, tokens.full)
    body = orjson.dumps(found | {"configError": service.stores.config_error, "readOnly": read_only})
    headers = {"ETag": f'"{digest_bytes(body)}"'}
    if request.headers.get("If-None-Match") == headers["ETag"]:
        return web.Response(status=304, headers=headers)
    return web.Response(body=body, content_type="application/json", headers=headers)


async def target(service: Service, request: web.Request) -> web.Response:
    return as_json(await detail.describe_target(service.stores, service.status, *_target(request)))


async def diff(service: Service, request: web.Request) -> web.Response:
    return as_json(await detail.describe_diffs(service.stores, *_target(request)))


async def explanation(service: Service, request: web.Request) -> web.Response:
    bundle = _needed(request, "bundle")
    return as_json(explain(service.stores, service.status, bundle, request.query.get("cluster", "")))


async def history(service: Service, request: web.Request) -> web.Response:
    query = _query(request)
    events = query.entries(service.stores.history.events)
    async for cluster in paced(list(service.stores.clusters.values())):
        events += query.entries(_repair(cluster.name, drift) for drift in cluster.cache.drifts)
    return as_json({"events": sorted(events, key=itemgetter("time"))})


def _repair(cluster: str, drift: Drift) -> Object:
    fields = f": {', '.join(drift.fields)}" if drift.fields else ""
    return {
        "time": drift.at,
        "event": "repaired",
        "repo": drift.repo,
        "bundle": drift.bundle,
        "commit": "",
        "clusters": [cluster],
        "count": 1,
        "message": f"{drift.key}, which was {drift.cause}{fields}",
    }


def _query(request: web.Request) -> Query:
    names = ("bundle", "cluster", "repo", "state")
    patterns = {name: list(filter(None, request.query.getall(name, ()))) for name in names}
    return Query(**patterns, held=_flag(request, "held"))


def _flag(request: web.Request, name: str) -> bool:
    return request.query.get(name) in ("1", "true")


def _target(request: web.Request) -> tuple[str, str, Ref]:
    workspace, slash, name = _needed(request, "cluster").partition("/")
    cluster = (workspace, name) if slash else (DEFAULT_WORKSPACE, workspace)
    return _needed(request, "id"), _needed(request, "bundle"), cluster


def _needed(request: web.Request, name: str) -> str:
    if not request.query.get(name):
        raise web.HTTPBadRequest(text=f"the parameter {name} is missing\n")
    return request.query[name]
