"""One of several processes: a standby, or the holder of a shard, and then perhaps the leader too."""

import contextlib

from reconciler.api.config import Cluster
from reconciler.api.errors import ReconcilerError
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.reports.survey import Survey
from reconciler.pipeline.role import Role
from reconciler.runtime import metrics
from reconciler.runtime.tasks import Tasks
from reconciler.sharding.fleet import Fleet
from reconciler.sharding.home import Home
from reconciler.sharding.leader import Leader
from reconciler.sharding.options import ReplicaOptions
from reconciler.sharding.outlook import FleetOutlook
from reconciler.sharding.record import HomeShelf
from reconciler.sharding.relay import FleetRollouts
from reconciler.sharding.reporter import Reporter
from reconciler.sharding.shard import Claims


class Replica(Role):
    serves_all = False

    def __init__(self, options: ReplicaOptions) -> None:
        self.home = home = Home(options)
        self._shard = home.lease(options.name(f"shard-{options.index}"))
        self._leadership = home.lease(options.name("leader"))
        self.fence = self._shard.check
        self._as_shard, self._as_leader = home.connect(self.fence), home.connect(self._leadership.check)
        self._tasks = Tasks()
        self._warm: list[object] = []  # Keeps the renders in memory.

    def leads(self) -> bool:
        return self._leadership.held

    def serves(self, cluster: Cluster) -> bool:
        return cluster.ref in self._claims.served

    def hears_of(self, cluster: Cluster) -> bool:
        return True

    def attach(self, engine: Engine) -> None:
        """Before it has read its configuration."""
        self._engine, engine.role = engine, self
        self._rollouts = engine.rollouts = FleetRollouts(engine)
        self._fleet = Fleet(engine, self.home, self._rollouts)
        self._claims = Claims(engine, self.home, self._shard, self._as_shard)
        engine.outlook = FleetOutlook(engine, self._fleet, self._rollouts)
        engine.decisions.shelf = HomeShelf(self.home, engine.decisions)
        engine.listeners.append(self.home.worker("stay warm", self._stay_warm, self._tasks).wake)
        metrics.LEADER.set(0)

    async def start(self, survey: Survey) -> None:
        survey.elsewhere = self._fleet.rows
        self._tasks.start(self._fleet.run(), "follow the fleet")
        self._tasks.start(self.home.hold(self._shard, self._serve), "hold the shard")

    async def stop(self) -> None:
        await self._tasks.close()

    async def aclose(self) -> None:
        await self.stop()
        await self.home.close()

    async def _serve(self) -> None:
        engine, tasks = self._engine, Tasks()
        tasks.start(Reporter(engine, self.home, self._rollouts, self._as_shard, tasks).run(), "report")
        tasks.start(self.home.hold(self._leadership, self._lead), "stand for leader")
        try:
            await self._claims.run(tasks)
        finally:
            await tasks.close()
            await self._claims.drop_all()

    async def _lead(self) -> None:
        await Leader(self._engine, self.home, self._fleet, self._rollouts, self._as_leader).run()

    async def _stay_warm(self) -> None:
        """A standby contacts no cluster. So it fetches charts, and renders all that is not one."""
        engine, options, warm = self._engine, self.home.options, list[object]()
        for revision in [each.revision for each in engine.repositories.values() if each.revision]:
            for variant, clusters in [each for placed in revision.placed.values() for each in placed]:
                known = (revision.workspace.clusters[ref] for ref in clusters)
                cluster = next((c for c in known if options.shard_of(c) == options.index), None)
                if self._shard.held:
                    break
                with contextlib.suppress(ReconcilerError):  # The holder reports it.
                    if (
                        cluster
                        and not (
                            await variant.prepare(revision.snapshot.tree, engine.releases.renderer)
                        ).uses_helm
                    ):
                        warm.append(await engine.resolver(cluster).entry(revision, variant, None))
        self._warm = warm
