"""Finds the fields of a release that a secret input flows into, by rendering it again from decoys."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from http import HTTPStatus

import orjson

from reconciler.api.data import Object, encode
from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.api.release import Release, kind_and_name, make_release
from reconciler.api.secrecy import EVERY_FIELD, secret_fields
from reconciler.kube.client import JSON
from reconciler.releases.answers import NOT_FOUND, lasting_part
from reconciler.render.job import Answer, ClusterView, Context

Render = Callable[[Context], Awaitable[Release]]


async def with_secret_fields(
    release: Release, context: Context, decoy_values: Callable[[], Awaitable[Object]], render: Render
) -> Release:
    """Returns the release with its secret fields recorded. If no decoy renders, every field stays secret."""
    for attempt in _decoy_contexts(context):
        try:
            decoy = await render(replace(attempt, values=await decoy_values()))
        except TransientError:
            raise
        except ReconcilerError:
            continue
        return await asyncio.to_thread(_compared, release, decoy)
    return release


def _decoy_contexts(context: Context) -> Iterator[Context]:
    cluster = context.cluster
    yield replace(context, decoys=True, cluster=cluster and _DecoyView(cluster, has_secrets=True))
    # A chart that parses what it looks up, such as a certificate, fails on a decoy. It can still make its own.
    if cluster or context.upgrade:
        cluster = cluster and _DecoyView(cluster, has_secrets=False)
        yield replace(context, decoys=True, cluster=cluster, upgrade=False)


def _compared(release: Release, decoy: Release) -> Release:
    twins = {(m.key, m.is_patch, m.hook): m for m in (*decoy.manifests, *decoy.hooks)}
    found: defaultdict[str, set[str]] = defaultdict(set)
    objects = []
    for manifest in (*release.manifests, *release.hooks):
        objects.append(manifest.parse())
        twin = twins.get((manifest.key, manifest.is_patch, manifest.hook))
        fields = found[kind_and_name(manifest.key)]
        if twin is None:
            fields.update(EVERY_FIELD)
        elif twin.digest != manifest.digest:
            fields.update(secret_fields(objects[-1], twin.parse()))
    recorded = {name: sorted(fields) for name, fields in found.items()}
    return make_release(objects, release.settings.model_copy(update={"secret_fields": recorded}))


def differs_only_in_secret_fields(old: Release, new: Release) -> bool:
    """Returns whether `new` would be a release only for what is known of its secret fields, which is no reason."""
    if not (old.settings.sensitive and new.settings.sensitive):
        return False
    before, after = (each.settings.model_dump(exclude={"secret_fields"}) for each in (old, new))
    return before == after and old.has_objects_of(new)


class _DecoyView:
    """Shows a cluster to a chart with a decoy for each value of each Secret, or with no Secrets at all."""

    def __init__(self, cluster: ClusterView, *, has_secrets: bool) -> None:
        self._cluster = cluster
        self._has_secrets = has_secrets

    @property
    def version(self) -> str:
        return self._cluster.version

    @property
    def api_versions(self) -> Sequence[str]:
        return self._cluster.api_versions

    async def get(self, path_and_query: str, accept: str = JSON) -> Answer:
        answer = await self._cluster.get(path_and_query, accept)
        body = orjson.loads(answer.body) if answer.status == HTTPStatus.OK else {}
        if body.get("kind") == "SecretList":
            secrets = (body["items"] or []) if self._has_secrets else []
            body["items"] = [lasting_part(secret, is_secret=True) for secret in secrets]
        elif body.get("kind") != "Secret":
            return answer
        elif self._has_secrets:
            body = lasting_part(body, is_secret=True)
        else:
            return NOT_FOUND
        return Answer(HTTPStatus.OK, JSON, encode(body))
