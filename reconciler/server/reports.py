"""The routes that only read."""

import contextlib
from operator import itemgetter

import orjson
from aiohttp import web

from reconciler.api.config import DEFAULT_WORKSPACE, Ref
from reconciler.api.data import Json, Object, digest_bytes
from reconciler.converge.site import Drift
from reconciler.pipeline.reports import detail
from reconciler.pipeline.reports.aggregation import summarise_objects
from reconciler.pipeline.reports.explanation import explain
from reconciler.pipeline.reports.matrix import matrix
from reconciler.pipeline.reports.query import Query
from reconciler.pipeline.reports.rows import paced
from reconciler.pipeline.reports.status import Status
from reconciler.server.access import Tokens
from reconciler.server.guard import offers
from reconciler.server.service import Service

_MOST_AGGREGATED_TARGETS = 5000


def as_json(value: Json) -> web.Response:
    return web.Response(body=orjson.dumps(value), content_type="application/json")


async def status(service: Service, request: web.Request) -> web.StreamResponse:
    engine, query = service.engine, _query(request)
    found = Status(engine, query)
    async for cluster in paced(await service.survey.clusters()):
        found.add(cluster)
    too_many = found.counts.total() > _MOST_AGGREGATED_TARGETS
    objects = [] if too_many else await summarise_objects(engine, found.chosen)
    async for _ in paced(found.abridge() if _flag(request, "brief") else ()):
        pass
    rollouts = query.entries([rollout async for rollout in paced(found.tally.rollouts())])
    rest = {"rollouts": rollouts, "objects": objects, "objectsOmitted": too_many}
    opening = orjson.dumps(found.surroundings(service.config_error) | rest)[:-1] + b',"targets":['

    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    with contextlib.suppress(ConnectionError):  # The reader has left.
        await response.prepare(request)
        await response.write(opening)
        async for piece in paced(found.encoded_targets()):
            await response.write(piece)
        await response.write_eof(b"]}")
    return response


async def fleet(service: Service, tokens: Tokens, request: web.Request) -> web.Response:
    found = await matrix(service.engine, await service.survey.clusters())
    body = orjson.dumps(
        found | {"configError": service.config_error, "readOnly": not offers(request, tokens.full)}
    )
    headers = {"ETag": f'"{digest_bytes(body)}"'}
    if request.headers.get("If-None-Match") == headers["ETag"]:
        return web.Response(status=304, headers=headers)
    return web.Response(body=body, content_type="application/json", headers=headers)


async def target(service: Service, request: web.Request) -> web.Response:
    return as_json(await detail.describe_target(service.engine, service.survey, *_target(request)))


async def diff(service: Service, request: web.Request) -> web.Response:
    return as_json(await detail.describe_diffs(service.engine, *_target(request)))


async def explanation(service: Service, request: web.Request) -> web.Response:
    return as_json(explain(service.engine, _needed(request, "bundle"), request.query.get("cluster", "")))


async def history(service: Service, request: web.Request) -> web.Response:
    query = _query(request)
    events = query.entries(service.engine.history.events)
    async for member in paced(list(service.engine.members.values())):
        events += query.entries(_repair(member.cluster.name, drift) for drift in member.site.drifts)
    return as_json({"events": sorted(events, key=itemgetter("time"))})


def _repair(cluster: str, drift: Drift) -> Object:
    fields = f": {', '.join(drift.fields)}" if drift.fields else ""
    event = {"time": drift.at, "event": "repaired", "repo": drift.repo, "bundle": drift.bundle, "commit": ""}
    return event | {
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
