"""Lets callers that want the same thing at about the same time share one fetch."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

KEEP_SECONDS = 10.0


class Shared(Generic[T]):
    """Results are kept for a moment, since bundles load in batches rather than all at once."""

    def __init__(self, keep_seconds: float = KEEP_SECONDS) -> None:
        self._keep_seconds = keep_seconds
        self._tasks: dict[Hashable, asyncio.Task[T]] = {}

    def remembers(self, key: Hashable) -> bool:
        return key in self._tasks and self._tasks[key].done()

    def forget(self, key: Hashable) -> None:
        if self.remembers(key):
            del self._tasks[key]

    async def get(self, key: Hashable, make: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(make(), name="chart-fetch")
            self._tasks[key].add_done_callback(lambda task: self._finished(key, task))
        return await asyncio.shield(self._tasks[key])  # One caller giving up must not fail the others.

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _finished(self, key: Hashable, task: asyncio.Task[T]) -> None:
        def expire() -> None:
            if self._tasks.get(key) is task:
                del self._tasks[key]

        if task.cancelled() or task.exception():
            expire()
        else:
            task.get_loop().call_later(self._keep_seconds, expire)
