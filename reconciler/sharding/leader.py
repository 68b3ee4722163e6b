"""What only the leader publishes: grants, and the orders of clusters in pull mode. It also tidies the home."""

import asyncio

from reconciler.api.config import Ref
from reconciler.api.decisions import Subject
from reconciler.api.errors import ReconcilerError
from reconciler.kube.client import Client
from reconciler.pipeline.commands.operations import held_ids
from reconciler.pipeline.decisions import BINDING, RELEASE, cluster_name, ref_of
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.rollout.rollouts import KNOWN
from reconciler.runtime import metrics
from reconciler.runtime.tasks import Tasks, together
from reconciler.sharding import grants, orders
from reconciler.sharding.fleet import Fleet
from reconciler.sharding.home import Home
from reconciler.sharding.papers import pack
from reconciler.sharding.relay import FleetRollouts

_TICKS_BETWEEN_TIDYING = 30


class Leader:
    """One term of office."""

    def __init__(
        self, engine: Engine, home: Home, fleet: Fleet, rollouts: FleetRollouts, client: Client
    ) -> None:
        self._engine, self._home, self._fleet, self._rollouts = engine, home, fleet, rollouts
        self._client, self._tasks = client, Tasks()
        self._config = engine.config
        self._pulling: dict[str, Ref] = {}  # By the name of its orders.
        self._ordered: grants.Grants = {}
        self._due: set[str] = set()
        self._granter = home.worker("publish grants", self._publish_grants, self._tasks)
        self._orderer = home.worker("publish orders", self._publish_orders, self._tasks)
        self._tidier = home.worker("tidy the home", self._tidy, self._tasks)

    async def run(self) -> None:
        engine, papers = self._engine, self._home.papers
        self._rollouts.on_grants = self._granter.wake
        engine.decisions.listeners.append(self._decided)
        papers.listeners.append(self._changed)
        metrics.LEADER.set(1)
        try:
            self._take_office()
            while True:
                for _ in range(_TICKS_BETWEEN_TIDYING):
                    self._look()
                    await asyncio.sleep(self._home.tick)
                self._tidier.wake()
        finally:
            metrics.LEADER.set(0)
            engine.decisions.listeners.remove(self._decided)
            papers.listeners.remove(self._changed)
            self._rollouts.on_grants = lambda: None
            self._fleet.adopt_grants()
            await self._tasks.close()

    def _take_office(self) -> None:
        self._fleet.adopt_grants()
        self._granter.wake()
        self._configure()
        for label, repository in self._engine.repositories.items():
            self._rollouts.revised(label)
            self._engine.placers[repository].wake()

    def _configure(self) -> None:
        self._config, name = self._engine.config, self._home.options.name
        self._pulling = {name("orders", c.ref): c.ref for c in self._engine.chosen_clusters() if c.spec.pull}
        self._order(*self._pulling)

    def _look(self) -> None:
        engine = self._engine
        if self._config is not engine.config:
            self._configure()
            self._granter.wake()
        for label, repository in engine.repositories.items():
            revision, known = repository.revision, engine.decisions.get(Subject(KNOWN, label))
            if revision and not known and all(map(self._fleet.is_heard_of, repository.workspace.clusters)):
                self._rollouts.all_heard(label, revision.snapshot.commit)
        for subject in engine.decisions.about(RELEASE):  # An approval is for once.
            summary = self._rollouts.summaries.get(ref_of(subject.cluster))
            if not (summary and subject.detail in held_ids(summary.rows)):
                engine.decisions.set(subject, None)

    def _decided(self, subject: Subject) -> None:
        if subject.kind in BINDING or subject.kind == RELEASE:
            self._order(
                *(
                    [self._home.options.name("orders", ref_of(subject.cluster))]
                    if subject.cluster
                    else self._pulling
                )
            )

    def _changed(self, name: str) -> None:
        if name != self._home.options.name("grants"):
            return self._order(name)
        self._order(
            *(n for n, c in self._pulling.items() if self._ordered.get(c) != self._rollouts.published.get(c))
        )
        self._ordered = self._rollouts.published
        self._granter.wake()

    def _order(self, *names: str) -> None:
        if due := self._pulling.keys() & names:
            self._due |= due
            self._orderer.wake()

    async def _publish_grants(self) -> None:
        """They are one object, written on condition that it is as we last saw it. So a leader that has
        missed another's grant cannot publish its own, and it starts again from what is there."""
        engine, papers, name = self._engine, self._home.papers, self._home.options.name("grants")
        wanted = [
            grant
            for cluster, each in self._rollouts.open.items()
            for grant in each.values()
            if cluster in engine.config.clusters and grant.repo in engine.repositories
        ]
        if wanted or name in papers.all:
            self._fleet.own_grants = pack(grants.write(wanted))
            await papers.write(self._client, name, papers[name]._replace(packed=self._fleet.own_grants))

    async def _publish_orders(self) -> None:
        async def publish(name: str) -> None:
            papers, decisions, cluster = self._home.papers, self._engine.decisions, self._pulling[name]
            approvals = (s for s in decisions.about(RELEASE) if s.cluster == cluster_name(cluster))
            facts = decisions.concerning(cluster) | decisions.facts(approvals)
            packed = pack(orders.write(self._rollouts.published.get(cluster, {}).values(), facts))
            try:
                await papers.write(self._client, name, papers[name]._replace(packed=packed))
            except ReconcilerError:
                self._due.add(name)
                raise

        due, self._due = self._due & self._pulling.keys(), set()
        await together(map(publish, due))

    async def _tidy(self) -> None:
        """Removes the objects of clusters that have left the configuration."""
        home, name = self._home, self._home.options.name
        unused = [
            each
            for each, paper in home.papers.all.items()
            if each.startswith((name("summary."), name("orders.")))
            and not (each in self._fleet.named or each in self._pulling or home.leases.holder(paper.holder))
        ]
        await together(home.papers.delete(self._client, each) for each in unused)
