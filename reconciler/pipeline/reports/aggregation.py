"""One object across the fleet, such as "web: 57/60 ready on 20 clusters"."""

from collections import defaultdict
from collections.abc import Iterable

from reconciler.api.data import Object
from reconciler.api.kinds import Key
from reconciler.converge.health import is_ready
from reconciler.converge.item import Item
from reconciler.interpret.interpreters import Interpreters
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.reports.detail import items_of
from reconciler.pipeline.reports.rows import ClusterRows, Sheet, paced
from reconciler.runtime.workers import to_worker_thread

_Copies = dict[tuple[str, str, Key], list[tuple[str, Item]]]


async def summarise_objects(engine: Engine, chosen: Iterable[tuple[ClusterRows, Sheet]]) -> list[Object]:
    copies: _Copies = defaultdict(list)
    async for cluster, sheet in paced(chosen):
        member = engine.members.get(cluster.ref)
        if member is None or (delivery := member.deliveries.get(sheet.label)) is None:
            continue
        for item in {item: None for row in sheet.rows for item in items_of(delivery.tenant, row.bundle)}:
            manifest = item.manifest
            if not manifest.is_patch and engine.interpreters.has(
                manifest.api_version, item.key.kind, "aggregate"
            ):
                # A confined cluster has the object in a namespace of its own.
                key = item.key._replace(namespace="") if member.cluster.spec.namespace else item.key
                copies[sheet.repo, item.bundle, key].append((cluster.name, item))
    return await to_worker_thread(_summarise, copies, engine.interpreters)


def _summarise(copies: _Copies, interpreters: Interpreters) -> list[Object]:
    found = []
    for (repo, bundle, key), items in sorted(copies.items()):
        statuses = [
            {
                "clusterName": cluster,
                "status": item.status,
                "applied": item.confirmed is not None,
                "health": "Healthy" if is_ready(item.health) else "Unhealthy",
            }
            for cluster, item in items
        ]
        if summary := interpreters.summarise(items[0][1].manifest.parse(), statuses):
            found.append(
                {"repo": repo, "bundle": bundle, **key._asdict(), "summary": summary, "clusters": len(items)}
            )
    return found
