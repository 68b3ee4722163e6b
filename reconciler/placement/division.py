"""Divides a workload's replicas among clusters, by Karmada's rules."""

import heapq
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from reconciler.api.data import Object
from reconciler.api.errors import ReconcilerError
from reconciler.api.placement import Division, StaticWeight

Counts = Mapping[str, int]


class Unschedulable(ReconcilerError):
    pass


def static_weight(rules: Sequence[StaticWeight], name: str, labels: Mapping[str, str]) -> int:
    return max((rule.weight for rule in rules if rule.target_cluster.matches(name, labels)), default=0)


def needs_room(strategy: Division, total: int, clusters: Collection[str], previous: Counts) -> bool:
    """Whether `divide` reads the clusters' capacity."""
    placed = sum(count for name, count in previous.items() if name in clusters)
    return strategy in ("DynamicWeight", "Aggregated") and total > placed


def divide(
    strategy: Division, total: int, weights: Counts, previous: Counts, *, fresh: bool = False, uid: str = ""
) -> dict[str, int]:
    """`weights` has every cluster: its static weight, or else how many more replicas it has room for."""
    if strategy == "Duplicated":
        return dict.fromkeys(weights, total)
    if strategy == "StaticWeight":
        return webster(total, weights if any(weights.values()) else dict.fromkeys(weights, 1), uid)
    kept = Counter({name: count for name, count in previous.items() if name in weights and count})
    in_use = set(kept)
    if fresh:
        weights, kept, in_use = kept + Counter(weights), Counter(), set()
    elif total < kept.total():
        weights, kept = kept, Counter()
    amount = total - kept.total()
    if (room := sum(weights.values())) < amount:
        raise Unschedulable(f"{amount} more replicas are needed, but its clusters have room for {room}")
    if strategy == "Aggregated":
        weights = _fewest(amount, weights, in_use)
    return dict(kept + Counter(webster(amount, weights, uid)))


def _fewest(amount: int, weights: Counts, in_use: Collection[str]) -> Counts:
    taken = {}
    for name in sorted(weights, key=lambda name: (name not in in_use, -weights[name], name)):
        if amount > 0:
            taken[name] = weights[name]
            amount -= weights[name]
    return taken


def webster(amount: int, weights: Counts, uid: str = "") -> dict[str, int]:
    """One at a time, to the highest weight / (2 * given + 1). The hash keeps ties from favouring one cluster."""
    names = sorted((name for name in weights if weights[name] > 0), reverse=bool(uid) and _is_odd(uid))
    # No cluster ends further than this below its exact share, so a huge count takes few steps.
    sure, whole = max(0, amount - len(names)), sum(weights[name] for name in names)
    starts = [sure * weights[name] // whole for name in names]
    queue = [(-weights[names[i]] / (2 * given + 1), given, i) for i, given in enumerate(starts)]
    heapq.heapify(queue)
    for _ in range(amount - sum(starts) if queue else 0):
        _, given, i = queue[0]
        heapq.heapreplace(queue, (-weights[names[i]] / (2 * given + 3), given + 1, i))
    return {names[i]: given for _, given, i in queue if given}


def _is_odd(uid: str) -> bool:
    """The lowest bit of FNV-1a, whose offset and prime are both odd."""
    return sum(uid.encode()) % 2 == 0


COMPLETIONS = "/completions"


class Workload(NamedTuple):
    id: str
    replicas: int
    requirements: Object | None
    completions: int  # Of a Job, or each cluster would do all of its work.
