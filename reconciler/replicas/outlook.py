"""What placement knows of clusters that other processes serve."""

from collections.abc import Collection

from reconciler.kube.client import Client
from reconciler.kube.credentials import Credentials
from reconciler.model.config import Ref
from reconciler.model.errors import ReconcilerError
from reconciler.pipeline.addresses import address_of
from reconciler.pipeline.capacity import Capacity, read_capacity
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.outlook import Outlook, Progress
from reconciler.pipeline.revision import Variant
from reconciler.plan.board import ABSENT
from reconciler.replicas.fleet import Fleet
from reconciler.replicas.relay import FleetRollouts
from reconciler.replicas.summary import Part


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

    def _contacts(self, cluster: Ref) -> bool:
        """The leader has every shard's credentials."""
        return True

    async def _measure(self, cluster: Ref) -> Capacity:
        engine = self._engine
        if cluster in self._members:
            return await super()._measure(cluster)
        if cluster in self._rollouts.offline or not engine.role.reaches(engine.config.clusters[cluster]):
            raise ReconcilerError(f"cluster {cluster[1]} is offline or in pull mode")
        address = address_of(engine.config.clusters[cluster], engine.config, engine.inputs)
        client = Client(Credentials(address), concurrency=2)
        try:
            return await read_capacity(client)
        finally:
            await client.close()
