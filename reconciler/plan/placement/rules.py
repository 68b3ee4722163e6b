"""A PlacementRule's decision: filter, let predicates refuse, then rank by weighted scores."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from reconciler.api.placement import Advisor, PlacementRuleSpec, Reference
from reconciler.plan.placement.seats import Candidate, Seat

Scores = Mapping[Seat, float]  # From 0 to 100. What an advisor leaves out, it does not recommend.

_HUB = "local-cluster"


@dataclass(slots=True, kw_only=True)
class Verdict:
    candidates: list[Seat] = field(default_factory=list)
    decisions: list[Seat] = field(default_factory=list)
    eliminators: list[Seat] = field(default_factory=list)
    recommendations: dict[str, Scores] = field(default_factory=dict)
    shortfall: int = 0
    reasons: dict[Seat, str] = field(default_factory=dict)  # For everything that was turned down.


def unfit(rule: PlacementRuleSpec, candidate: Candidate) -> str | None:
    if candidate.seat.cluster[1] == _HUB and not rule.include_local_cluster:
        return "it is the hub, and includeLocalCluster is not set"
    if not rule.target_labels.matches(candidate.labels):
        return "its labels do not match targetLabels"
    if rule.targets and not any(_names(target, candidate) for target in rule.targets):
        return "it is not among the rule's targets"
    return None


def decide(
    rule: PlacementRuleSpec,
    candidates: Iterable[Candidate],
    incumbents: Set[Seat],
    advice: Mapping[str, Scores],
) -> Verdict:
    """`advice` has the answer, by name, of each advisor that needs more than names and labels."""
    running = sorted(candidates, key=lambda c: (c.name, c.namespace, c.seat))
    verdict, wanted = Verdict(candidates=[c.seat for c in running]), rule.replicas
    totals = {c.seat: float(rule.decision_weight * (c.seat in incumbents)) for c in running}

    def ranked() -> list[Candidate]:
        return sorted(running, key=lambda c: (-totals[c.seat], c.seat not in incumbents))

    for advisor in sorted(rule.advisors, key=_turn):
        scores = _ask(advisor, ranked() if advisor.kind == "spread" else running, wanted, advice)
        verdict.recommendations[advisor.name] = scores
        if advisor.binds:
            reason = f"advisor {advisor.name} does not recommend it"
            verdict.reasons |= {c.seat: reason for c in running if c.seat not in scores}
            running = [c for c in running if c.seat in scores]
        else:
            for seat, score in scores.items():
                totals[seat] += advisor.weight * score / 100

    order = [c.seat for c in ranked()]
    verdict.decisions = order[:wanted]
    losers = order[len(verdict.decisions) :]
    verdict.shortfall = max(0, (wanted or 0) - len(order))
    if order and wanted is not None and len(order) != wanted < len(verdict.candidates):
        verdict.eliminators = [*verdict.reasons, *([] if _consensus(rule, verdict) else reversed(losers))]
    verdict.reasons |= {s: f"its total of {totals[s]:g} is not among the best {wanted}" for s in losers}
    return verdict


def _turn(advisor: Advisor) -> tuple[bool, bool, bool]:
    """Those whose answer depends on who else is left come later, and spread needs the others' totals."""
    return advisor.kind == "spread", not advisor.binds, advisor.kind == "alphabet"


def _ask(
    advisor: Advisor, running: Sequence[Candidate], wanted: int | None, advice: Mapping[str, Scores]
) -> Scores:
    if advisor.kind == "alphabet":
        return {c.seat: 100 for c in running[:wanted]}
    if advisor.kind == "veto":
        vetoes = [entry for entry in advisor.rules.resources if entry.name or entry.namespace]
        return {c.seat: 100 for c in running if not any(_names(entry, c) for entry in vetoes)}
    if advisor.kind == "spread":
        scores = _spread(advisor.rules.label, running)
        return dict(sorted(scores.items(), key=lambda pair: -pair[1])[:wanted]) if advisor.binds else scores
    given = advice[advisor.name] if running else {}
    return {c.seat: given[c.seat] for c in running if c.seat in given}


def _spread(label: str, best_first: Iterable[Candidate]) -> Scores:
    """The best of each value of the label scores 100, the second 50, the third 33, and so on."""
    seen: Counter[str] = Counter()
    scores = {}
    for candidate in best_first:
        if (value := candidate.labels.get(label)) is not None:
            seen[value] += 1
            scores[candidate.seat] = 100 / seen[value]
    return scores


def _consensus(rule: PlacementRuleSpec, verdict: Verdict) -> bool:
    """Whether the priority advisors agree on exactly the decision, so that nobody had to be eliminated."""
    lists = [set(found) for a in rule.advisors if not a.binds and (found := verdict.recommendations[a.name])]
    return bool(lists) and set.intersection(*lists) == set(verdict.decisions)


def _names(entry: Reference, candidate: Candidate) -> bool:
    # Upstream keeps each cluster in a namespace that is named after it.
    upstream = "" if candidate.seat.own_copy else candidate.name
    return entry.name in ("", candidate.name) and entry.namespace in ("", candidate.namespace, upstream)
