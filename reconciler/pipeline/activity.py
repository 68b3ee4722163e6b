"""Counts the work under way, so that a single pass knows when it has ended."""

import asyncio
from collections.abc import Callable

from reconciler.runtime import metrics


class Activity:
    def __init__(self) -> None:
        self._count = 0
        self._lull = asyncio.Event()

    def __call__(self, change: int) -> None:
        self._count += change
        metrics.QUEUE_DEPTH.set(self._count)
        if self._count == 0:
            self._lull.set()

    async def until(self, condition: Callable[[], bool]) -> None:
        """Returns at a moment when nothing is under way and `condition` holds."""
        while self._count or not condition():
            self._lull.clear()
            await self._lull.wait()
