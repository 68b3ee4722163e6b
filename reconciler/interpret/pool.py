"""Shares a few worker processes among threads, so that a script that hangs delays only itself."""

import contextlib
import errno
import os
import signal
import subprocess
import sys
import threading
from typing import Literal

import orjson

from reconciler.api import limits
from reconciler.api.data import Json
from reconciler.interpret.errors import InterpreterError, OverrunError

_WORKERS = 4
_OVERRUNS_TO_STOP_QUEUEING = 2
_QUEUE_CHECK_SECONDS = 0.05
_TOO_SLOW = f"the script was stopped after {limits.SCRIPT_SECONDS:g} s"

_Worker = subprocess.Popen[bytes]


class Pool:
    """Workers start when they are needed, and end with `close` or with this process."""

    def __init__(self) -> None:
        self._idle: list[_Worker] = []
        self._places = threading.Semaphore(_WORKERS)
        self._lock = threading.Lock()
        self._closed = False

    def ask(self, request: bytes) -> Json:
        with self._places:
            worker = self._take()
            assert worker.stdin and worker.stdout
            reply = b""
            try:
                with contextlib.suppress(BrokenPipeError):
                    worker.stdin.write(request + b"\n")
                    worker.stdin.flush()
                    reply = worker.stdout.readline()
            finally:
                answered = reply.endswith(b"\n")
                self._give_back(worker, reusable=answered)
        if answered:
            return orjson.loads(reply.decode(errors="replace"))
        if worker.returncode == -signal.SIGPROF:
            raise OverrunError(_TOO_SLOW)
        if worker.returncode == errno.ENOMEM:
            raise OverrunError("not enough memory")
        raise InterpreterError(f"the script's process ended with status {worker.returncode}")

    def close(self) -> None:
        """A call that is under way, or comes later, still gets its answer and then ends its worker."""
        with self._lock:
            self._closed, idle, self._idle = True, self._idle, []
        for worker in idle:
            _end(worker)

    def _take(self) -> _Worker:
        with self._lock:
            while self._idle:
                if (worker := self._idle.pop()).poll() is None:
                    return worker
                _end(worker)
        try:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "reconciler.interpret.worker"],
                env={"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "TZ": "UTC"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # A traceback could quote the object.
                start_new_session=True,
            )
        except OSError as error:
            raise InterpreterError(f"no process could be started for the script: {error.strerror}") from None

    def _give_back(self, worker: _Worker, *, reusable: bool) -> None:
        with self._lock:
            if reusable and not self._closed:
                self._idle.append(worker)
                return
        _end(worker)


class Script:
    """Runs one call at a time, so it never holds more than one worker."""

    def __init__(self, source: str, pool: Pool, language: Literal["lua", "cel"] = "lua") -> None:
        self._source, self._pool, self._language = source, pool, language
        self._turn = threading.Lock()
        self._overruns = 0

    def call(self, function: str | None, *arguments: Json) -> list[Json]:
        """The first two results."""
        request = self._language.encode() + b" " + orjson.dumps([self._source, function, arguments])
        # Once it keeps hanging, callers that would have to queue give up, so that they free their threads.
        while not self._turn.acquire(timeout=_QUEUE_CHECK_SECONDS):
            if self._overruns >= _OVERRUNS_TO_STOP_QUEUEING:
                raise InterpreterError(f"{_TOO_SLOW} on other objects, and is still busy")
        try:
            reply = self._pool.ask(request)
            self._overruns = 0
        except OverrunError:
            self._overruns += 1
            raise
        finally:
            self._turn.release()
        if "error" in reply:
            raise InterpreterError(reply["error"])
        return list(reply["results"])


def _end(worker: _Worker) -> None:
    worker.kill()
    with contextlib.suppress(BrokenPipeError), worker:  # Closes its pipes and waits for it.
        pass
