"""Worker processes, which run a repository's scripts and templates where time and memory can be bounded.

The parent writes a request as one line, and the worker answers with one line. `WorkerPool` is the parent's end,
and `serve` is the worker's. A worker inherits no environment variable, so it never sees a credential.
"""

import contextlib
import contextvars
import errno
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_Process = subprocess.Popen[bytes]
_EXECUTOR = ThreadPoolExecutor(thread_name_prefix="workers")


async def to_worker_thread(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Does what `asyncio.to_thread` does, for a function that may wait for a worker process.

    It uses an executor of its own, so that slow scripts cannot take the threads that ledgers and credentials need.
    """
    import asyncio  # Each worker imports this module, and starts sooner without asyncio.

    call = partial(function, *args, **kwargs)
    return await asyncio.get_running_loop().run_in_executor(_EXECUTOR, contextvars.copy_context().run, call)


class WorkerExited(Exception):
    """A worker ended without answering its request."""

    def __init__(self, status: int) -> None:
        self.status = status
        self.out_of_time = status == -signal.SIGPROF
        self.out_of_memory = status == errno.ENOMEM


class WorkerPool:
    """Shares up to `size` processes of `python -m module` among threads.

    A worker starts when it is needed, and ends with `close` or with this process. One that fails to answer is never
    used again, so no caller gets another's reply.
    """

    def __init__(self, module: str, size: int) -> None:
        self._module = module
        self._slots = threading.Semaphore(size)
        self._lock = threading.Lock()
        self._idle: list[_Process] = []
        self._closed = False

    def ask(self, request: bytes) -> bytes:
        """Blocks until a worker replies. Raises WorkerExited, or OSError if no worker can be started."""
        with self._slots:
            worker = self._acquire()
            assert worker.stdin and worker.stdout
            reply = b""
            try:
                with contextlib.suppress(BrokenPipeError):
                    worker.stdin.write(request + b"\n")
                    worker.stdin.flush()
                    reply = worker.stdout.readline()
            finally:
                answered = reply.endswith(b"\n")
                self._release(worker, reusable=answered)
        if not answered:
            raise WorkerExited(worker.returncode)
        return reply

    def close(self) -> None:
        """Ends the idle workers. A call that is under way, or comes later, gets its reply and ends its worker."""
        with self._lock:
            self._closed = True
            while self._idle:
                _end(self._idle.pop())

    def _acquire(self) -> _Process:
        with self._lock:
            while self._idle:
                worker = self._idle.pop()
                if worker.poll() is None:
                    return worker
                _end(worker)
        return subprocess.Popen(
            [sys.executable, "-P", "-m", self._module],
            env={"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # A traceback could quote a Secret.
            start_new_session=True,
        )

    def _release(self, worker: _Process, *, reusable: bool) -> None:
        with self._lock:
            if reusable and not self._closed:
                self._idle.append(worker)
                return
        _end(worker)


def _end(worker: _Process) -> None:
    worker.kill()
    with contextlib.suppress(BrokenPipeError), worker:  # Leaving the block closes its pipes and waits for it.
        pass


def serve(answer: Callable[[bytes], bytes], *, cpu_seconds: float, rlimit: int, memory_bytes: int) -> None:
    """Answers requests until standard input closes. A request that passes a limit ends the process.

    The deadline is a fatal signal, so it works inside C code, and also when the parent is gone. It counts processor
    time, so a busy machine does not make a sound script fail. `rlimit` is the resource that `memory_bytes` limits.
    """
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file could hold a Secret.
    with contextlib.suppress(ValueError):  # macOS refuses limits on memory.
        resource.setrlimit(rlimit, (memory_bytes, memory_bytes))
    for request in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            reply = answer(request)
        except MemoryError:
            os._exit(errno.ENOMEM)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(reply + b"\n")
        sys.stdout.buffer.flush()
