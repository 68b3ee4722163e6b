"""The seats that a rule may choose among, and why each other one is out before any advisor is asked."""

from collections.abc import Callable, Iterable, Iterator, Set

from reconciler.api.config import Configuration, GitRepo, Ref
from reconciler.api.placement import PlacementRuleSpec
from reconciler.plan.placement.deployers import Inventory, of_type
from reconciler.plan.placement.rules import unfit
from reconciler.plan.placement.seats import Candidate, Seat, repelling


def offered(
    rule: PlacementRuleSpec,
    allowed: Iterable[Seat],
    config: Configuration,
    deployers: Inventory,
    repo: GitRepo,
    *,
    trusted: bool,
) -> tuple[list[Candidate], dict[Seat, str]]:
    """`trusted` says that configuration named the rule, rather than the repository."""
    found: dict[Seat, Candidate] = {}
    reasons = {}
    for seat in allowed:
        candidates = list(_candidates(rule.deployer_type, seat, config, deployers, repo, trusted))
        found |= {candidate.seat: candidate for candidate in candidates}
        if not candidates:
            reasons[seat] = f"it offers this repository no Deployer of type {rule.deployer_type}"
    return list(found.values()), reasons


def _candidates(
    type: str, seat: Seat, config: Configuration, deployers: Inventory, repo: GitRepo, trusted: bool
) -> Iterator[Candidate]:
    cluster = config.clusters[seat.cluster]
    itself = Candidate(seat, cluster.name, cluster.workspace, cluster.metadata.labels)
    if not type:
        yield itself
        return
    given = None if trusted else seat.deployer
    offers = of_type(deployers.get(seat.cluster, ()), repo, seat.cluster, type, instead_of=given)
    for offer in sorted(offers, key=lambda offer: (not offer.default, offer.key)):
        if not offer.is_target:
            yield itself._replace(seat=Seat(seat.cluster, offer.key))
            return
        namespace, _, name = offer.key.partition("/")
        yield Candidate(
            Seat(seat.cluster, offer.key, True), name, namespace, {**itself.labels, **offer.labels}
        )


def eligible(
    rule: PlacementRuleSpec,
    candidates: Iterable[Candidate],
    config: Configuration,
    incumbents: Set[Seat],
    has_failed: Callable[[Ref, bool], bool],
) -> tuple[list[Candidate], dict[Seat, str]]:
    fit, reasons = [], {}
    for candidate in candidates:
        seat = candidate.seat
        taint = repelling(config.clusters[seat.cluster], rule.tolerations, incumbent=seat in incumbents)
        if reason := unfit(rule, candidate) or (taint and f"the rule does not tolerate its taint {taint}"):
            reasons[seat] = reason
        elif has_failed(seat.cluster, seat in incumbents):
            reasons[seat] = "it is unreachable"
        else:
            fit.append(candidate)
    return fit, reasons
