"""The whole fleet as one replica sees it: each cluster's summary, and whether anyone attends to the cluster."""

import asyncio
import time
from collections.abc import Iterator
from functools import partial

from pydantic import ValidationError

from reconciler.api.config import Cluster, Ref
from reconciler.api.rollout import Strategy
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.reports.rows import ClusterRows, Row, Sheet
from reconciler.sharding import grants
from reconciler.sharding import summary as summaries
from reconciler.sharding.home import Home
from reconciler.sharding.relay import FleetRollouts
from reconciler.sharding.summary import Part, Summary

_UNATTENDED = "no process serves it now"


class Fleet:
    def __init__(self, engine: Engine, home: Home, rollouts: FleetRollouts) -> None:
        self._engine, self._home, self._rollouts = engine, home, rollouts
        self._repositories = engine.repositories  # Each reload makes a new one.
        self.named: dict[str, Cluster] = {}  # By the name of its summary, which alone says whose that is.
        self._leases: dict[Ref, str] = {}  # Under which each is served.
        self._lost: set[Ref] = set()
        # A shard that starts with us needs a moment to claim its clusters.
        self._patient_until = time.monotonic() + home.options.lease_seconds
        self._tokens: dict[str, str] = {}
        self.own_grants = b""  # What this process last tried to publish as the leader.
        engine.listeners.append(self._reconfigured)
        home.papers.listeners.append(self._changed)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._home.tick)
            for cluster in [c for c in self._leases if self._is_lost(c) != (c in self._lost)]:
                self._hear(cluster)

    def is_heard_of(self, cluster: Ref) -> bool:
        """Whether there is nothing more to wait for."""
        return (
            cluster in self._rollouts.summaries
            or cluster in self._rollouts.offline
            or cluster not in self._leases
        )

    def rows(self) -> Iterator[ClusterRows]:
        for cluster in self.named.values():
            if (ref := cluster.ref) not in self._engine.members:
                summary = self._rollouts.summaries.get(ref)
                rows = summary.rows if summary else self._unreported(cluster)
                rows = summaries.with_reasons(rows, partial(self._reason, ref))
                yield (
                    rows._replace(reachable=False, offline=True, error=_UNATTENDED)
                    if ref in self._lost
                    else rows
                )

    def adopt_grants(self) -> None:
        """Takes what is published as all that there is."""
        rollouts = self._rollouts
        before, rollouts.open = rollouts.open, {c: dict(each) for c, each in rollouts.published.items()}
        for cluster in (before.keys() | rollouts.open.keys()) & self._leases.keys():
            if before.get(cluster) != rollouts.open.get(cluster):
                self._hear(cluster)

    def _reason(self, cluster: Ref, repo: str, bundle: str) -> str:
        return self._rollouts.reason(repo, bundle, cluster)

    def _unreported(self, cluster: Cluster) -> ClusterRows:
        sheets = tuple(
            Sheet(
                label,
                repo.identity.workspace,
                repo.identity.name,
                tuple(Row(name, "Pending") for name, _ in placed),
            )
            for label, repo in self._engine.repositories_for(cluster).items()
            if repo.revision and (placed := repo.revision.variants_on(cluster.ref))
        )
        return ClusterRows(*cluster.ref, cluster.metadata.labels, False, False, "", sheets)

    def _reconfigured(self) -> None:
        if self._repositories is self._engine.repositories:
            return
        self._repositories, options = self._engine.repositories, self._home.options
        self.named = {options.name("summary", c.ref): c for c in self._engine.chosen_clusters()}
        self._rollouts.summaries.clear()
        self._leases.clear()
        self._changed(options.name("grants"))
        for name in self.named:
            self._changed(name)

    def _changed(self, name: str) -> None:
        paper, options = self._home.papers[name], self._home.options
        if name == options.name("grants"):
            self._rollouts.receive(grants.read(paper.content))
            if not (self._engine.leading and paper.packed == self.own_grants):
                self.adopt_grants()
        elif cluster := self.named.get(name):
            self._leases[cluster.ref] = (
                options.name("pull", cluster.ref) if cluster.spec.pull else paper.holder
            )
            if summary := self._believed(cluster, summaries.read(paper)):
                self._rollouts.summaries[cluster.ref] = summary
                self._keep_up(cluster, summary)
            self._hear(cluster.ref)

    def _believed(self, cluster: Cluster, summary: Summary | None) -> Summary | None:
        """A cluster in pull mode writes its own, and is believed only about itself."""
        if summary is None:
            return None
        known = self._engine.repositories_for(cluster)
        sheets = tuple(
            Sheet(sheet.label, repo.identity.workspace, repo.identity.name, sheet.rows)
            for sheet in summary.rows.sheets
            if (repo := known.get(sheet.label))
        )
        rows = summary.rows._replace(
            workspace=cluster.workspace, name=cluster.name, labels=cluster.metadata.labels, sheets=sheets
        )
        parts = {label: part for label, part in summary.parts.items() if label in known and _is_sound(part)}
        if cluster.spec.pull:
            parts = {label: _not_ahead_of_time(part) for label, part in parts.items()}
        return summary._replace(rows=rows, parts=parts)

    def _keep_up(self, cluster: Cluster, summary: Summary) -> None:
        """A rollout needs its processes on one commit, so another's news is a reason to poll."""
        for label, part in () if cluster.spec.pull else summary.parts.items():
            repository = self._engine.repositories[label]
            if part.token not in (repository.token, self._tokens.get(label)):
                self._tokens[label] = part.token
                self._engine.poll(repository)

    def _is_lost(self, cluster: Ref) -> bool:
        if cluster in self._engine.members or self._home.leases.holder(self._leases[cluster]):
            return False
        return cluster in self._rollouts.summaries or time.monotonic() > self._patient_until

    def _hear(self, cluster: Ref) -> None:
        member, summary = self._engine.members.get(cluster), self._rollouts.summaries.get(cluster)
        (self._lost.add if self._is_lost(cluster) else self._lost.discard)(cluster)
        offline = (
            member.offline if member else cluster in self._lost or bool(summary and summary.rows.offline)
        )
        self._rollouts.hear(cluster, offline=offline)


def _is_sound(part: Part) -> bool:
    try:
        for strategy in part.departing.values():
            Strategy.model_validate(strategy)
    except ValidationError:
        return False
    return part.standings.keys() >= set(part.staged)


def _not_ahead_of_time(part: Part) -> Part:
    """A time in the future would prolong the soak of others."""
    now = time.time()
    standings = {name: s._replace(released_at=min(now, s.released_at)) for name, s in part.standings.items()}
    return part._replace(standings=standings)
