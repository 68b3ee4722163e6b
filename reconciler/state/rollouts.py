"""The store of staged rollouts: how their targets stand across the whole fleet, and which have leave to move.

A transport fills it. In a process on its own that is the LocalFleet controller, and among replicas it is
`sharding`, which carries the same values through the home cluster.
"""

from collections import defaultdict
from collections.abc import Mapping

from reconciler.api.config import Ref
from reconciler.api.rollout import Strategy
from reconciler.rollout.progress import Rollout
from reconciler.rollout.targets import ABSENT, Grant, Grants, SyncReport, TargetStatus
from reconciler.runtime.signals import Signal
from reconciler.state.deployments import set_membership


class RolloutStore:
    """Owns a Rollout for each bundle that some cluster reports as staged, and the grants that are open."""

    def __init__(self) -> None:
        self.by_repo: defaultdict[str, dict[str, Rollout]] = defaultdict(dict)
        self.changed = Signal[Rollout | None]()  # None means that no rollout in particular has changed.

        # The transport writes these.
        self.offline: set[Ref] = set()
        self.unheard: set[Ref] = set()  # The clusters whose first news is still awaited.
        # For each repository, these clusters have reported.
        self.reported: defaultdict[str, set[Ref]] = defaultdict(set)
        self.remote: dict[Ref, Mapping[str, SyncReport]] = {}  # What other processes report, by repository.
        self.usable: Grants = {}  # The grants that this process's clusters may use.
        self.usable_changed = Signal[Grant]()
        self.fleet_changed = Signal[()]()  # `offline`, `unheard` or `remote` has changed.

        # The RolloutController opens grants, and the transport closes them.
        self.grants: Grants = {}
        self.grant_opened = Signal[Grant]()
        self.grant_closed = Signal[Grant]()

    def all(self) -> list[Rollout]:
        return [rollout for rollouts in self.by_repo.values() for rollout in rollouts.values()]

    def get(self, repo: str, bundle: str) -> Rollout | None:
        return self.by_repo[repo].get(bundle)

    def why_waiting(self, repo: str, bundle: str, cluster: Ref) -> str:
        rollout = self.get(repo, bundle)
        return rollout.why_waiting(cluster) if rollout else "its turn is coming"

    def report(self, repo: str, cluster: Ref, targets: Mapping[str, TargetStatus]) -> None:
        """Takes the status of all of a cluster's bundles whose rollout is staged."""
        self.reported[repo].add(cluster)
        for bundle in self.by_repo[repo].keys() - targets.keys():
            self.remove(repo, bundle, cluster)
        for bundle, target in targets.items():
            self.put(repo, bundle, cluster, target)

    def put(self, repo: str, bundle: str, cluster: Ref, target: TargetStatus) -> None:
        """A target that has a grant counts as released, so that no pass spends the same budget twice."""
        rollout = self.get(repo, bundle)
        if rollout is None:
            rollout = self.by_repo[repo][bundle] = Rollout(repo=repo, bundle=bundle)
        if grant := find_grant(self.grants, repo, bundle, cluster):
            target = grant.spent_on(target)
        if target.offline != (cluster in self.offline):
            target = target._replace(offline=cluster in self.offline)
        before = rollout.status.targets.get(cluster)
        if target != before:
            rollout.status.put(cluster, target)
            rollout.needs_layout |= before is None or (target.staged == ABSENT and before.staged != ABSENT)
            self.changed.emit(rollout)

    def remove(self, repo: str, bundle: str, cluster: Ref) -> None:
        rollout = self.get(repo, bundle)
        if rollout and cluster in rollout.status.targets:
            rollout.status.remove(cluster)
            self.lay_out_again(rollout)

    def lay_out_again(self, rollout: Rollout) -> None:
        rollout.needs_layout = True
        self.changed.emit(rollout)

    def open_grant(self, grant: Grant) -> None:
        self.grants.setdefault(grant.cluster, {})[grant.repo, grant.bundle] = grant
        targets = self.by_repo[grant.repo][grant.bundle].status.targets
        self.put(grant.repo, grant.bundle, grant.cluster, targets[grant.cluster])
        self.grant_opened.emit(grant)

    def close_grant(self, grant: Grant) -> None:
        del self.grants[grant.cluster][grant.repo, grant.bundle]
        if not self.grants[grant.cluster]:
            del self.grants[grant.cluster]
        self.grant_closed.emit(grant)

    def note_departure(self, repo: str, bundle: str, strategy: Strategy) -> None:
        """Takes the strategy that a ledger has for a bundle that has left Git."""
        rollout = self.get(repo, bundle)
        if rollout and rollout.departing_strategy != strategy:
            rollout.departing_strategy = strategy
            self.lay_out_again(rollout)

    def set_reachability(self, cluster: Ref, *, offline: bool, heard: bool) -> None:
        if set_membership(self.unheard, cluster, not heard):
            self.changed.emit(None)
            self.fleet_changed.emit()
        if not set_membership(self.offline, cluster, offline):
            return
        for rollout in self.all():
            if cluster not in rollout.status.targets:
                continue
            if cluster in self.reported[rollout.repo]:
                self.put(rollout.repo, rollout.bundle, cluster, rollout.status.targets[cluster])
            else:
                self.lay_out_again(rollout)
        self.fleet_changed.emit()


def find_grant(grants: Grants, repo: str, bundle: str, cluster: Ref) -> Grant | None:
    return grants[cluster].get((repo, bundle)) if cluster in grants else None
