"""Worker processes are bounded and isolated, and waiting for one holds up nothing else."""

import asyncio
import contextlib
import contextvars
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from reconciler.runtime.workers import WorkerExited, WorkerPool, to_worker_thread

EVALUATOR = """
import os, resource
from reconciler.runtime.workers import serve
serve(lambda line: str(eval(line)).encode(), cpu_seconds=0.5, rlimit=resource.RLIMIT_AS, memory_bytes=2**29)
"""


@pytest.fixture
def pool(tmp_path, monkeypatch):
    (tmp_path / "evaluator.py").write_text(EVALUATOR)
    monkeypatch.syspath_prepend(tmp_path)
    with contextlib.closing(WorkerPool("evaluator", 1)) as made:
        yield made


def test_a_worker_is_reused_and_inherits_no_variable(pool, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    assert pool.ask(b"os.environ.get('TOKEN')") == b"None\n"
    assert pool.ask(b"os.getpid()") == pool.ask(b"os.getpid()")


@pytest.mark.parametrize(
    ("request_", "out_of_time", "out_of_memory"),
    [(b"sum(range(10**12))", True, False), (b"len(b'x' * 2**30)", False, True), (b"1 / 0", False, False)],
)
def test_a_worker_that_exits_says_why_and_is_replaced(pool, request_, out_of_time, out_of_memory):
    if out_of_memory and os.uname().sysname != "Linux":
        pytest.skip("only Linux limits memory")
    with pytest.raises(WorkerExited) as raised:
        pool.ask(request_)
    assert (raised.value.out_of_time, raised.value.out_of_memory) == (out_of_time, out_of_memory)
    assert pool.ask(b"1 + 2") == b"3\n"


def test_calls_that_wait_for_a_worker_leave_the_default_executor_free(pool):
    worker = int(pool.ask(b"os.getpid()"))

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        os.kill(worker, signal.SIGSTOP)
        try:
            calls = [asyncio.create_task(to_worker_thread(pool.ask, b"%d" % n)) for n in range(40)]
            await asyncio.sleep(0)  # Each task submits its call.
            assert await asyncio.wait_for(asyncio.to_thread(str.upper, "ledger"), 20) == "LEDGER"
            assert not any(call.done() for call in calls)
        finally:
            os.kill(worker, signal.SIGCONT)
        return await asyncio.gather(*calls)

    assert list(map(int, asyncio.run(main()))) == list(range(40))


def test_the_callers_context_follows_the_call():
    quota = contextvars.ContextVar("quota")
    quota.set("open")
    assert asyncio.run(to_worker_thread(quota.get)) == "open"
