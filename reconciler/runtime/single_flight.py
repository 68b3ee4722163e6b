"""Lets callers that want the same thing at about the same time share one call."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")

KEEP_SECONDS = 10.0


class SingleFlight(Generic[T]):
    """Runs one call for each key at a time, and gives its outcome to every caller.

    An outcome can be kept for a moment, since the bundles and clusters that ask for it arrive in batches.
    """

    def __init__(self, keep_seconds: float = KEEP_SECONDS, *, keep_failure_seconds: float = 0) -> None:
        self._keep_seconds = keep_seconds
        self._keep_failure_seconds = keep_failure_seconds
        self._tasks: dict[Hashable, asyncio.Task[T]] = {}

    def remembers(self, key: Hashable) -> bool:
        return key in self._tasks and self._tasks[key].done()

    def forget(self, key: Hashable) -> None:
        if self.remembers(key):
            del self._tasks[key]

    async def get(self, key: Hashable, make: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(make())
            self._tasks[key].add_done_callback(partial(self._finished, key))
        return await asyncio.shield(self._tasks[key])  # One caller giving up must not fail the others.

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _finished(self, key: Hashable, task: asyncio.Task[T]) -> None:
        def expire() -> None:
            if self._tasks.get(key) is task:
                del self._tasks[key]

        if task.cancelled():
            return expire()
        seconds = self._keep_failure_seconds if task.exception() else self._keep_seconds
        if seconds:
            task.get_loop().call_later(seconds, expire)
        else:
            expire()
