"""Calls Lua scripts and CEL expressions in worker processes. `worker.py` is the other end."""

import threading
from typing import Literal

import orjson

from reconciler.api import limits
from reconciler.api.data import Json
from reconciler.interpret.operations import InterpreterError, OverrunError
from reconciler.runtime.workers import WorkerExited, WorkerPool

_WORKERS = 4
_OVERRUNS_TO_STOP_QUEUEING = 2
_QUEUE_CHECK_SECONDS = 0.05
_TOO_SLOW = f"the script was stopped after {limits.SCRIPT_SECONDS:g} s"


def script_pool() -> WorkerPool:
    return WorkerPool("reconciler.interpret.worker", _WORKERS)


class Script:
    """One script's source. It runs one call at a time, so a script that hangs holds only one worker."""

    def __init__(self, source: str, pool: WorkerPool, language: Literal["lua", "cel"] = "lua") -> None:
        self._source = source
        self._pool = pool
        self._language = language
        self._lock = threading.Lock()
        self._overruns = 0  # In a row.

    def call(self, function: str | None, *arguments: Json) -> list[Json]:
        """Blocks, and returns the function's first two results. Raises InterpreterError."""
        request = self._language.encode() + b" " + orjson.dumps([self._source, function, arguments])
        # Once the script keeps hanging, callers that would have to queue give up, and so free their threads.
        while not self._lock.acquire(timeout=_QUEUE_CHECK_SECONDS):
            if self._overruns >= _OVERRUNS_TO_STOP_QUEUEING:
                raise InterpreterError(f"{_TOO_SLOW} on other objects, and is still busy")
        try:
            reply = orjson.loads(self._pool.ask(request).decode(errors="replace"))
            self._overruns = 0
        except OSError as error:
            raise InterpreterError(f"no process could be started for the script: {error.strerror}") from None
        except WorkerExited as exited:
            if not (exited.out_of_time or exited.out_of_memory):
                raise InterpreterError(f"the script's process ended with status {exited.status}") from None
            self._overruns += 1
            raise OverrunError(_TOO_SLOW if exited.out_of_time else "not enough memory") from None
        finally:
            self._lock.release()
        if "error" in reply:
            raise InterpreterError(reply["error"])
        return list(reply["results"])
