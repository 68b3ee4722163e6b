"""Publishes the summaries of the clusters that this process serves, and carries out approvals meant for them."""

import asyncio
import contextlib
from collections.abc import Set
from itertools import islice

from reconciler.api.config import Ref
from reconciler.api.decisions import Subject
from reconciler.api.errors import ReconcilerError
from reconciler.kube.client import Client
from reconciler.pipeline.commands import approvals
from reconciler.pipeline.commands.operations import held_ids
from reconciler.pipeline.decisions import RELEASE, cluster_name, ref_of
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.member import Member
from reconciler.pipeline.reports.survey import Survey
from reconciler.runtime.tasks import Tasks, together
from reconciler.sharding import summary as summaries
from reconciler.sharding.home import Home
from reconciler.sharding.relay import Relay
from reconciler.sharding.summary import Summary

_BATCH = 32


class Reporter:
    def __init__(self, engine: Engine, home: Home, relay: Relay, client: Client, tasks: Tasks) -> None:
        self._engine, self._home, self._relay, self._client = engine, home, relay, client
        self._tasks, self._survey = tasks, Survey(engine)
        self._due: dict[Ref, None] = dict.fromkeys(engine.members)  # In order, so that none starves.
        self._waiting: set[Ref] = set()
        self._carried_out: set[tuple[Subject, float]] = set()
        self._worker = home.worker("publish summaries", self._step, tasks)

    async def run(self) -> None:
        self._relay.on_stirred = self.stir
        self._engine.decisions.listeners.append(self._decided)
        try:
            while True:
                for cluster in self._relay.declined.keys() - self._engine.members.keys():
                    del self._relay.declined[cluster]
                waiting, self._waiting = self._waiting, set()
                for cluster in waiting:
                    self.stir(cluster)
                if self._due:
                    self._worker.wake()
                await asyncio.sleep(self._home.tick)
        finally:
            self._engine.decisions.listeners.remove(self._decided)
            self._relay.on_stirred = lambda cluster: None
            self._relay.declined.clear()

    def stir(self, cluster: Ref) -> None:
        if cluster in self._engine.members:
            self._due[cluster] = None
            self._worker.wake()

    def _decided(self, subject: Subject) -> None:
        if subject.kind == RELEASE:
            self.stir(ref_of(subject.cluster))

    async def _step(self) -> None:
        while batch := list(islice(self._due, _BATCH)):
            if (
                self._engine.decisions.unsaved
            ):  # What a ledger has restored goes before the news that it was read.
                with contextlib.suppress(ReconcilerError):
                    await self._engine.decisions.save()
            for cluster in batch:
                del self._due[cluster]
            await together(self._publish(cluster) for cluster in batch)

    async def _publish(self, cluster: Ref) -> None:
        if (member := self._engine.members.get(cluster)) is None:
            return
        if cluster not in self._relay.declined and not _has_settled(member):
            self._waiting.add(cluster)  # The last summary stands, so a restart writes nothing.
            return
        papers, name = self._home.papers, self._home.options.name("summary", cluster)
        paper = papers[name]
        summary = self._summarise(member, summaries.read(paper))
        self._carry_out_approvals(cluster, summary)
        try:
            await papers.write(self._client, name, paper._replace(packed=summaries.write(summary)))
        except ReconcilerError:
            self._waiting.add(cluster)
            raise

    def _summarise(self, member: Member, before: Summary | None) -> Summary:
        cluster, relay = member.cluster.ref, self._relay
        rows = summaries.without_reasons(
            self._survey.of(member), lambda repo, bundle: relay.reason(repo, bundle, cluster)
        )
        summary = Summary(rows, summaries.parts_of(member, before))
        if cluster not in relay.declined:
            relay.offer_grants(cluster)
        earlier = {*relay.declined.get(cluster, ()), *(before.declined if before else ())}
        relay.declined[cluster] = declined = {
            grant.id
            for grant in relay.published.get(cluster, {}).values()
            if grant.id in earlier or (grant.is_open(summary) and grant.is_useless(summary))
        }
        return summary._replace(declined=tuple(sorted(declined)))

    def _carry_out_approvals(self, cluster: Ref, summary: Summary) -> None:
        decisions = self._engine.decisions
        standing = {(subject, decisions.get(subject)) for subject in decisions.about(RELEASE)}
        self._carried_out &= standing
        due = {
            each[0].detail: each
            for each in standing - self._carried_out
            if each[0].cluster == cluster_name(cluster)
        }
        if ids := due.keys() & held_ids(summary.rows) if due else None:
            self._carried_out.update(due[id] for id in ids)
            self._tasks.start(self._approve(ids), f"approve on {cluster[1]}")

    async def _approve(self, ids: Set[str]) -> None:
        async def attempt() -> None:
            await approvals.approve(self._engine, lambda target, held: target.request_id(held) in ids)

        await self._home.persist(attempt)


def _has_settled(member: Member) -> bool:
    return member.error is not None or (member.connected and all(d.tried for d in member.deliveries.values()))
