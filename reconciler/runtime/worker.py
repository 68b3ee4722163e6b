"""Runs steps on demand: one at a time, and once more if woken meanwhile."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from reconciler.runtime.tasks import Tasks


class Worker:
    __slots__ = ("_activity", "_again", "_name", "_step", "_stopped", "_tasks", "_timer", "busy")

    def __init__(
        self, name: str, step: Callable[[], Awaitable[float]], tasks: Tasks, activity: Callable[[int], None]
    ) -> None:
        """`step` returns the monotonic time at which to run it again. `activity` gets 1 and -1 in turn."""
        self._name, self._step, self._tasks, self._activity = name, step, tasks, activity
        self.busy = self._again = self._stopped = False
        self._timer: asyncio.TimerHandle | None = None

    def wake(self) -> None:
        self._again = True
        if not self.busy and not self._stopped:
            self.busy = True
            self._activity(1)
            self._tasks.start(self._work(), self._name).add_done_callback(self._ended)

    def stop(self) -> None:
        """A step that has begun finishes, and none follows."""
        self._stopped = True

    async def _work(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._again = False
        if (at := await self._step()) != math.inf:
            self._timer = asyncio.get_running_loop().call_later(at - time.monotonic(), self.wake)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self.busy = False
        if self._again and not task.cancelled():
            self.wake()
        self._activity(-1)
