"""Pull mode: a shard of one, inside its cluster. It needs no Lease to write there, so it outlasts the home."""

import asyncio
import contextlib

from reconciler.api.config import Cluster, Ref
from reconciler.api.decisions import Decision
from reconciler.api.errors import ReconcilerError, UsageError
from reconciler.kube.watch import Watch
from reconciler.pipeline.decisions import RELEASE, cluster_name
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.reports.survey import Survey
from reconciler.pipeline.role import Role
from reconciler.runtime import metrics
from reconciler.runtime.tasks import Tasks
from reconciler.sharding import orders
from reconciler.sharding.home import Home
from reconciler.sharding.options import ReplicaOptions
from reconciler.sharding.papers import Papers
from reconciler.sharding.relay import Relay
from reconciler.sharding.reporter import Reporter

_SLOWER = 4  # Its Lease is only a sign of life, and there may be thousands.
_FIRST_TRY_SECONDS = 5


class _PulledRollouts(Relay):
    def reason(self, repo: str, bundle: str, cluster: Ref) -> str:
        if cluster in self.declined:
            return "it waits for its turn; the status in the home cluster says why"
        return "it waits for its turn, and the home cluster cannot be reached"


class Pull(Role):
    def __init__(self, options: ReplicaOptions) -> None:
        self._name, self._home = options.pull, Home(options) if options.home else None
        self._tasks = Tasks()
        self._cluster: Ref | None = None

    def leads(self) -> bool:
        return self._home is None

    def reaches(self, cluster: Cluster) -> bool:
        return cluster.spec.pull and self._name in (cluster.name, cluster_name(cluster.ref))

    def serves(self, cluster: Cluster) -> bool:
        return cluster.ref == self._cluster

    def hears_of(self, cluster: Cluster) -> bool:
        return self.reaches(cluster)

    def attach(self, engine: Engine) -> None:
        self._engine, engine.role = engine, self
        if self._home:
            self._relay = engine.rollouts = _PulledRollouts(engine)
            metrics.LEADER.set(0)

    async def start(self, survey: Survey) -> None:
        found = [cluster.ref for cluster in self._engine.config.clusters.values() if self.reaches(cluster)]
        if len(found) != 1:
            remedy = "write WORKSPACE/NAME" if found else "declare a Cluster of that name with `pull: true`"
            raise UsageError(f"--pull {self._name} should name one Cluster in pull mode; {remedy}")
        if self._home:
            await self._join(self._home, found[0])
        self._cluster = found[0]
        await self._engine.seat()

    async def stop(self) -> None:
        await self._tasks.close()

    async def aclose(self) -> None:
        if self._home:
            await self._home.close()

    async def _join(self, home: Home, cluster: Ref) -> None:
        def watch(papers: Papers, what: str) -> Watch:
            query = {"fieldSelector": f"metadata.name={home.options.name(what, cluster)}"}
            return Watch(home.client, papers.path, query, papers)

        inbox = home.new_papers()
        inbox.listeners.append(lambda name: self._obey(inbox[name].content))
        watches = watch(inbox, "orders"), watch(home.papers, "summary")
        with contextlib.suppress(ReconcilerError, TimeoutError):  # A pause may have come while we were away.
            async with asyncio.timeout(_FIRST_TRY_SECONDS):
                for each in watches:
                    await each.list()
        for each in watches:
            self._tasks.start(each.run(), "watch the home")
        name = home.options.name("pull", cluster)
        lease = home.lease(name, identity=name, slower=_SLOWER)
        client = home.connect(lease.check)

        async def report() -> None:
            tasks = Tasks()
            try:
                await Reporter(self._engine, home, self._relay, client, tasks).run()
            finally:
                await tasks.close()

        self._tasks.start(home.hold(lease, report), "report to the home")

    def _obey(self, content: bytes) -> None:
        decisions = self._engine.decisions
        granted, facts = orders.read(content)
        used = decisions.facts(subject for subject in decisions.about(RELEASE) if subject not in facts)
        decisions.merge(
            {**facts, **{subject: Decision(None, made.at + 1e-3) for subject, made in used.items()}}
        )
        self._relay.receive(granted)
