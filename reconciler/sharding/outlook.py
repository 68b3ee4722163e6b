"""What placement knows of clusters that other processes serve."""

import asyncio
import math
import time
from collections.abc import Collection

from reconciler.api.config import Ref
from reconciler.api.errors import ReconcilerError
from reconciler.kube.client import Client
from reconciler.kube.credentials import Credentials
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.placing.capacity import Capacity, read_capacity
from reconciler.pipeline.placing.outlook import Outlook, Progress
from reconciler.pipeline.revision import Variant
from reconciler.plan.board import ABSENT
from reconciler.runtime.tasks import together
from reconciler.sharding.fleet import Fleet
from reconciler.sharding.relay import FleetRollouts
from reconciler.sharding.summary import Part

_CAPACITY_SECONDS = 30  # For which a reading is reused, and the longest that one may take.


class FleetOutlook(Outlook):
    def __init__(self, engine: Engine, fleet: Fleet, rollouts: FleetRollouts) -> None:
        super().__init__(engine.members, rollouts.offline)
        self._engine, self._fleet, self._rollouts = engine, fleet, rollouts

    def connecting(self, clusters: Collection[Ref]) -> bool:
        return not all(map(self._fleet.is_heard_of, clusters))

    def present(self, repo: str, cluster: Ref) -> set[str] | None:
        if (own := super().present(repo, cluster)) is not None or (part := self._part(repo, cluster)) is None:
            return own
        return {name for name, standing in part.standings.items() if standing.released != ABSENT}

    def _progress(self, repo: str, cluster: Ref, variant: Variant) -> Progress:
        if cluster in self._members:
            return super()._progress(repo, cluster, variant)
        part, repository = self._part(repo, cluster), self._engine.repositories.get(repo)
        standing = part.standings.get(variant.bundle.name) if part else None
        if cluster in self._rollouts.offline or repository is None:
            return "stuck"
        if part is None or standing is None or part.token != repository.token:
            return "moving"
        if standing.current and standing.available:
            return "ready"
        return "stuck" if standing.failing or standing.frozen else "moving"

    def _part(self, repo: str, cluster: Ref) -> Part | None:
        summary = self._rollouts.summaries.get(cluster)
        return summary.parts.get(repo) if summary else None

    async def capacities(self, clusters: Collection[Ref]) -> dict[Ref, Capacity]:
        """The leader has every shard's credentials, so it asks their clusters itself."""
        found = await together(self._capacity(cluster) for cluster in clusters)
        known = {
            cluster: each for cluster, each in zip(clusters, found, strict=True) if isinstance(each, Capacity)
        }
        if found and not known:
            raise ReconcilerError(f"the nodes and Pods of no cluster can be read: {found[0]}")
        return known

    async def _capacity(self, cluster: Ref) -> Capacity | str:
        read_at, _ = self._capacities.get(cluster, (-math.inf, None))
        if cluster in self._members:
            return await self._read(cluster) or self._capacities[cluster][1]
        engine, declared = self._engine, self._engine.config.clusters.get(cluster)
        if declared is None or declared.spec.pull or cluster in self._rollouts.offline:
            return f"{cluster[1]} is offline or in pull mode"
        if time.monotonic() - read_at > _CAPACITY_SECONDS:
            client = Client(
                Credentials(engine.configurer.addresses.of(declared, engine.config)), concurrency=2
            )
            try:
                async with asyncio.timeout(_CAPACITY_SECONDS):
                    self._capacities[cluster] = time.monotonic(), await read_capacity(client)
            except (ReconcilerError, TimeoutError) as error:
                return str(error) or "it took too long"
            finally:
                await client.close()
        return self._capacities[cluster][1]
