"""Background tasks with an owner, a count of the work under way, and locks by key."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Iterable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

log = logging.getLogger(__name__)
T = TypeVar("T")

_TURNS: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()


class Activity:
    """Counts the work under way, so that a command that runs once knows when it has ended."""

    def __init__(self) -> None:
        self.count = 0
        self.crashes: set[str] = set()  # The names of the queues and tasks in which a bug has shown.
        self._idle = asyncio.Event()

    def begin(self) -> None:
        self.count += 1

    def end(self) -> None:
        self.count -= 1
        if self.count == 0:
            self._idle.set()

    async def until_idle(self, condition: Callable[[], bool] = lambda: True) -> None:
        """Returns at a moment when nothing is under way and the condition holds."""
        while self.count or not condition():
            self._idle.clear()
            await self._idle.wait()


class Tasks:
    """Owns background tasks, and cancels them when it is closed.

    Unlike in a TaskGroup, a bug in one task stops no other: one cluster must not take down a fleet.
    """

    def __init__(self, activity: Activity | None = None) -> None:
        """The tasks count as work under way if `activity` is given."""
        self._activity = activity
        self._running: set[asyncio.Task[Any]] = set()
        self._closed = False

    def start(self, work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
        # The work is not for whoever happened to cause it, so it inherits none of their context.
        task = asyncio.create_task(work, name=name, context=contextvars.Context())
        self._running.add(task)
        task.add_done_callback(self._finished)
        if self._activity:
            self._activity.begin()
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
            if self._activity:
                self._activity.crashes.add(task.get_name())
        if self._activity:
            self._activity.end()


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs the coroutines as `gather` does, but raises only once all of them have ended."""
    coroutines = list(work)
    if len(coroutines) < 2:
        return [await coroutine for coroutine in coroutines]
    results: list[Any] = await asyncio.gather(*coroutines, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


async def take_turn() -> None:
    """Lets one caller go on in each turn of the event loop, so that bursts of computing delay no repair."""
    async with _TURNS.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        await asyncio.sleep(0)


class KeyLocks:
    """One lock for each key, which exists only while a task holds it or waits for it."""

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
