"""One object across the fleet, such as "web: 57/60 ready on 20 clusters"."""

import asyncio
from collections import defaultdict

from reconciler.converge.health import is_ready
from reconciler.converge.item import Item
from reconciler.interpret.interpreters import Interpreters
from reconciler.model.data import Object
from reconciler.model.kinds import Key
from reconciler.pipeline.engine import Engine

_Copies = dict[tuple[str, str, Key], list[tuple[str, Item]]]


async def summarise_objects(engine: Engine) -> list[Object]:
    copies: _Copies = defaultdict(list)
    for delivery in engine.deliveries():
        cluster = delivery.resolver.cluster
        for item in delivery.tenant.index.items.values():
            if engine.interpreters.has(item.manifest.api_version, item.key.kind, "aggregate"):
                # A confined cluster has the object in a namespace of its own.
                key = item.key._replace(namespace="") if cluster.spec.namespace else item.key
                copies[item.identity.name, item.bundle, key].append((cluster.name, item))
    return await asyncio.to_thread(_summarise, copies, engine.interpreters)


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
