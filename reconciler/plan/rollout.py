"""One pass of a rollout: which clusters may take the staged release now, and why the rest may not."""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field
from itertools import islice

from reconciler.model.config import Ref
from reconciler.plan.board import Board
from reconciler.plan.partitions import Layout, Stage, in_order

_NAMED = 5


@dataclass(slots=True, kw_only=True)
class Pass:
    releases: list[Ref] = field(default_factory=list)
    reached: int = 0  # How many stages have had their turn.
    closed: list[str] = field(default_factory=list)  # For each stage whose gate is shut, why.
    crowded: dict[str, str] = field(default_factory=dict)  # By stage: why members wait for budget.
    unapproved: dict[str, list[Ref]] = field(default_factory=dict)


def next_pass(
    layout: Layout,
    board: Board,
    *,
    approved: Callable[[Ref], bool] = lambda cluster: False,
    unproven: Callable[[Stage], str] = lambda stage: "",
) -> Pass:
    """`unproven` says why a healthy stage must still hold its gate, such as for a soak."""
    outcome = Pass()
    # A later stage that an older release left broken does not count, or it would keep the fix from the first.
    down = set(board.in_flight)
    given: set[Ref] = set()
    new_installs = 0
    for stage in layout.stages:
        outcome.reached += 1
        down |= board.down & stage.members
        down_here = len(down & stage.members)
        for cluster in _candidates(stage, layout, board, approved, outcome, given):
            if cluster in board.new:
                if new_installs == layout.strategy.max_new:
                    continue
                new_installs += 1
            elif cluster not in down:
                if len(down) >= max(1, layout.budget) or down_here >= max(1, stage.budget):
                    if stage.name not in outcome.crowded:
                        outcome.crowded[stage.name] = (
                            f"its turn comes once {describe(down, board)} is healthy"
                        )
                    continue
                down.add(cluster)
                down_here += 1
            given.add(cluster)
            outcome.releases.append(cluster)

        behind = board.behind & stage.members
        if len(behind) > stage.tolerance:
            outcome.closed.append(f"partition {stage.name} waits for {describe(behind, board)}")
        elif reason := unproven(stage):
            outcome.closed.append(f"partition {stage.name} {reason}")
            break  # `maxUnavailablePartitions` tolerates broken stages, not skipped checks.
        if len(outcome.closed) > layout.tolerated_stages:
            break
    return outcome


def _candidates(
    stage: Stage,
    layout: Layout,
    board: Board,
    approved: Callable[[Ref], bool],
    outcome: Pass,
    given: Set[Ref],
) -> list[Ref]:
    candidates = (board.releasable & stage.members) - given
    # A cluster in several stages needs approval if any of them asks for it.
    guarded = candidates & frozenset[Ref]().union(*(s.members for s in layout.stages if s.rules.approval))
    if waiting := {cluster for cluster in guarded if not approved(cluster)}:
        outcome.unapproved[stage.name] = in_order(waiting)
    return in_order(candidates - waiting)


def describe(clusters: Set[Ref], board: Board) -> str:
    """Those that cannot come right by themselves are named first."""
    troubled = clusters - board.promising - board.releasable
    chosen: Iterable[Ref] = in_order(set(islice(troubled or clusters, _NAMED)))
    names = [f"{ref[1]} (offline)" if board.standings[ref].offline else ref[1] for ref in chosen]
    more = len(clusters) - len(names)
    return ", ".join(names) + (f" and {more} more" if more else "")
