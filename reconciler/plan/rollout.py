"""One pass of a rollout: which clusters may take the staged release now, and why the rest may not."""

from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass, field
from itertools import islice

from reconciler.api.config import Ref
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
    outcome, budgets = Pass(), _Budgets(layout, board)
    guarded = frozenset[Ref]().union(*(stage.members for stage in layout.stages if stage.rules.approval))
    for stage in layout.stages:
        outcome.reached += 1
        candidates = (board.releasable & stage.members).difference(outcome.releases)
        if waiting := {cluster for cluster in candidates & guarded if not approved(cluster)}:
            outcome.unapproved[stage.name] = in_order(waiting)
        outcome.releases += budgets.spend(stage, candidates - waiting)
        if budgets.ran_out:
            outcome.crowded[stage.name] = f"its turn comes once {describe(budgets.down, board)} is healthy"

        behind = board.behind & stage.members
        if len(behind) > stage.tolerance:
            outcome.closed.append(f"partition {stage.name} waits for {describe(behind, board)}")
        elif reason := unproven(stage):
            outcome.closed.append(f"partition {stage.name} {reason}")
            break  # `maxUnavailablePartitions` tolerates broken stages, not skipped checks.
        if len(outcome.closed) > layout.tolerated_stages:
            break
    return outcome


class _Budgets:
    def __init__(self, layout: Layout, board: Board) -> None:
        self._layout, self._board = layout, board
        # What an older release left broken in a later stage does not count yet: it would keep the fix from the first.
        self.down = set(board.in_flight)
        self._new_installs = layout.strategy.max_new
        self.ran_out = False

    def spend(self, stage: Stage, candidates: Set[Ref]) -> list[Ref]:
        """A cluster that is new, or already down, costs nothing, so that a fix can always reach it."""
        self.down |= self._board.down & stage.members
        new = in_order(candidates & self._board.new)[: self._new_installs]
        self._new_installs -= len(new)
        healthy = candidates - self._board.new - self.down
        free = (candidates & self.down) - self._board.new
        taken = list(self._afford(stage, healthy)) if healthy else []
        self.ran_out = len(taken) < len(healthy)
        return in_order({*new, *free, *taken})

    def _afford(self, stage: Stage, healthy: Set[Ref]) -> Iterator[Ref]:
        """A cluster in several stages must fit the budget of each."""
        stages = self._layout.stages if self._layout.strategy.partitions else (stage,)
        spare = {each: max(1, each.budget) - len(self.down & each.members) for each in stages}
        for cluster in stage.order:
            if spare[stage] <= 0 or len(self.down) >= max(1, self._layout.budget):
                return
            if cluster in healthy:
                own = [each for each in stages if cluster in each.members]
                if all(spare[each] > 0 for each in own):
                    spare.update({each: spare[each] - 1 for each in own})
                    self.down.add(cluster)
                    yield cluster


def describe(clusters: Set[Ref], board: Board) -> str:
    """Those that cannot come right by themselves are named first."""
    troubled = clusters - board.promising - board.releasable
    chosen: Iterable[Ref] = in_order(set(islice(troubled or clusters, _NAMED)))
    names = [f"{ref[1]} (offline)" if board.standings[ref].offline else ref[1] for ref in chosen]
    more = len(clusters) - len(names)
    return ", ".join(names) + (f" and {more} more" if more else "")
