"""A ledger that many tasks change at once. Changes that arrive together share one write."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.api.kinds import Key
from reconciler.ledger.entries import Entry, Ledger, Provenance
from reconciler.ledger.store import LedgerStore, Superseded
from reconciler.ledger.succession import added_since_fallback
from reconciler.runtime.signals import Signal
from reconciler.runtime.tasks import Activity
from reconciler.runtime.workqueue import WorkQueue

Change = Callable[[Ledger], Ledger]
_Outcome = asyncio.Future[ReconcilerError | None]


class Journal:
    """Owns one repository's ledger on one cluster. Every change to the ledger goes through it.

    A change shows in `ledger`, and is announced by `changed`, only once it is durable. If another process
    has written first, the journal reads the ledger again and refuses every change that was waiting.
    """

    def __init__(self, store: LedgerStore, activity: Activity) -> None:
        self.store = store
        self.ledger = Ledger()
        self.changed = Signal[Ledger, bool]()  # With the ledger before, and whether the new one was read.
        self._turn = asyncio.Lock()
        self._pending: list[tuple[Change, _Outcome]] = []
        # The writer has a task of its own, because a write must finish even if its caller is cancelled.
        self._writer = WorkQueue[None]("ledger writes", self._flush, activity)
        self._loads = 0
        self._checks_begun = 0
        self._last_check_passed = 0

    async def close(self) -> None:
        await self._writer.close()
        self._refuse_pending(TransientError("the connection to the cluster has been closed"))

    async def load(self) -> None:
        async with self._turn:
            await self._load()

    async def change(self, change: Change) -> None:
        """Returns once the change is durable. Raises Superseded if another process wrote first."""
        done: _Outcome = asyncio.get_running_loop().create_future()
        self._pending.append((change, done))
        self._writer.add(None)
        if error := await asyncio.shield(done):
            raise error

    def preview(self, change: Change) -> None:
        """Makes a change in memory only. The journal must not be written afterwards."""
        self._announce(change(self.ledger), loaded=False)

    async def amend(self, bundle: str, change: Callable[[Entry], Entry]) -> None:
        await self.change(lambda ledger: ledger.with_entry(bundle, change))

    async def record_progress(self, bundle: str, entry: Entry, **progress: Any) -> None:
        """Records what has been done for `entry`, unless another release has taken its place."""

        def change(now: Entry) -> Entry:
            return now.with_progress(**progress) if now.run == entry.run else now

        if entry.with_progress(**progress) is not entry:
            await self.amend(bundle, change)

    async def record_provenance(self, bundle: str, keys: Mapping[Key, Provenance]) -> None:
        """Records that the bundle's release did not create these objects, if a rollback would delete them."""
        entry = self.ledger.entries.get(bundle)
        if entry is None:
            return
        unrecorded = keys.keys() - entry.provenance.keys()
        if not unrecorded:
            return
        found = {key: keys[key] for key in unrecorded & added_since_fallback(entry)}

        def change(now: Entry) -> Entry:
            handed = added_since_fallback(now) & found.keys()
            return replace(now, provenance={**{key: found[key] for key in handed}, **now.provenance})

        if found:
            await self.amend(bundle, change)

    async def check(self) -> None:
        """Raises Superseded, having reloaded, if another process has written since this one did."""
        loads = self._loads
        begun = self._checks_begun
        async with self._turn:
            if self._loads == loads and self._last_check_passed <= begun:  # Callers that wait share one read.
                self._checks_begun += 1
                if self.store.superseded_by(await self.store.head_version()):
                    await self._load()
                self._last_check_passed = self._checks_begun
        if self._loads != loads:
            raise Superseded

    async def audit(self, listed: Mapping[str, str]) -> None:
        """Given the version of each ledger Secret, reloads what another wrote and rewrites what was deleted."""
        async with self._turn:
            if self.store.matches(listed):
                return
            listed = await self.store.versions()  # The caller's list may be older than our last write.
            if self.store.superseded_by(listed.get(self.store.head_name)):
                await self._load()
                return
            self.store.note_survivors(listed)
        await self.change(lambda ledger: ledger)

    async def _load(self) -> None:
        ledger = await self.store.load()
        self._loads += 1
        # What waits was decided on the old ledger, and could undo the other process's newer commit.
        self._refuse_pending(Superseded())
        self._announce(ledger, loaded=True)

    def _take_pending(self) -> list[tuple[Change, _Outcome]]:
        pending = self._pending
        self._pending = []
        return pending

    def _refuse_pending(self, error: ReconcilerError) -> None:
        for _, done in self._take_pending():
            done.set_result(error)

    async def _flush(self, _: None) -> None:
        async with self._turn:
            batch = self._take_pending()
            outcome: ReconcilerError | None = ReconcilerError("internal error in the ledger; see the log")
            try:
                if batch:
                    await self._write([change for change, _ in batch])
                outcome = None
            except ReconcilerError as error:
                outcome = error
            finally:
                for _change, done in batch:
                    done.set_result(outcome)
            await self.store.sweep()

    async def _write(self, changes: list[Change]) -> None:
        ledger = self.ledger
        for change in changes:
            ledger = change(ledger)
        try:
            await self.store.save(ledger)
        except Superseded:
            await self._load()
            raise
        self._announce(ledger, loaded=False)

    def _announce(self, ledger: Ledger, *, loaded: bool) -> None:
        before = self.ledger
        self.ledger = ledger
        self.changed.emit(before, loaded)
