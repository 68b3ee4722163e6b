"""Answers one question of placement: who keeps a tainted cluster, a rule's choice, a division of replicas."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from reconciler.api.config import Cluster, Configuration
from reconciler.api.data import digest
from reconciler.api.errors import ReconcilerError
from reconciler.api.placement import ReplicaScheduling
from reconciler.interpret.interpreters import Interpreters
from reconciler.pipeline.decisions import Decisions
from reconciler.pipeline.modes import Mode
from reconciler.pipeline.placing import advisors
from reconciler.pipeline.placing.outlook import Outlook, Unknowable
from reconciler.pipeline.resolving.resolver import Resolver
from reconciler.pipeline.resolving.workloads import COMPLETIONS, Workload, workloads
from reconciler.pipeline.revision import Revision
from reconciler.plan.placement import candidates, division, rules
from reconciler.plan.placement.deployers import Inventory
from reconciler.plan.placement.rules import Verdict
from reconciler.plan.placement.seating import Question, Topic
from reconciler.plan.placement.seats import Assignment, Seat
from reconciler.runtime.workers import to_worker_thread


class Host(Protocol):
    mode: Mode
    config: Configuration
    deployers: Inventory
    decisions: Decisions
    interpreters: Interpreters
    outlook: Outlook

    @property
    def leading(self) -> bool: ...

    def resolver(self, cluster: Cluster) -> Resolver: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Inquiry:
    host: Host
    config: Configuration  # The one that the revision was made under.
    repo: str
    revision: Revision
    topic: Topic
    question: Question
    recorded: Assignment | None

    async def answer(self) -> tuple[Assignment, Assignment, Verdict]:
        """What held before, what should hold now, and why."""
        if self.topic.stage == "spared":
            return Assignment(), self._spared(), Verdict()
        if self.topic.stage == "shares":
            return await self._by_division()
        return await self._by_rule()

    def _holds(self, seat: Seat) -> bool | None:
        """None if unknown. Where it has not been ruled out before, it may be there under a former name."""
        if (present := self.host.outlook.present(self.repo, seat.cluster)) is None:
            return None
        names = {seat.bundle_name(name) for name in self.question.bundles}
        ruled_out = (
            self.recorded is not None
            and seat not in self.recorded.chosen
            and seat not in self.recorded.leaving
        )
        if present & names or seat.own_copy or ruled_out:
            return bool(present & names)
        return any(self.revision.has_left(name) for name in present)

    def _last(self, seats: set[Seat]) -> Assignment:
        """Before the first decision, a bundle is an incumbent wherever it runs."""
        return self.recorded or Assignment(chosen=frozenset(filter(self._holds, seats)))

    def _spared(self) -> Assignment:
        held = {seat: self._holds(seat) for seat in self.question.allowed}
        known = self.recorded.chosen if self.recorded else frozenset()
        chosen = frozenset(seat for seat, holds in held.items() if holds or (holds is None and seat in known))
        return Assignment(chosen=chosen, leaving=frozenset(s for s in held if held[s] is None) - chosen)

    async def _by_rule(self) -> tuple[Assignment, Assignment, Verdict]:
        host, access, allowed = self.host, self.revision.access, self.question.allowed
        if (rule := self.config.rules.get((access.repo.workspace, self.topic.name))) is None:
            raise ReconcilerError(
                f"it is not in workspace {access.repo.workspace}; declare it, or correct the name"
            )
        if host.mode == "offline" and any(advisor.kind == "http" for advisor in rule.spec.advisors):
            raise Unknowable("it depends on an advisor that is not contacted")
        trusted = self.topic.stage == "targets"
        offered, refused = candidates.offered(
            rule.spec, allowed, self.config, host.deployers, access.repo, trusted=trusted
        )
        last = self._last({candidate.seat for candidate in offered})
        scan = self.revision.scan
        if (scan.failures or scan.errors) and not {s.cluster for s in last.chosen} <= {
            s.cluster for s in allowed
        }:
            raise ReconcilerError("a bundle that may name it cannot be read")
        has_failed = partial(host.outlook.has_failed, rule.spec.failover)
        fit, unfit = candidates.eligible(rule.spec, offered, self.config, last.chosen, has_failed)
        advice = await advisors.advice(rule, fit, last.chosen, access.secrets, host.outlook.capacities)
        verdict = await asyncio.to_thread(rules.decide, rule.spec, fit, last.chosen, advice)
        verdict.reasons |= refused | unfit
        if not fit and any(has_failed(seat.cluster, True) for seat in last.chosen):
            raise ReconcilerError("there is no reachable cluster to fail over to")
        return last, Assignment(chosen=frozenset(verdict.decisions)), verdict

    async def _by_division(self) -> tuple[Assignment, Assignment, Verdict]:
        scheduling = self.revision.scan.bundles[self.topic.name].spec.replica_scheduling
        assert scheduling
        last, has_failed = self._last(self.question.allowed), self.host.outlook.has_failed
        failed = {
            s for s in self.question.allowed if has_failed(scheduling.failover, s.cluster, s in last.chosen)
        }
        seats = {seat.id: seat for seat in sorted(self.question.allowed - failed)}
        if failed and not seats:
            raise ReconcilerError("there is no reachable cluster to fail over to")
        basis = digest(scheduling.strategy, scheduling.generation)
        shares: dict[str, Mapping[str, int]] = {}
        for workload in await self._workloads(list(seats.values())) if seats else ():
            previous = last.shares.get(workload.id, {})
            counts = shares[workload.id] = await self._divide(
                workload, scheduling, seats, previous, basis != last.basis
            )
            if workload.completions:
                shares[workload.id + COMPLETIONS] = division.webster(
                    workload.completions, counts, workload.id
                )
        chosen = {seat for id, seat in seats.items() if not shares or any(id in c for c in shares.values())}
        reasons = {
            s: "it is unreachable" if s in failed else "it gets no replica"
            for s in self.question.allowed - chosen
        }
        verdict = Verdict(candidates=list(seats.values()), reasons=reasons)
        return last, Assignment(chosen=frozenset(chosen), shares=shares, basis=basis), verdict

    async def _workloads(self, seats: list[Seat]) -> list[Workload]:
        """As rendered for the first cluster that is reachable. Each other one checks that its totals agree."""
        live = (
            (seat, found) for seat in seats if (found := self.host.outlook.resolver(self.repo, seat.cluster))
        )
        seat, resolver = next(live, (seats[0], self.host.resolver(self.config.clusters[seats[0].cluster])))
        variant = next(
            v for v, clusters in self.revision.targeted[self.topic.name] if seat.cluster in clusters
        )
        variant = replace(variant, base=variant, seat=seat)
        release = (await resolver.entry(self.revision, variant, None)).release
        assert release
        return await to_worker_thread(lambda: list(workloads(release, self.host.interpreters)))

    async def _divide(
        self,
        workload: Workload,
        scheduling: ReplicaScheduling,
        seats: Mapping[str, Seat],
        previous: Mapping[str, int],
        fresh: bool,
    ) -> Mapping[str, int]:
        strategy, weights = scheduling.strategy, dict.fromkeys(seats, 0)
        if strategy == "StaticWeight":
            listed = scheduling.weight_preference.static_weight_list
            clusters = ((id, self.config.clusters[seat.cluster]) for id, seat in seats.items())
            weights = {id: division.static_weight(listed, c.name, c.metadata.labels) for id, c in clusters}
        elif fresh or division.needs_room(strategy, workload.replicas, seats, previous):
            known = await self.host.outlook.capacities({seat.cluster for seat in seats.values()})
            weights |= {
                id: known[s.cluster].room(workload.requirements)
                for id, s in seats.items()
                if s.cluster in known
            }
        try:
            return division.divide(
                strategy, workload.replicas, weights, previous, fresh=fresh, uid=workload.id
            )
        except division.Unschedulable as error:
            raise ReconcilerError(f"{workload.id} does not fit: {error}") from None
