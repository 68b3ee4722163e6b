"""An event loop whose clock jumps to the next timer whenever nothing else can run."""

import asyncio
import functools
from unittest import mock

from reconciler.runtime import clock

EPOCH = 1_800_000_000  # A Friday, at 08:00 UTC.


class VirtualLoop(asyncio.SelectorEventLoop):
    """Work in a thread takes no virtual time: the clock stands still until it has finished."""

    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._threads = 0
        select = self._selector.select

        def select_or_jump(timeout):
            if self._threads or timeout is None:
                return select(None if timeout != 0 else 0)
            events = select(0)
            if not events:
                self._now += timeout
            return events

        self._selector.select = select_or_jump

    def time(self):
        return self._now

    def run_in_executor(self, executor, function, *arguments):
        def finished(_):
            self._threads -= 1

        self._threads += 1
        future = super().run_in_executor(executor, function, *arguments)
        future.add_done_callback(finished)
        return future


def run(story):
    """Runs a coroutine in virtual time. One that waits for a year has deadlocked, and fails."""

    async def bounded():
        async with asyncio.timeout(365 * 86400):
            return await story

    with (
        asyncio.Runner(loop_factory=VirtualLoop) as runner,
        mock.patch.object(clock, "timestamp", lambda: EPOCH + runner.get_loop().time()),
    ):
        return runner.run(bounded())


def in_virtual_time(test):
    """Turns an async test into one that pytest can call."""

    @functools.wraps(test)
    def wrapper(*arguments, **fixtures):
        run(test(*arguments, **fixtures))

    return wrapper
