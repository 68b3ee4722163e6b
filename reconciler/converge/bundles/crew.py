"""A worker for each bundle in a ledger, and when each of them runs."""

import logging
import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial

from reconciler.api.kinds import CRD, NAMESPACE
from reconciler.api.ledger import Entry
from reconciler.converge.bundles.bundle_run import BundleRun
from reconciler.converge.bundles.report import Report
from reconciler.converge.bundles.step import Outdated
from reconciler.converge.ledger.store import Superseded
from reconciler.converge.scope import RepoScope
from reconciler.runtime.worker import Worker

log = logging.getLogger(__name__)

_AFTER_A_RACE_SECONDS, _AFTER_A_BUG_SECONDS = 0.05, 60


class Crew:
    def __init__(
        self,
        repo: RepoScope,
        step: Callable[[BundleRun, Entry], Awaitable[Report]],
        reported: Callable[[str, Report | None, Report | None], None],
        all_landed: Callable[[], None],
    ) -> None:
        self._repo, self._run_step, self._reported, self._all_landed = repo, step, reported, all_landed
        self.running = False
        self.runs: dict[str, BundleRun] = {}
        self.landing: set[str] = set()  # Bundles that have had no step since their release changed.
        self.brought: set[str] = set()  # Bundles whose release this process has changed.
        self._workers: dict[str, Worker] = {}
        self._queue: OrderedDict[str, None] = OrderedDict()
        self._under_way: set[str] = set()

    def wake(self, bundle: str) -> None:
        if not self.running or bundle not in self._workers:
            return
        if bundle in self.landing and bundle not in self._under_way:
            self._queue[bundle] = None
            self._admit()
        else:
            self._workers[bundle].wake()

    def _admit(self) -> None:
        """First steps wait here rather than for a connection: that saves memory, and lets repairs go first."""
        while self._queue and len(self._under_way) < self._repo.cluster.link.client.concurrency:
            name, _ = self._queue.popitem(last=False)
            if name in self._workers:
                self._under_way.add(name)
                self._workers[name].wake()

    def follow(self, before: Mapping[str, Entry], affected: Collection[str], *, offered: bool) -> None:
        """After the ledger has changed from `before`."""
        entries = self._repo.ledger.entries
        for name in before.keys() - entries.keys():
            self._workers.pop(name).stop()
            self.landing.discard(name)
            self._under_way.discard(name)
            self._reported(name, self.runs.pop(name).report, None)
        for name, entry in entries.items():
            old = before.get(name)
            if old is None:
                self._hire(name)
            if old is None or old.run != entry.run:
                self._begin(name, entry, offered=offered)
            if old is not entry or name in affected or _waits_for_others(entry, offered=offered):
                self.wake(name)
        self._admit()

    def _hire(self, name: str) -> None:
        cluster, run = self._repo.cluster, BundleRun(self._repo, name)
        self.runs[name] = run
        self._workers[name] = Worker(name, partial(self._step, run), cluster.tasks, cluster.activity)

    def _begin(self, name: str, entry: Entry, *, offered: bool) -> None:
        self.landing.discard(name)
        self.brought.discard(name)
        if entry.release:
            self.landing.add(name)
        if entry.release and offered:
            self.brought.add(name)
        self._publish(self.runs[name], Report())

    def _publish(self, run: BundleRun, report: Report) -> None:
        before, run.report = run.report, report
        run.was_healthy = (run.was_healthy or report.ready) if report.release else None
        self._reported(run.name, before, report)

    def _entry_of(self, run: BundleRun) -> Entry | None:
        return self._repo.ledger.entries[run.name] if self.runs.get(run.name) is run else None

    async def _step(self, run: BundleRun) -> float:
        try:
            return await self._attend(run)
        finally:
            self._under_way.discard(run.name)
            self._admit()

    async def _attend(self, run: BundleRun) -> float:
        entry = self._entry_of(run)
        if entry is None or not self.running:
            return math.inf
        if entry.release is None and self.landing:
            return math.inf  # What replaces it lands first, and the last of those wakes it.
        try:
            report = await self._run_step(run, entry)
        except (Outdated, Superseded):
            return time.monotonic() + _AFTER_A_RACE_SECONDS
        except Exception:
            log.exception("internal error in bundle %s on cluster %s", run.name, self._repo.cluster.name)
            report = Report(state="ErrApplied", message="internal error; see the log", hopeful=False)
            run.next_step_at = time.monotonic() + _AFTER_A_BUG_SECONDS
        if (current := self._entry_of(run)) and current.run == entry.run:
            self._publish(run, report)
            self._landed(run.name)
        return run.next_step_at

    def _landed(self, name: str) -> None:
        if name not in self.landing:
            return
        self.landing.remove(name)
        if not self.landing:
            for departed in (n for n, entry in self._repo.ledger.entries.items() if entry.release is None):
                self.wake(departed)
            self._all_landed()


def _waits_for_others(entry: Entry, *, offered: bool) -> bool:
    """Whether a change to the rest of the ledger may let its removals go ahead."""
    if entry.release is None or not entry.tombstones:
        return entry.release is None
    return offered or any(key.type in (NAMESPACE, CRD) for key in entry.tombstones)
