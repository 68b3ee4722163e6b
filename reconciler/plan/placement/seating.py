"""Narrows each bundle's targets by the recorded decisions, and lists the questions that those answer.

Nothing here decides. Where the record lacks an answer or is out of date, what is there stays as it is.
"""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from reconciler.api.config import GitRepoSpec, Ref
from reconciler.api.fleet import FleetFile
from reconciler.plan.placement.seats import Assignment, Seat, Shares, repelling
from reconciler.plan.targets import Workspace, follows_repo

Stage = Literal["targets", "spared", "rule", "shares"]
STAGES: tuple[Stage, ...] = (
    "targets",
    "spared",
    "rule",
    "shares",
)  # Each narrows what those before it leave.

LEAVING = "it has been placed elsewhere, and stays until its new copies are healthy"
_OUT_OF_DATE = "it stays until its placement has been decided again"


class Topic(NamedTuple):
    stage: Stage
    name: str  # Of a rule, for the stages `targets` and `rule`; otherwise of a bundle.

    @property
    def is_rule(self) -> bool:
        return self.stage in ("targets", "rule")

    def __str__(self) -> str:
        return f"PlacementRule {self.name}" if self.is_rule else f"the placement of bundle {self.name}"


@dataclass(slots=True)
class Question:
    allowed: set[Seat] = field(default_factory=set)
    bundles: set[str] = field(default_factory=set)


@dataclass(slots=True)
class Seating:
    """One bundle."""

    plain: frozenset[Ref]  # Clusters that no decision concerns, kept apart because they may be thousands.
    decided: dict[tuple[Ref, str], Seat] = field(default_factory=dict)
    kept: dict[Seat, str] = field(default_factory=dict)  # Neither updated nor removed, and why.
    doubted: set[Ref] = field(default_factory=set)  # Where it may be under a former name.
    awaits: Topic | None = None  # The decision without which nothing is known.
    shares: Shares | None = None

    def seats(self) -> set[Seat]:
        return {*map(Seat, self.plain), *self.decided.values()}

    def add(self, seats: Iterable[Seat]) -> None:
        for seat in sorted(seats):
            if seat.own_copy or seat.cluster not in self.plain:
                self.decided.setdefault((seat.cluster, seat.bundle_name("")), seat)


Recall = Callable[[Topic], Assignment | None]


def is_concerned(bundle: FleetFile, repo: GitRepoSpec, workspace: Workspace) -> bool:
    ruled = bundle.placement_rule or any(target.placement_rule for target in repo.targets)
    return bool(ruled or _is_divided(bundle) or workspace.tainted)


def _is_divided(bundle: FleetFile) -> bool:
    return bundle.replica_scheduling is not None and bundle.replica_scheduling.strategy != "Duplicated"


class Arrangement:
    def __init__(
        self,
        bundles: Mapping[str, tuple[FleetFile, frozenset[Ref]]],
        repo: GitRepoSpec,
        workspace: Workspace,
        recall: Recall,
    ) -> None:
        """`bundles` has each one's options, and the clusters that its targets select."""
        self._repo, self._workspace, self._record = repo, workspace, recall
        self.answers: dict[Topic, Assignment] = {}
        self.questions: dict[Topic, Question] = {}
        self.seatings = {name: Seating(clusters) for name, (_, clusters) in bundles.items()}
        self._by_targets([name for name, (spec, _) in bundles.items() if follows_repo(spec, repo)])
        for name, (spec, _) in bundles.items():
            if not spec.placement_rule:
                self._by_taints(name, spec)
        self._narrow(
            {n: Topic("rule", s.placement_rule) for n, (s, _) in bundles.items() if s.placement_rule}
        )
        self._narrow({n: Topic("shares", n) for n, (s, _) in bundles.items() if _is_divided(s)})

    def _recall(self, topic: Topic) -> Assignment | None:
        if topic not in self.answers and (answer := self._record(topic)):
            self.answers[topic] = answer
        return self.answers.get(topic)

    def _ask(self, topic: Topic, bundle: str, seats: Iterable[Seat]) -> None:
        question = self.questions.setdefault(topic, Question())
        question.allowed.update(seats)
        question.bundles.add(bundle)

    def _by_targets(self, names: list[str]) -> None:
        entries, matching = self._repo.targets, self._workspace.matching_any
        rules = dict.fromkeys(entry.placement_rule for entry in entries if entry.placement_rule)
        if not rules:
            return
        unruled = matching([entry for entry in entries if not entry.placement_rule])
        reach = {name: self.seatings[name].plain for name in names}
        for name in names:
            self.seatings[name].plain &= unruled
        for rule in rules:
            topic, matched = (
                Topic("targets", rule),
                matching([e for e in entries if e.placement_rule == rule]),
            )
            allowed = {name: reach[name] & matched for name in names}
            anywhere = frozenset[Ref]().union(*set(allowed.values()))
            self.questions[topic] = Question(set(map(Seat, anywhere)), set(names))
            for name in names:
                self._follow(topic, self.seatings[name], allowed[name], anywhere)

    def _by_taints(self, name: str, spec: FleetFile) -> None:
        seating, topic = self.seatings[name], Topic("spared", name)
        tainted = [cluster for ref, cluster in self._workspace.tainted.items() if ref in seating.plain]
        repelled = [cluster for cluster in tainted if repelling(cluster, spec.tolerations, incumbent=False)]
        spared = {Seat(c.ref) for c in repelled if not repelling(c, spec.tolerations, incumbent=True)}
        if repelled:
            seating.plain -= {cluster.ref for cluster in repelled}
        if spared:
            self._ask(topic, name, spared)
            answer = self._recall(topic) or Assignment(leaving=frozenset(spared))
            seating.add(spared & answer.chosen)
            seating.kept |= dict.fromkeys(spared - answer.chosen, _OUT_OF_DATE)
            seating.doubted |= {seat.cluster for seat in answer.leaving}

    def _narrow(self, topics: Mapping[str, Topic]) -> None:
        """Bundles that name the same rule share its decision, and so stay together."""
        seats = {name: self.seatings[name].seats() for name in topics}
        for name, topic in topics.items():
            self._ask(topic, name, seats[name])
        anywhere = {
            topic: {s.cluster for s in self.questions[topic].allowed} for topic in set(topics.values())
        }
        for name, topic in topics.items():
            seating = self.seatings[name]
            if seating.awaits:  # An answer now would take its seats for gone.
                self.questions.pop(topic, None)
            seating.plain, seating.decided = frozenset(), {}
            self._follow(topic, seating, {seat.cluster for seat in seats[name]}, anywhere[topic])
            for slot, seat in list(seating.decided.items()):
                # An old answer must not free a bundle from the Deployer that it has been given since.
                if seat not in seats[name] and not (topic.is_rule and seat.deployer):
                    seating.kept[seating.decided.pop(slot)] = _OUT_OF_DATE

    def _follow(self, topic: Topic, seating: Seating, allowed: Set[Ref], anywhere: Set[Ref]) -> None:
        if (answer := self._recall(topic)) is None:
            seating.awaits = seating.awaits or topic
            return
        seating.add(seat for seat in answer.chosen if seat.cluster in allowed)
        seating.kept |= {seat: _OUT_OF_DATE for seat in answer.chosen if seat.cluster not in anywhere}
        seating.kept |= dict.fromkeys(answer.leaving, LEAVING)
        seating.shares = answer.shares or None
