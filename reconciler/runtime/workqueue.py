"""The queue of keys that drives every controller, as client-go's work queue does."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from reconciler.api.errors import ReconcilerError
from reconciler.runtime import clock
from reconciler.runtime.backoff import Backoff
from reconciler.runtime.budget import FairBudget, Flow, Ticket
from reconciler.runtime.signals import Args, Signal
from reconciler.runtime.tasks import Activity, Tasks

log = logging.getLogger(__name__)

K = TypeVar("K", bound=Hashable)

_TIMER_SLACK_SECONDS = 0.001  # uvloop rounds to milliseconds, and could otherwise fire early.


class Requeue(NamedTuple):
    """What a reconcile returns if its key is to run again although nothing has changed."""

    at: float = math.inf
    backoff: bool = False  # The attempt failed, so the next one follows after a growing delay.


RETRY = Requeue(backoff=True)

Retries = Callable[[ReconcilerError], bool]  # Says which failures a command keeps retrying.


class WorkQueue(Generic[K]):
    """Calls `reconcile` with each key that is added.

    - A key never runs twice at once. If it is added while it runs, it runs once more afterwards.
    - Keys do not wait for each other, except those to which `flow_of` gives a flow: they share `budget`.
    - A reconcile that raises is logged and retried with backoff, so a bug never stops a key for good.
    - `activity` counts the keys that wait or run. A key that only has a timer does not count.
    """

    def __init__(
        self,
        name: str,
        reconcile: Callable[[K], Awaitable[Requeue | None]],
        activity: Activity,
        *,
        backoff: Callable[[], Backoff] = Backoff,
        budget: FairBudget | None = None,
        flow_of: Callable[[K], Flow | None] = lambda key: None,
    ) -> None:
        self._name = name
        self._reconcile = reconcile
        self._activity = activity
        self._new_backoff = backoff
        self._budget = budget
        self._flow_of = flow_of
        self._tasks = Tasks()
        self._closed = False
        self._tickets: dict[K, Ticket] = {}
        self._running: dict[K, asyncio.Task[None]] = {}
        self._added: set[K] = set()  # The keys that have been added since their last run began.
        self._timers: dict[K, tuple[float, asyncio.TimerHandle]] = {}
        self._failing: dict[K, tuple[Backoff, float]] = {}  # Each with the time of its next attempt.

    def add(self, key: K) -> None:
        if key in self._added or self._closed:
            return
        self._added.add(key)
        if key not in self._running and key not in self._tickets:
            self._activity.begin()
            self._admit(key)

    def add_at(self, key: K, at: float) -> None:
        """Adds the key at that time, unless it runs before then."""
        if self._closed or at == math.inf or (key in self._timers and self._timers[key][0] <= at):
            return
        self._cancel_timer(key)
        timer = asyncio.get_running_loop().call_at(at + _TIMER_SLACK_SECONDS, self.add, key)
        self._timers[key] = at, timer

    def cancel(self, key: K) -> None:
        """Forgets the key, and interrupts its reconcile."""
        self._added.discard(key)
        self._failing.pop(key, None)
        self._cancel_timer(key)
        if key in self._running:
            self._running[key].cancel()
        elif key in self._tickets:
            self._release(key)
            self._activity.end()

    def failures(self, key: K) -> int:
        """Returns how many attempts in a row have failed."""
        return self._failing[key][0].attempts if key in self._failing else 0

    def is_backing_off(self, key: K) -> bool:
        """Returns whether the key has failed, and its next attempt is not yet due."""
        return key in self._failing and clock.now() < self._failing[key][1]

    def stop(self) -> None:
        """Cancels every key, and refuses any that is added later."""
        self._closed = True
        for key in [*self._tickets.keys() - self._running.keys(), *self._running, *self._timers]:
            self.cancel(key)

    async def close(self) -> None:
        self.stop()
        await self._tasks.close()

    def _admit(self, key: K) -> None:
        if self._budget and (flow := self._flow_of(key)):
            ticket = self._tickets[key] = Ticket(flow, lambda _: self._start(key))
            if not self._budget.request(ticket):
                return
        self._start(key)

    def _start(self, key: K) -> None:
        task = self._running[key] = self._tasks.start(self._run(key), self._name)
        task.add_done_callback(partial(self._finished, key))

    async def _run(self, key: K) -> None:
        self._added.discard(key)
        self._cancel_timer(key)
        try:
            requeue = await self._reconcile(key)
        except Exception:
            log.exception("internal error in %s", self._name)
            self._activity.crashes.add(self._name)
            requeue = RETRY
        if requeue and requeue.backoff:
            self.add_at(key, self._next_attempt_at(key))
        else:
            self._failing.pop(key, None)
        if requeue:
            self.add_at(key, requeue.at)

    def _next_attempt_at(self, key: K) -> float:
        """A run that a change brought forward does not count as an attempt."""
        if not self.is_backing_off(key):
            backoff = self._failing[key][0] if key in self._failing else self._new_backoff()
            self._failing[key] = backoff, clock.now() + backoff.next_delay()
        return self._failing[key][1]

    def _finished(self, key: K, _: object) -> None:
        del self._running[key]
        self._release(key)
        if key in self._added:
            self._admit(key)
        else:
            self._activity.end()

    def _release(self, key: K) -> None:
        if self._budget and key in self._tickets:
            self._budget.release(self._tickets.pop(key))

    def _cancel_timer(self, key: K) -> None:
        if key in self._timers:
            self._timers.pop(key)[1].cancel()


class Controller:
    """The base of every controller. It owns subscriptions, queues and tasks, and ends them all together."""

    def __init__(self, activity: Activity) -> None:
        self.tasks = Tasks()
        self._activity = activity
        self._unsubscribes: list[Callable[[], None]] = []
        self._queues: list[WorkQueue[Any]] = []

    def watch(self, signal: Signal[*Args], handler: Callable[[*Args], None]) -> None:
        """Subscribes the handler. A bug in it must not keep other controllers from hearing, say, of a pause."""

        def guarded(*args: *Args) -> None:
            try:
                handler(*args)
            except Exception:
                log.exception("internal error in %s", type(self).__name__)
                self._activity.crashes.add(type(self).__name__)

        self._unsubscribes.append(signal.subscribe(guarded))

    def new_queue(
        self,
        name: str,
        reconcile: Callable[[K], Awaitable[Requeue | None]],
        backoff: Callable[[], Backoff] = Backoff,
    ) -> WorkQueue[K]:
        queue = WorkQueue(name, reconcile, self._activity, backoff=backoff)
        self._queues.append(queue)
        return queue

    def stop(self) -> None:
        """Makes sure that no further work begins."""
        for unsubscribe in self._unsubscribes:
            unsubscribe()
        for queue in self._queues:
            queue.stop()

    async def aclose(self) -> None:
        self.stop()
        await asyncio.gather(self.tasks.close(), *(queue.close() for queue in self._queues))
