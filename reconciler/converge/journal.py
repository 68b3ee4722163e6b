"""A ledger that many tasks change at once. Changes that arrive together share one write."""

import asyncio
from collections.abc import Callable, Mapping

from reconciler.converge.ledger_store import LedgerStore, Superseded
from reconciler.converge.tasks import Tasks
from reconciler.model.errors import ReconcilerError
from reconciler.model.ledger import Ledger

Change = Callable[[Ledger], Ledger]


class Journal:
    def __init__(self, store: LedgerStore, tasks: Tasks, changed: Callable[[Ledger, bool], None]) -> None:
        """`changed` gets each ledger once it is durable, and whether it was read rather than written."""
        self._store, self._tasks, self._changed = store, tasks, changed
        self.head_name = store.head_name
        self._ledger = Ledger()
        self._turn = asyncio.Lock()
        self._queue: list[tuple[Change, asyncio.Future[ReconcilerError | None]]] = []
        self._checks = 0

    async def load(self) -> None:
        async with self._turn:
            await self._load()

    async def change(self, change: Change) -> None:
        """Raises Superseded, having reloaded, if another process wrote first."""
        done: asyncio.Future[ReconcilerError | None] = asyncio.get_running_loop().create_future()
        self._queue.append((change, done))
        if len(self._queue) == 1:
            self._tasks.start(
                self._flush(), "write ledger"
            )  # A write must finish even if its caller is cancelled.
        if error := await asyncio.shield(done):
            raise error

    async def check(self) -> None:
        """Raises Superseded, having reloaded, if another process has written since we did."""
        started = self._checks
        async with self._turn:
            if self._checks < started + 2:  # Otherwise a whole check has run since this call.
                self._checks += 1
                if self._store.superseded_by(await self._store.head_version()):
                    await self._load()
                    raise Superseded

    async def audit(self, listed: Mapping[str, str]) -> None:
        """Given the version of each ledger Secret, reloads what another wrote and rewrites what was deleted."""
        async with self._turn:
            if self._store.matches(listed):
                return None
            listed = await self._store.versions()  # That list may be older than our last write.
            if self._store.superseded_by(listed.get(self.head_name)):
                return await self._load()
            self._store.note_survivors(listed)
        await self.change(lambda ledger: ledger)

    async def idle(self) -> None:
        async with self._turn:
            pass

    async def _load(self) -> None:
        self._ledger = await self._store.load()
        self._changed(self._ledger, True)

    async def _flush(self) -> None:
        async with self._turn:
            batch, self._queue = self._queue, []
            outcome: ReconcilerError | None = ReconcilerError(
                "internal error while writing the ledger; see the log"
            )
            try:
                await self._write([change for change, _ in batch])
                outcome = None
            except ReconcilerError as error:
                outcome = error
            finally:
                for _, done in batch:
                    done.set_result(outcome)
            await self._store.sweep()

    async def _write(self, changes: list[Change]) -> None:
        ledger = self._ledger
        for change in changes:
            ledger = change(ledger)
        try:
            await self._store.save(ledger)
        except Superseded:
            await self._load()
            raise
        self._ledger = ledger
        self._changed(ledger, False)
