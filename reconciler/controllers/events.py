"""Turns changes of state into history, metrics and lines of the log. Nothing here changes what is deployed."""

import logging
from collections.abc import Set

from reconciler.api.config import Ref
from reconciler.ledger.entries import Entry, Unknown
from reconciler.runtime import clock, metrics
from reconciler.runtime.workqueue import Controller
from reconciler.state.deployments import BundleDeployment, RepoSync, Status, StatusReason
from reconciler.state.stores import Repository, Stores

log = logging.getLogger(__name__)


class HistoryRecorder(Controller):
    """Adds each release that this process has recorded to the history, once it is applied."""

    def __init__(self, stores: Stores) -> None:
        super().__init__(stores.activity)
        self._stores = stores
        self.watch(stores.syncs.status_changed, self._status_changed)

    def _status_changed(self, sync: RepoSync, name: str, before: Status) -> None:
        deployment = sync.deployments[name]
        if deployment.status.outage not in ("", before.outage):
            log.warning(
                "%s: bundle %s will be tried again: %s", sync.cluster[1], name, deployment.status.outage
            )
        entry = _newly_applied(deployment, before)
        if entry is None:
            return
        event = "restored" if entry.event == "rollback" else "released"
        self._stores.history.add(
            event, sync.identity.name, name, commit=entry.commit, cluster=sync.cluster[1]
        )
        repo = self._stores.repos.get(sync.label)
        if repo and repo.revision and repo.commit == entry.commit and repo.revision.snapshot.committed_at:
            metrics.COMMIT_SECONDS.observe(max(0, clock.timestamp() - repo.revision.snapshot.committed_at))


class DaemonLog(Controller):
    """Logs each problem when it begins. A command that runs once prints them at its end instead."""

    def __init__(self, stores: Stores) -> None:
        super().__init__(stores.activity)
        self._stores = stores
        # The problems that each cluster, repository or RepoSync has now.
        self._told: dict[object, Set[str]] = {}
        self.watch(stores.cluster_changed, self._cluster_changed)
        self.watch(stores.troubles_changed, self._troubles_changed)
        self.watch(stores.syncs.staged, self._staged)
        self.watch(stores.syncs.removed, lambda sync: self._tell(sync, "", set()))
        self.watch(stores.syncs.status_changed, self._status_changed)

    def _tell(self, subject: object, name: str, problems: Set[str]) -> None:
        for problem in sorted(problems - self._told.pop(subject, frozenset())):
            log.error("%s: %s", name, problem)
        if problems:
            self._told[subject] = problems

    def _cluster_changed(self, ref: Ref) -> None:
        cluster = self._stores.clusters.get(ref)
        self._tell(
            ref, ref[1], {str(cluster.connection_error)} if cluster and cluster.connection_error else set()
        )

    def _troubles_changed(self, repo: Repository) -> None:
        self._tell(
            repo.label, f"repository {repo.identity.name}", {each.message for each in repo.troubles.values()}
        )

    def _staged(self, sync: RepoSync) -> None:
        names = {*sync.render_errors, *sync.departures.staying, *sync.ungated}
        staged = {name: sync.deployments[name].staged for name in names & sync.deployments.keys()}
        failed = {name: each for name, each in staged.items() if isinstance(each, Unknown) and each.failed}
        self._tell(sync, sync.cluster[1], {f"bundle {name}: {each.message}" for name, each in failed.items()})

    def _status_changed(self, sync: RepoSync, name: str, before: Status) -> None:
        cluster = sync.cluster[1]
        after = sync.deployments[name].status
        if entry := _newly_applied(sync.deployments[name], before):
            log.info("%s: bundle %s is applied at %s", cluster, name, entry.commit[:10])
        if after.reason is StatusReason.FAILED and after.message != before.message:
            log.error("%s: bundle %s: %s", cluster, name, after.message)
        for request in set(after.held) - set(before.held):
            log.warning(
                "%s: %s waits for approval to %s it: %s", cluster, request.key, request.action, request.reason
            )


def _newly_applied(deployment: BundleDeployment, before: Status) -> Entry | None:
    is_new = deployment.recorded_here and deployment.status.was_applied and not before.was_applied
    return deployment.entry if is_new else None
