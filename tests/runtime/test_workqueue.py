"""The work queue and its budget, in virtual time."""

import asyncio
import itertools
from collections import Counter

import pytest

from reconciler.runtime import clock
from reconciler.runtime.budget import FairBudget, Flow, working_for
from reconciler.runtime.tasks import Activity
from reconciler.runtime.workqueue import RETRY, Requeue, WorkQueue
from tests.support.virtual_time import in_virtual_time


class Recorder:
    """A reconcile that takes a second, and then gives or raises the next of its outcomes."""

    def __init__(self, *outcomes, **options):
        self.outcomes = list(outcomes)
        self.began = []
        self.activity = Activity()
        self.queue = WorkQueue("test", self.reconcile, self.activity, **options)

    async def reconcile(self, key):
        self.began.append((key, round(clock.now(), 2)))
        await asyncio.sleep(1)
        outcome = self.outcomes.pop(0) if self.outcomes else None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


@in_virtual_time
async def test_a_key_that_is_added_while_it_runs_runs_once_more():
    work = Recorder()
    for key in "aab":
        work.queue.add(key)
    await asyncio.sleep(0.5)
    for _ in range(3):
        work.queue.add("a")
    await work.activity.until_idle()
    assert work.began == [("a", 0), ("b", 0), ("a", 1)]


@in_virtual_time
async def test_a_timer_is_no_work_under_way_and_a_run_replaces_it():
    work = Recorder(Requeue(at=100), Requeue(at=200))
    work.queue.add("a")
    await work.activity.until_idle()
    assert clock.now() == 1
    work.queue.add("a")
    await asyncio.sleep(1000)
    assert work.began == [("a", 0), ("a", 1), ("a", 200)]


@in_virtual_time
async def test_a_bug_is_reported_and_does_not_end_the_keys_timers():
    work = Recorder(Requeue(at=10), KeyError("a bug"), Requeue(at=50))
    work.queue.add("a")
    await asyncio.sleep(100)
    times = [at for _, at in work.began]
    assert times == [0, 10, pytest.approx(11.25, abs=0.06), 50]
    assert work.activity.crashes == {"test"}


@in_virtual_time
async def test_delays_grow_until_a_success_and_early_runs_do_not_count_as_attempts():
    work = Recorder(*[RETRY] * 9)
    work.queue.add("a")
    await asyncio.sleep(9)
    gaps = [later - earlier - 1 for (_, earlier), (_, later) in itertools.pairwise(work.began)]
    assert len(gaps) == 4 and all(1.5 < later / earlier < 2.7 for earlier, later in itertools.pairwise(gaps))
    assert (work.queue.failures("a"), work.queue.is_backing_off("a")) == (5, True)
    work.queue.add("a")
    await work.activity.until_idle()
    assert work.queue.failures("a") == 5
    await asyncio.sleep(100)
    assert work.queue.failures("a") == 0


@in_virtual_time
async def test_cancelling_a_key_ends_its_run_its_timer_and_its_place_in_the_queue():
    work = Recorder(Requeue(at=10), budget=FairBudget(1), flow_of=lambda key: Flow("shop"))
    work.queue.add("timed")
    await work.activity.until_idle()
    for key in ("running", "waiting", "next"):
        work.queue.add(key)
    await asyncio.sleep(0.1)
    for key in ("timed", "waiting", "running"):
        work.queue.cancel(key)
    await asyncio.sleep(100)
    assert work.began == [("timed", 0), ("running", 1), ("next", 1.1)]
    assert work.activity.count == 0


async def request(budget, flow, seconds, served):
    with working_for(flow):
        ticket = await budget.acquire()
    served.append((flow, round(clock.now(), 2)))
    try:
        await asyncio.sleep(seconds)
    finally:
        budget.release(ticket)


@in_virtual_time
async def test_a_free_slot_goes_to_a_repair_and_then_to_each_repository_and_namespace_in_turn():
    budget, served = FairBudget(1), []
    a, b, other, repair = Flow("shop", "a"), Flow("shop", "b"), Flow("blog", "a"), Flow("shop", "a", True)
    await asyncio.gather(*(request(budget, flow, 0.01, served) for flow in (a, a, a, a, b, other, repair)))
    assert [flow for flow, _ in served] == [a, repair, a, other, b, a, a]


@pytest.mark.parametrize("namespaces", [1, 50])
@in_virtual_time
async def test_requests_that_hang_delay_no_other_repository_and_no_repair(namespaces):
    budget, served = FairBudget(8), []
    flows = [Flow("shop", f"slow-{number % namespaces}") for number in range(200)]
    hanging = [asyncio.create_task(request(budget, flow, 10, [])) for flow in flows]
    await asyncio.sleep(2)
    others = Flow("blog", "web"), Flow("shop", "slow-0", repair=True)
    await asyncio.gather(*(request(budget, flow, 0.01, served) for flow in others))
    assert sorted(served) == [(flow, 2) for flow in others]
    for task in hanging:
        task.cancel()
    await asyncio.gather(*hanging, return_exceptions=True)
    await request(budget, Flow(), 0, served)
    assert served[-1] == (Flow(), 2.01)


@in_virtual_time
async def test_a_server_that_answers_never_gets_more_than_the_limit():
    budget, served = FairBudget(8), []
    await asyncio.gather(*(request(budget, Flow("shop", str(n)), 0.1, served) for n in range(800)))
    assert max(Counter(at for _, at in served).values()) == 8
