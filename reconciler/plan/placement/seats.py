"""What placement chooses among, and how a choice is remembered."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from reconciler.api.config import Cluster, Ref
from reconciler.api.data import Json, Object
from reconciler.api.placement import Taint, Toleration

Shares = Mapping[str, Mapping[str, int]]  # Workload -> seat's id -> replicas.


class Seat(NamedTuple):
    """A place for one copy of a bundle."""

    cluster: Ref
    deployer: str = ""  # Its key. Empty for the cluster's default.
    own_copy: bool = False  # The Deployer is itself the target, so one cluster may have several copies.

    @property
    def id(self) -> str:
        suffix = self.deployer and f"{'@' if self.own_copy else '#'}{self.deployer}"
        return f"{self.cluster[0]}/{self.cluster[1]}{suffix}"

    def bundle_name(self, name: str) -> str:
        return f"{name}.{self.deployer.replace('/', '.')}" if self.own_copy else name


class Candidate(NamedTuple):
    seat: Seat
    name: str
    namespace: str  # For a cluster, its workspace.
    labels: Mapping[str, str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Assignment:
    """One decision, as it is recorded."""

    chosen: frozenset[Seat] = frozenset()
    leaving: frozenset[Seat] = frozenset()  # They keep their copy as it is, until the chosen are healthy.
    shares: Shares = field(default_factory=dict)
    basis: str = ""  # For shares, a digest of the options that they were divided under.
    commit: str = field(default="", compare=False)

    def stored(self) -> Object:
        def rows(seats: Iterable[Seat]) -> Json:
            return [[*seat.cluster, seat.deployer, seat.own_copy] for seat in sorted(seats)]

        seats = {"chosen": rows(self.chosen), "leaving": rows(self.leaving)}
        return seats | {"shares": self.shares, "basis": self.basis, "commit": self.commit}

    @classmethod
    def restored(cls, value: Object) -> "Assignment":
        chosen, leaving = (
            frozenset(Seat((space, name), *rest) for space, name, *rest in value[key])
            for key in ("chosen", "leaving")
        )
        return cls(
            chosen=chosen,
            leaving=leaving,
            shares=value["shares"],
            basis=value["basis"],
            commit=value["commit"],
        )


def succeeding(last: Assignment, new: Assignment, *, offline: Set[Ref], replaced: bool) -> Assignment:
    """`new` with the seats that must outlast it. One that is given up with nothing in its place goes at once.

    `replaced` says that the seats of `last` are healthy.
    """
    grew = any(
        count > last.shares.get(workload, {}).get(seat, 0)
        for workload, counts in new.shares.items()
        for seat, count in counts.items()
    )
    arriving = grew or bool(new.chosen - last.chosen)
    waiting = {seat for seat in last.leaving if arriving or not replaced or seat.cluster in offline}
    dropped = {seat for seat in last.chosen if arriving or waiting or seat.cluster in offline}
    return replace(new, leaving=frozenset(waiting | dropped) - new.chosen)


def repelling(cluster: Cluster, tolerations: Sequence[Toleration], *, incumbent: bool) -> Taint | None:
    """The first taint that keeps a bundle off the cluster. NoSchedule spares what is already there."""
    for taint in cluster.spec.taints:
        spared = incumbent and taint.effect == "NoSchedule"
        if not spared and not any(toleration.tolerates(taint) for toleration in tolerations):
            return taint
    return None
