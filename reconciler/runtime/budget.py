"""A limit on concurrent work that repositories and namespaces share fairly."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import islice
from typing import NamedTuple

from reconciler.runtime import clock

_STALL_SECONDS = 0.25


class Flow(NamedTuple):
    """Whom a piece of work is for. The default is the daemon's own work, such as a write to a ledger."""

    repo: str = ""
    namespace: str = ""
    repair: bool = False


_OWN = Flow()
_current: ContextVar[Flow] = ContextVar("flow", default=_OWN)


@contextlib.contextmanager
def working_for(flow: Flow) -> Iterator[None]:
    """Charges the requests that are made in the block to `flow`."""
    token = _current.set(flow)
    try:
        yield
    finally:
        _current.reset(token)


class Ticket:
    """One piece of work's claim to a slot."""

    __slots__ = ("flow", "start")

    def __init__(self, flow: Flow, start: Callable[["Ticket"], None] | None = None) -> None:
        self.flow = flow
        self.start = start  # Called when a ticket that had to wait gets its slot. None once it is given up.


class FairBudget:
    """Lets `limit` pieces of work run at once.

    A free slot goes to a repair if one waits, then to the repository that has the fewest slots, and within a
    repository to each namespace in turn.

    Work that hangs, such as a write behind a dead webhook, ends up holding every slot. The budget is then
    stalled, and lends spare slots to the flows that have none, so that they do not wait for the timeouts.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._started_at: dict[Ticket, float] = {}  # The oldest comes first.
        self._by_repo: Counter[str] = Counter()
        self._waiting: dict[tuple[bool, str], dict[Flow, deque[Ticket]]] = {}
        self._stalled = False
        self._stall_check: asyncio.TimerHandle | None = None

    def request(self, ticket: Ticket) -> bool:
        """Returns True if the ticket has a slot now. Otherwise its `start` is called when it gets one."""
        if len(self._started_at) < self.limit and not self._waiting:
            self._occupy(ticket)
            return True
        flows = self._waiting.setdefault((ticket.flow.repair, ticket.flow.repo), {})
        flows.setdefault(ticket.flow, deque()).append(ticket)
        self._dispatch()
        return False

    async def acquire(self) -> Ticket:
        """Waits for a slot, on behalf of the flow that `working_for` has named."""
        granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        ticket = Ticket(_current.get(), lambda _: None if granted.done() else granted.set_result(None))
        if not self.request(ticket):
            try:
                await granted
            except BaseException:
                self.release(ticket)
                raise
        return ticket

    def release(self, ticket: Ticket) -> None:
        """Gives up the ticket's slot, or its place in the queue."""
        ticket.start = None
        if self._started_at.pop(ticket, None) is not None:
            self._by_repo[ticket.flow.repo] -= 1
            self._dispatch()

    def _occupy(self, ticket: Ticket) -> None:
        self._started_at[ticket] = clock.now()
        self._by_repo[ticket.flow.repo] += 1

    def _dispatch(self) -> None:
        while self._waiting and (flow := self._next_flow()):
            ticket = self._take_from(flow)
            if ticket.start:
                self._occupy(ticket)
                ticket.start(ticket)
        if self._waiting and self._stall_check is None:
            self._stall_check = asyncio.get_running_loop().call_later(_STALL_SECONDS, self._check_for_stall)

    def _check_for_stall(self) -> None:
        self._stall_check = None
        self._stalled = self._all_slots_hang()
        self._dispatch()

    def _all_slots_hang(self) -> bool:
        newest = next(islice(self._started_at.values(), self.limit - 1, None), None)
        return newest is not None and clock.now() - newest >= _STALL_SECONDS

    def _next_flow(self) -> Flow | None:
        running = len(self._started_at)
        if running < self.limit:
            return next(iter(self._waiting[min(self._waiting, key=self._rank)]))
        self._stalled = self._stalled and self._all_slots_hang()
        if not self._stalled:
            return None
        # Many namespaces may hang at once, so half of the spare slots are kept for repairs and idle repositories.
        spare = max(1, self.limit // 4)
        busy = {ticket.flow for ticket in self._started_at}
        for repair, repo in sorted(self._waiting, key=self._rank):
            ceiling = self.limit + (2 * spare if repair or not self._by_repo[repo] else spare)
            idle = next((flow for flow in self._waiting[repair, repo] if flow not in busy), None)
            if idle and running < ceiling:
                return idle
        return None

    def _rank(self, group: tuple[bool, str]) -> tuple[bool, int]:
        repair, repo = group
        return not repair, self._by_repo[repo]

    def _take_from(self, flow: Flow) -> Ticket:
        """Takes the flow's first ticket, and moves the flow and its repository to the back of their queues."""
        group = flow.repair, flow.repo
        flows = self._waiting.pop(group)
        tickets = flows.pop(flow)
        ticket = tickets.popleft()
        if tickets:
            flows[flow] = tickets
        if flows:
            self._waiting[group] = flows
        return ticket
