"""Serves `/webhook`. A verified push only causes a poll; nothing in its body is deployed."""

import asyncio
from collections.abc import Mapping

from aiohttp import web

from reconciler.api.config import Configuration, GitRepo, Ref, SecretData
from reconciler.config.current import GLOBAL_WEBHOOK_SECRET
from reconciler.runtime import metrics
from reconciler.server.service import Service
from reconciler.sources import webhooks

_BODY_SECONDS = 10  # After which GitHub and GitLab have given up too.


async def receive(service: Service, request: web.Request) -> web.Response:
    config = service.stores.config.documents
    accepts = {each: _secrets_for(each.config.access.repo, config) for each in service.stores.repos.values()}
    refs = _common_secrets(config).union(*accepts.values()) & config.secrets.keys()
    proven: set[Ref] = set()
    push = None
    if refs:
        secrets = {ref: config.secrets[ref].values for ref in refs}
        proven, push = await asyncio.to_thread(_examine, request.headers, await _body(request), secrets)
    if not proven:
        metrics.WEBHOOKS.labels("refused").inc()
        raise web.HTTPUnauthorized(text="the signature is wrong, or no webhook secret is configured\n")
    concerned = []
    if push:
        authorised = [each for each in accepts if proven & accepts[each]]
        concerned = [each for each in authorised if push.concerns(each.config.access.repo)]
        for repository in concerned:
            service.pushed(repository)
        service.stores.reload_requested.emit()  # The configuration may be in that repository too.
    metrics.WEBHOOKS.labels("triggered" if concerned else "ignored").inc()
    return web.json_response({"triggered": [repository.identity.name for repository in concerned]})


def _common_secrets(config: Configuration) -> set[Ref]:
    return {ref for ref in config.secrets if ref[1] == GLOBAL_WEBHOOK_SECRET}


def _secrets_for(repo: GitRepo, config: Configuration) -> set[Ref]:
    name = repo.spec.webhook_secret
    return {(repo.workspace, name)} if name else _common_secrets(config)


async def _body(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            return await request.clone(client_max_size=webhooks.MAX_BODY_BYTES).read()
    except TimeoutError:
        raise web.HTTPRequestTimeout from None


def _examine(
    headers: Mapping[str, str], body: bytes, secrets: Mapping[Ref, SecretData]
) -> tuple[set[Ref], webhooks.Push | None]:
    """Returns the Secrets that the sender has proved to know, and the push if there are any.

    It may hash the body once for each Secret, so it is run in a thread.
    """
    proven = {ref for ref, secret in secrets.items() if webhooks.verify(headers, body, secret)}
    push = webhooks.pushed(headers, body) if proven else None
    return proven, push
