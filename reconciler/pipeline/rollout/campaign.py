"""One staged bundle's rollout over time: its board, the releases granted, soaks, queries and deadline."""

import math
import time
from collections.abc import Callable, Set
from dataclasses import dataclass, field

from reconciler.api.config import Ref
from reconciler.api.data import Json
from reconciler.api.decisions import Subject
from reconciler.pipeline.decisions import Decisions, cluster_name
from reconciler.plan.board import ABSENT, Board, Standing
from reconciler.plan.partitions import Layout, Stage
from reconciler.plan.rollout import Pass, describe, next_pass

APPROVAL, IN_FLIGHT, SOAK = "approval", "in-flight", "soak"
QUERY_SECONDS = 10.0


@dataclass(slots=True)
class Answer:
    objection: str
    asked_at: float


@dataclass(slots=True, kw_only=True, eq=False)
class Campaign:
    repo: str
    bundle: str
    decisions: Decisions
    ask: Callable[["Campaign", Stage], None]  # Has a stage's query evaluated into `answers`.
    leads: Callable[[], bool]  # Otherwise it only keeps up, to answer status and to take over.
    board: Board = field(default_factory=Board)
    grants: dict[Ref, str] = field(default_factory=dict)  # Until the cluster reports that it has the release.
    answers: dict[str, Answer] = field(default_factory=dict)
    layout: Layout | None = None
    last: Pass = field(default_factory=Pass)
    overdue: str = ""  # Why it has missed its progress deadline.
    given_up: bool = False  # That has been acted on.
    wake_at: float = math.inf

    def put(self, cluster: Ref, standing: Standing) -> None:
        """A grant counts as released, so that no pass spends the same budget twice."""
        granted = self.grants.get(cluster)
        if granted is not None and standing.staged in (granted, None) and not standing.current:
            if standing.offline or standing.frozen:
                del self.grants[cluster]
                self._decide(self.subject(IN_FLIGHT, cluster), None)
            else:
                standing = standing._replace(
                    released=granted, available=False, proven=False, released_at=time.time()
                )
        else:
            self.grants.pop(cluster, None)
        if standing.available and standing.current and self.decisions.get(self.subject(IN_FLIGHT, cluster)):
            self._decide(self.subject(IN_FLIGHT, cluster), None)
        self.board.put(cluster, standing)

    def subject(self, kind: str, cluster: Ref | None = None, detail: str = "") -> Subject:
        return Subject(kind, self.repo, self.bundle, cluster_name(cluster) if cluster else "", detail)

    def advance(self, layout: Layout, now: float) -> list[Ref]:
        """The clusters that are granted their release by this pass."""
        self.layout, self.wake_at, self.overdue = layout, math.inf, ""
        self._check_deadline(layout, now)
        self._reset_soaks(layout)
        self.last = next_pass(
            layout, self.board, approved=self._approved, unproven=lambda s: self._unproven(s, now)
        )
        if self.overdue or not self.leads():
            return []
        for cluster in self.last.releases:
            standing = self.board.standings[cluster]
            self.grants[cluster] = standing.staged or ABSENT
            self.put(cluster, standing)
            self._decide(self.subject(APPROVAL, cluster), None)
        return self.last.releases

    @property
    def budgeted(self) -> bool:
        return self.layout is not None and any(s.budget < len(s.members) for s in self.layout.stages)

    def reason(self, cluster: Ref) -> str:
        """What a cluster is waiting for."""
        if self.overdue:
            return f"the rollout has stopped, because {self.overdue}"
        for stage in self.layout.stages[: self.last.reached] if self.layout else ():
            if cluster in stage.members:
                if stage.name in self.last.unapproved and not self._approved(cluster):
                    return f"partition {stage.name} needs approval; run `reconciler approve {self.bundle}`"
                return self.last.crowded.get(stage.name, "its turn is coming")
        return "; ".join(self.last.closed) or "its turn is coming"

    @property
    def moving(self) -> bool:
        """Whether it should get further by itself."""
        timed = self.wake_at != math.inf and not self.overdue
        return bool(
            self.grants or (self.board.releasable and (timed or self._reached() & self.board.promising))
        )

    @property
    def stuck(self) -> str:
        """Why it has stopped, unless that is by someone's choice."""
        if self.overdue or not self.board.releasable or self.last.unapproved or self.moving:
            return self.overdue
        broken = {c for c in self._reached() & self.board.behind if not self.board.standings[c].frozen}
        return (
            "; ".join([*self.last.closed, *self.last.crowded.values()])
            if broken - self.board.releasable or self.last.crowded
            else ""
        )

    def shielded(self, stopped: Set[Ref]) -> set[Ref]:
        """Members of later stages, if a gate stays shut for as long as `stopped` are behind."""
        if self.layout is None or self.layout.tolerated_stages:
            return set()
        reached = self.layout.stages[: self.last.reached]
        if not any(len(stage.members & stopped) > stage.tolerance for stage in reached):
            return set()
        return set(self.layout.members) - self._reached()

    def _decide(self, subject: Subject, value: Json) -> None:
        if self.leads():
            self.decisions.set(subject, value)

    def _reached(self) -> set[Ref]:
        stages = self.layout.stages[: self.last.reached] if self.layout else ()
        return self.board.in_flight.union(*(stage.members for stage in stages))

    def _approved(self, cluster: Ref) -> bool:
        return bool(
            self.decisions.get(self.subject(APPROVAL, cluster)) == self.board.standings[cluster].input
        )

    def _check_deadline(self, layout: Layout, now: float) -> None:
        if not (seconds := layout.strategy.progress_deadline):
            return
        standings = ((cluster, self.board.standings[cluster]) for cluster in self.board.in_flight)
        due = {
            c: s.released_at + seconds
            for c, s in standings
            if s.staged and s.released and not (s.proven or s.offline)
        }
        if late := {cluster for cluster, at in due.items() if at <= now}:
            self.overdue = f"{describe(late, self.board)} was not healthy within {seconds:g}s"
        self.wake_at = min((at for at in due.values() if at > now), default=math.inf)

    def _reset_soaks(self, layout: Layout) -> None:
        for stage in (stage for stage in layout.stages if stage.rules.soak):
            behind = self.board.behind & stage.members
            known = (cluster for cluster in behind if self.board.standings[cluster].staged is not None)
            if sum(1 for _ in known) > stage.tolerance:
                self._decide(self.subject(SOAK, detail=stage.name), None)

    def _unproven(self, stage: Stage, now: float) -> str:
        rules, subject = stage.rules, self.subject(SOAK, detail=stage.name)
        if not (rules.soak or rules.query):
            return ""
        assert self.layout
        changed_at = max((self.board.standings[cluster].released_at for cluster in stage.members), default=0)
        if rules.soak and (self.decisions.get(subject) or 0) <= changed_at:
            self._decide(subject, max(now, changed_at + 1e-3))
        later = self.layout.stages[self.layout.stages.index(stage) + 1 :]
        if not any(self.board.pending & each.members for each in later):
            return ""
        ends_at = (self.decisions.get(subject) or now) + rules.soak if rules.soak else changed_at
        if rules.query and (
            objection := self._objection(stage, now, ends_at if ends_at <= now else changed_at)
        ):
            return objection
        if now < ends_at:
            self.wake_at = min(self.wake_at, ends_at)
            return f"is soaking until {time.strftime('%H:%M:%S UTC', time.gmtime(ends_at))}"
        return ""

    def _objection(self, stage: Stage, now: float, not_before: float) -> str:
        assert self.layout
        answer = self.answers.get(stage.name)
        period = min(QUERY_SECONDS, max(1.0, stage.rules.soak / 4))
        if answer is None or answer.asked_at < not_before or now - answer.asked_at >= period:
            self.ask(self, stage)
        self.wake_at = min(self.wake_at, now + period)
        if answer and answer.objection:
            if stage.rules.soak:
                self._decide(self.subject(SOAK, detail=stage.name), now)
            changed_at = max(
                (self.board.standings[cluster].released_at for cluster in stage.members), default=now
            )
            if (seconds := self.layout.strategy.progress_deadline) and answer.asked_at > changed_at + seconds:
                self.overdue = f"the query of partition {stage.name} did not hold within {seconds:g}s"
            return f"fails its query: {answer.objection}"
        fresh = answer is not None and answer.asked_at >= not_before and now - answer.asked_at < 3 * period
        return "" if fresh else "waits for its query"
