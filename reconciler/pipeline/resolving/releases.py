"""Makes each release once, however many clusters ask: from memory, the store, or else the renderer."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from weakref import WeakValueDictionary

import orjson

from reconciler.api.data import digest
from reconciler.api.errors import ReconcilerError
from reconciler.api.release import Release, restore_release
from reconciler.api.tree import Tree
from reconciler.pipeline.resolving.leftovers import Leftovers
from reconciler.render.job import Context, Rendered
from reconciler.render.renderer import Recipe, Renderer
from reconciler.render.store import Store
from reconciler.runtime import metrics

log = logging.getLogger(__name__)

Making = Callable[[], Awaitable[Release]]

_FAILURE_SECONDS = 2  # Long enough for a whole fleet to share one failure.
_SHARING_SECONDS = 10
_GRACE_SECONDS = 600


class Releases:
    def __init__(self, state_dir: Path) -> None:
        self.renderer = Renderer(state_dir)
        self.leftovers = Leftovers()
        self._store = Store(state_dir / "store")
        self._version = version("reconciler")
        self._made: WeakValueDictionary[str, Release] = WeakValueDictionary()
        self._making: dict[str, asyncio.Task[Release | ReconcilerError]] = {}
        self._rendering: dict[Recipe, asyncio.Task[Rendered]] = {}
        self._warned: set[str] = set()

    async def get(self, inputs: object, make: Making, *, stored: bool) -> Release:
        """`stored` says that making it costs more than keeping it on disk does."""
        reference = digest(self._version, inputs)
        if release := self._made.get(reference):
            return release
        if reference not in self._making:
            self._making[reference] = asyncio.create_task(self._make(reference, make, stored))
        if isinstance(result := await asyncio.shield(self._making[reference]), ReconcilerError):
            raise result
        return result

    async def rendered(self, tree: Tree, recipe: Recipe, context: Context, *, shared: bool) -> Rendered:
        """`shared` keeps it for a moment, for the clusters that will put it in namespaces of their own."""
        if not shared:
            return await self._render(tree, recipe, context)
        if recipe not in self._rendering:
            task = self._rendering[recipe] = asyncio.create_task(self._render(tree, recipe, context))
            task.add_done_callback(partial(self._forget_soon, recipe))
        task = self._rendering[recipe]
        return task.result() if task.done() else await asyncio.shield(task)

    def _forget_soon(self, recipe: Recipe, task: asyncio.Task[Rendered]) -> None:
        seconds = _FAILURE_SECONDS if task.cancelled() or task.exception() else _SHARING_SECONDS
        asyncio.get_running_loop().call_later(seconds, self._rendering.pop, recipe)

    async def _render(self, tree: Tree, recipe: Recipe, context: Context) -> Rendered:
        renderer = "helm" if recipe.uses_helm else "kustomize" if recipe.kustomization else "raw"
        try:
            with metrics.RENDER_SECONDS.time():
                rendered = await self.renderer.render(tree, recipe, context)
        except ReconcilerError:
            metrics.RENDERS.labels(renderer, "failed").inc()
            raise
        metrics.RENDERS.labels(renderer, "ok").inc()
        return rendered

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
        tasks = [*self._making.values(), *self._rendering.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.leftovers.close()
        await self.renderer.close()

    async def _make(self, reference: str, make: Making, stored: bool) -> Release | ReconcilerError:
        failed = False
        try:
            release = self._made[reference] = await (
                self._through_store(reference, make) if stored else make()
            )
        except ReconcilerError as error:
            failed = True
            asyncio.get_running_loop().call_later(_FAILURE_SECONDS, self._making.pop, reference)
            return error
        finally:
            if not failed:
                del self._making[reference]
        return release

    async def _through_store(self, reference: str, make: Making) -> Release:
        if blob := await asyncio.to_thread(self._store.get, reference):
            return await asyncio.to_thread(lambda: restore_release(orjson.loads(blob)))
        if not (release := await make()).secret:  # Secrets stay in memory and in the ledger.
            await asyncio.to_thread(lambda: self._store.put(reference, orjson.dumps(release.stored())))
        return release
