"""Makes each release once, however many clusters ask: from memory, the store, or else the renderer."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from pathlib import Path
from weakref import WeakValueDictionary

import orjson

from reconciler.model.data import digest
from reconciler.model.errors import ReconcilerError
from reconciler.model.release import Release, restore_release
from reconciler.render.renderer import Renderer
from reconciler.store.blobs import Store

log = logging.getLogger(__name__)

Making = Callable[[], Awaitable[Release]]

_FAILURE_SECONDS = 2  # Long enough for a whole fleet to share one failure.
_GRACE_SECONDS = 600


class Releases:
    def __init__(self, state_dir: Path) -> None:
        self.renderer = Renderer(state_dir)
        self._store = Store(state_dir / "store")
        self._version = version("reconciler")
        self._made: WeakValueDictionary[str, Release] = WeakValueDictionary()
        self._making: dict[str, asyncio.Task[Release | ReconcilerError]] = {}
        self._warned: set[str] = set()

    async def get(self, inputs: object, make: Making) -> Release:
        reference = digest(self._version, inputs)
        if release := self._made.get(reference):
            return release
        if reference not in self._making:
            self._making[reference] = asyncio.create_task(self._make(reference, make))
        if isinstance(result := await asyncio.shield(self._making[reference]), ReconcilerError):
            raise result
        return result

    def note_use(self, inputs: object, release: Release) -> None:
        """A release that came from a ledger serves other clusters too, and keeps its blob alive."""
        self._made.setdefault(digest(self._version, inputs), release)

    def warn(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            log.warning("%s", warning)

    async def collect(self, grace_seconds: float = _GRACE_SECONDS) -> None:
        self._warned.clear()
        await asyncio.to_thread(self._store.collect, set(self._made), grace_seconds=grace_seconds)

    async def close(self) -> None:
        for task in self._making.values():
            task.cancel()
        await asyncio.gather(*self._making.values(), return_exceptions=True)
        await self.renderer.close()

    async def _make(self, reference: str, make: Making) -> Release | ReconcilerError:
        linger = 0
        try:
            if stored := self._store.get(reference):
                release = await asyncio.to_thread(lambda: restore_release(orjson.loads(stored)))
            elif not (release := await make()).secret:  # Secrets stay in memory and in the ledger.
                await asyncio.to_thread(lambda: self._store.put(reference, orjson.dumps(release.stored())))
            self._made[reference] = release
        except ReconcilerError as error:
            linger = _FAILURE_SECONDS
            return error
        finally:
            asyncio.get_running_loop().call_later(linger, self._making.pop, reference)
        return release
