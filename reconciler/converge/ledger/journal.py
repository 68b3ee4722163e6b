"""A ledger that many tasks change at once. Changes that arrive together share one write."""

import asyncio
import math
from collections.abc import Callable, Mapping

from reconciler.api.errors import ReconcilerError
from reconciler.api.ledger import Ledger
from reconciler.converge.ledger.store import LedgerStore, Superseded
from reconciler.runtime.tasks import Tasks
from reconciler.runtime.worker import Worker

Change = Callable[[Ledger], Ledger]
_Outcome = asyncio.Future[ReconcilerError | None]


class Journal:
    def __init__(
        self,
        store: LedgerStore,
        tasks: Tasks,
        activity: Callable[[int], None],
        changed: Callable[[Ledger, bool], None],
    ) -> None:
        """`changed` gets each ledger once it is durable, and whether it was read rather than written."""
        self.store, self._changed = store, changed
        self.head_name = store.head_name
        self._ledger = Ledger()
        self._turn = asyncio.Lock()
        self._queue: list[tuple[Change, _Outcome]] = []
        # In a task of its own, because a write must finish even if its caller is cancelled.
        self._writer = Worker("write ledger", self._flush, tasks, activity)
        self._loads = self._checks_begun = self._last_check_passed = 0

    @property
    def ledger(self) -> Ledger:
        """The ledger as it is stored, which a preview does not change."""
        return self._ledger

    async def load(self) -> None:
        async with self._turn:
            await self._load()

    async def change(self, change: Change) -> None:
        """Raises Superseded, having reloaded, if another process wrote first."""
        done: _Outcome = asyncio.get_running_loop().create_future()
        self._queue.append((change, done))
        self._writer.wake()
        if error := await asyncio.shield(done):
            raise error

    async def check(self) -> None:
        """Raises Superseded, having reloaded, if another process has written since we did."""
        loads, begun = self._loads, self._checks_begun
        async with self._turn:
            if self._loads == loads and self._last_check_passed <= begun:  # Callers that wait share one.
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
                return None
            listed = await self.store.versions()  # That list may be older than our last write.
            if self.store.superseded_by(listed.get(self.head_name)):
                return await self._load()
            self.store.note_survivors(listed)
        await self.change(lambda ledger: ledger)

    async def _load(self) -> None:
        self._ledger = await self.store.load()
        self._loads += 1
        # What waits was decided on the old ledger, and could undo the other process's newer commit.
        waiting, self._queue = self._queue, []
        for _, done in waiting:
            done.set_result(Superseded())
        self._changed(self._ledger, True)

    async def _flush(self) -> float:
        async with self._turn:
            batch, self._queue = self._queue, []
            outcome: ReconcilerError | None = ReconcilerError("internal error in the ledger; see the log")
            try:
                if batch:
                    await self._write([change for change, _ in batch])
                outcome = None
            except ReconcilerError as error:
                outcome = error
            finally:
                for _, done in batch:
                    done.set_result(outcome)
            await self.store.sweep()
        return math.inf

    async def _write(self, changes: list[Change]) -> None:
        ledger = self._ledger
        for change in changes:
            ledger = change(ledger)
        try:
            await self.store.save(ledger)
        except Superseded:
            await self._load()
            raise
        self._ledger = ledger
        self._changed(ledger, False)
