"""Background tasks with an owner, and locks by key."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Coroutine, Hashable, Iterable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

log = logging.getLogger(__name__)
T = TypeVar("T")

CRASHED: set[str] = set()  # Tasks that a bug has ended. A single pass must not take that for success.
_TURNS: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()


class Tasks:
    """Unlike in a TaskGroup, a bug in one task stops no other: one cluster must not take down a fleet."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self._closed = False

    def start(self, work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
        task = asyncio.create_task(work, name=name)
        self._running.add(task)
        task.add_done_callback(self._finished)
        if self._closed:
            task.cancel()
        return task

    async def close(self) -> None:
        self._closed = True
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("internal error in %s", task.get_name(), exc_info=error)
            CRASHED.add(task.get_name())


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but everything has ended by the time it raises."""
    coroutines = list(work)
    if len(coroutines) < 2:
        return [await coroutine for coroutine in coroutines]
    results: list[Any] = await asyncio.gather(*coroutines, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


async def take_turn() -> None:
    """Of all who call this before a burst of computing, one goes on in each turn of the event loop."""
    async with _TURNS.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        await asyncio.sleep(0)


class KeyLocks:
    def __init__(self) -> None:
        self._locks: dict[Hashable, tuple[asyncio.Lock, int]] = {}

    @contextlib.asynccontextmanager
    async def hold(self, key: Hashable) -> AsyncIterator[None]:
        lock, users = self._locks.get(key) or (asyncio.Lock(), 0)
        self._locks[key] = lock, users + 1
        try:
            async with lock:
                yield
        finally:
            if (users := self._locks.pop(key)[1] - 1) > 0:
                self._locks[key] = lock, users
