"""LedgerController: records what is released in each cluster's ledger, before any object is written."""

import logging
from dataclasses import replace

from reconciler.api.errors import ReconcilerError
from reconciler.config.current import Config
from reconciler.deploy.recording import record
from reconciler.kube.errors import is_outage
from reconciler.ledger.decisions import BINDING, Subject
from reconciler.ledger.store import Superseded
from reconciler.ledger.writer_lock import Contested, describe_writer
from reconciler.releases.revision import Revision
from reconciler.runtime.workqueue import RETRY, Controller, Requeue, Retries
from reconciler.state.deployments import RepoSync
from reconciler.state.stores import Stores

log = logging.getLogger(__name__)

_ATTEMPTS = 3  # Every command tries this often in an outage.
_MOST_RACES = 5  # After losing this many races in a row to another process, it backs off.


class LedgerController(Controller):
    """Advances each RepoSync's ledger to the releases of its deployments. Its key is a RepoSync.

    A new release or a binding decision wakes it. It records only a generation that is gated in full, so the
    guards on removal always see the whole change. `ledger.advance` decides what gets a tombstone.
    """

    def __init__(self, stores: Stores, retries: Retries) -> None:
        super().__init__(stores.activity)
        self._stores = stores
        self._retries = retries
        self._races: dict[RepoSync, int] = {}
        self._queue = self.new_queue("ledger controller", self._reconcile)
        self.watch(stores.syncs.added, self._added)
        self.watch(stores.config_changed, self._configured)
        self.watch(stores.syncs.released, self._released)
        self.watch(stores.syncs.removed, self._removed)
        self.watch(stores.decisions.changed, self._decided)

    def _added(self, sync: RepoSync) -> None:
        self._note_followed_ref(sync)
        self._introduce(sync)

    def _configured(self, _: Config) -> None:
        for repo in self._stores.repos.values():
            for sync in repo.syncs.values():
                self._note_followed_ref(sync)

    def _note_followed_ref(self, sync: RepoSync) -> None:
        """GitRepos that one edit moves to another ref stay siblings, although one of them fetches it first."""
        spec = self._stores.repos[sync.label].config.access.repo.spec
        sync.records.follows = sync.identity.url, spec.branch, spec.revision

    def _introduce(self, sync: RepoSync) -> None:
        """Says under which name and settings this process writes the ledger."""
        repo = self._stores.repos[sync.label]
        # An edit of the GitRepo counts only once the repository has been read with it.
        spec = (repo.revision or repo.config).access.repo.spec
        sync.lock.me = describe_writer(spec, self._stores.clusters[sync.cluster].document, sync.lock.me)

    def _released(self, sync: RepoSync) -> None:
        if sync.unrecorded or not sync.is_recorded:
            self._queue.add(sync)

    def _removed(self, sync: RepoSync) -> None:
        self._queue.cancel(sync)
        self._races.pop(sync, None)

    def _decided(self, subject: Subject) -> None:
        if subject.kind in BINDING:
            for sync in self._stores.syncs_concerned_by(subject):
                sync.unrecorded = True
                self._queue.add(sync)

    async def _reconcile(self, sync: RepoSync) -> Requeue | None:
        repo = self._stores.repos[sync.label]
        revision = repo.revision
        if revision is None or repo.outdated or not sync.is_released:
            sync.retrying = False
            return None
        if self._races.get(sync, 0) > _MOST_RACES and self._queue.is_backing_off(sync):
            return RETRY
        error: ReconcilerError | None = None
        try:
            await self._record(sync, revision)
        except Superseded as superseded:  # The ledger has been read again, which begins a new generation.
            self._races[sync] = self._races.get(sync, 0) + 1
            if self._races[sync] <= _MOST_RACES:
                return None
            error = superseded
        except ReconcilerError as failure:
            error = failure
        return self._finish(sync, error)

    async def _record(self, sync: RepoSync, revision: Revision) -> None:
        generation = sync.generation
        desired = sync.gather_releases(revision)
        facts = self._stores.decisions.binding(sync.label, sync.cluster, sync.deployments)
        desired = replace(desired, decisions=facts)
        self._introduce(sync)
        sync.unrecorded = False
        try:
            await record(self._stores.clusters[sync.cluster], sync, desired)
        except BaseException:
            sync.unrecorded = True
            raise
        self._races.pop(sync, None)
        sync.recorded_generation = generation
        sync.activate()

    def _finish(self, sync: RepoSync, error: ReconcilerError | None) -> Requeue | None:
        changed = str(error) != str(sync.error)
        if error and changed:
            log.error("%s: repository %s: %s", sync.cluster[1], sync.identity.name, error)
        sync.error = error
        sync.version += 1
        requeue = None
        if isinstance(error, Contested):
            sync.active = False
            requeue = Requeue(at=error.retry_at) if self._retries(error) else None
        elif error and (
            self._retries(error) or (is_outage(error) and self._queue.failures(sync) < _ATTEMPTS - 1)
        ):
            requeue = RETRY
        sync.retrying = requeue is not None
        self._stores.syncs.settled.emit(sync)
        if changed:
            self._stores.cluster_changed.emit(sync.cluster)
        return requeue
