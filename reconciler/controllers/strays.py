"""StrayController: finds the objects that a ledger has lost track of."""

import contextlib

from reconciler.api.errors import ReconcilerError
from reconciler.prune.strays import hold_strays
from reconciler.runtime.workqueue import Controller
from reconciler.state.clusters import ManagedCluster
from reconciler.state.deployments import RepoSync, Status, StatusReason
from reconciler.state.stores import Stores


class StrayController(Controller):
    """Gives each stray a held tombstone. Its key is a RepoSync.

    It looks after each resync, and as soon as a ledger that was missing or damaged has been rebuilt, since a
    restart would no longer know that there was a loss. After a failure it waits for the next resync.
    """

    def __init__(self, stores: Stores) -> None:
        super().__init__(stores.activity)
        self._stores = stores
        self._queue = self.new_queue("stray controller", self._reconcile)
        self.watch(stores.resynced, self._resynced)
        self.watch(stores.syncs.status_changed, self._status_changed)
        self.watch(stores.syncs.removed, self._queue.cancel)

    def _resynced(self, cluster: ManagedCluster) -> None:
        for sync in cluster.syncs.values():
            self._queue.add(sync)

    def _status_changed(self, sync: RepoSync, name: str, before: Status) -> None:
        all_landed = before.reason is StatusReason.NOT_STARTED and not sync.unobserved
        if all_landed and not sync.searched_for_strays and sync.journal.store.condition != "whole":
            self._queue.add(sync)

    async def _reconcile(self, sync: RepoSync) -> None:
        with contextlib.suppress(ReconcilerError):
            await hold_strays(self._stores.clusters[sync.cluster].cache, sync)
