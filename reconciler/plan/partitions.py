"""Cuts a bundle's clusters into partitions, each with a budget and a gate."""

from collections.abc import Callable, Set
from dataclasses import dataclass

from reconciler.api.config import Ref
from reconciler.api.rollout import Partition, Strategy
from reconciler.api.selectors import Criteria

DEFAULT_STRATEGY = Strategy()
_NO_RULES = Partition()


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Stage:
    """A partition, with its members."""

    name: str
    members: frozenset[Ref]
    order: tuple[Ref, ...]
    budget: int  # How many may be unavailable. 0 means one at a time.
    tolerance: int  # How many may be behind when its gate opens.
    rules: Partition = _NO_RULES


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    strategy: Strategy
    members: frozenset[Ref]
    stages: tuple[Stage, ...]
    budget: int
    tolerated_stages: int


def limit(count: int, *amounts: int | str | None) -> int:
    """Fleet's arithmetic, on the first amount that is given. Raises ValueError."""
    amount = next((amount for amount in amounts if amount is not None), "100%")
    if count == 0:
        return 1
    if isinstance(amount, int):
        return max(0, min(count, amount))
    if amount.endswith("%"):
        return max(1, min(count, int(count * float(amount[:-1]) / 100)))
    if int(amount) < 1:
        raise ValueError(amount)
    return int(amount)


def in_order(clusters: Set[Ref]) -> list[Ref]:
    """By name, and only then by workspace."""
    return sorted(clusters, key=lambda ref: (ref[1], ref[0]))


def is_staged(strategy: Strategy | None, count: int) -> bool:
    """Whether one cluster's turn can depend on the others."""
    if strategy is None:
        strategy = DEFAULT_STRATEGY
    explicit = strategy.partitions or strategy.max_unavailable is not None or strategy.progress_deadline
    return bool(explicit) or _chunk_size(strategy, count) < count


def lay_out(strategy: Strategy, members: frozenset[Ref], matching: Callable[[Criteria], Set[Ref]]) -> Layout:
    def stage(name: str, clusters: frozenset[Ref], rules: Partition = _NO_RULES) -> Stage:
        budget = limit(len(clusters), rules.max_unavailable, strategy.max_unavailable)
        strict = strategy.partitions and rules.max_unavailable is None and strategy.max_unavailable is None
        tolerance = 0 if strict else max(0, min(budget, len(clusters) - 1))
        order = tuple(in_order(clusters))
        return Stage(
            name=name, members=clusters, order=order, budget=budget, tolerance=tolerance, rules=rules
        )

    if strategy.partitions:
        listed = enumerate(strategy.partitions, 1)
        stages = [stage(p.name or f"Partition {number}", members & matching(p), p) for number, p in listed]
        if rest := members.difference(*(each.members for each in stages)):
            stages.append(stage("Others", rest))
    elif (size := _chunk_size(strategy, len(members))) >= len(members):
        stages = [stage("All", members)]
    else:
        ordered = in_order(members)
        chunks = ((start, ordered[start : start + size]) for start in range(0, len(ordered), size))
        stages = [stage(f"Partition {at} - {at + len(chunk)}", frozenset(chunk)) for at, chunk in chunks]
    return Layout(
        strategy=strategy,
        members=members,
        stages=tuple(stages),
        budget=limit(len(members), strategy.max_unavailable),
        tolerated_stages=limit(len(stages), strategy.max_unavailable_partitions, 0),
    )


def _chunk_size(strategy: Strategy, count: int) -> int:
    if not 0 < strategy.auto_partition_threshold <= count:
        return count
    return limit(count, strategy.auto_partition_size, "25%") or count
