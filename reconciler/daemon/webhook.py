"""`/webhook`: a push is only ever a reason to poll."""

from aiohttp import web

from reconciler.daemon.service import Service
from reconciler.model.config import Ref
from reconciler.pipeline.credentials import GLOBAL_WEBHOOK_SECRET
from reconciler.sources import webhooks
from reconciler.telemetry import metrics


async def receive(service: Service, request: web.Request) -> web.Response:
    engine = service.engine
    secrets = engine.config.secrets
    common = [ref for ref in secrets if ref[1] == GLOBAL_WEBHOOK_SECRET]
    accepts: dict[str, list[Ref]] = {}
    for label, repository in engine.repositories.items():
        repo = repository.access.repo
        accepts[label] = [(repo.workspace, repo.spec.webhook_secret)] if repo.spec.webhook_secret else common
    candidates = {*common, *(ref for refs in accepts.values() for ref in refs)} & secrets.keys()
    body = await request.clone(client_max_size=webhooks.MAX_BODY_BYTES).read() if candidates else b""
    proven = {ref for ref in candidates if webhooks.verify(request.headers, body, secrets[ref].values)}
    if not proven:
        metrics.WEBHOOKS.labels("refused").inc()
        raise web.HTTPUnauthorized(text="the signature is wrong, or no webhook secret is configured\n")
    push = webhooks.pushed(request.headers, body)
    concerned = [
        repository
        for label, repository in engine.repositories.items()
        if push and proven.intersection(accepts[label]) and push.concerns(repository.access.repo)
    ]
    for repository in concerned:
        engine.poll(repository)
    if push and not concerned:
        service.reload_soon()  # It may be about the configuration's own repository.
    metrics.WEBHOOKS.labels("triggered" if concerned else "ignored").inc()
    return web.json_response({"triggered": [repository.identity.name for repository in concerned]})
