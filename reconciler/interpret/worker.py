"""The process that runs scripts: a line in, a line out, until its input closes.

It sets its own deadline, on a signal that ends the process. That works inside a pattern match, where
Lua's hooks do not fire, and also when the parent is gone. Scripts cannot wait, so the deadline counts
processor time, and a busy machine does not make a sound script fail.
"""

import contextlib
import errno
import os
import resource
import signal
import sys
from functools import cache

import orjson

from reconciler.api import limits
from reconciler.api.data import Json
from reconciler.interpret import cel
from reconciler.interpret.lua.machine import Machine

_machine = cache(Machine)


def main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file could hold a Secret.
    with contextlib.suppress(ValueError):  # macOS refuses. Lua's own limit still holds there.
        resource.setrlimit(resource.RLIMIT_DATA, (4 * limits.SCRIPT_MEMORY_BYTES,) * 2)
    for request in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, limits.SCRIPT_SECONDS)
        reply = _answer(request)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(reply + b"\n")
        sys.stdout.buffer.flush()


def _answer(line: bytes) -> bytes:
    language, _, request = line.partition(b" ")
    encoding, run = ("latin-1", _run_lua) if language == b"lua" else ("utf-8", _run_cel)
    source, function, arguments = orjson.loads(request.decode(encoding))
    try:
        reply = orjson.dumps({"results": run(source, function, arguments, b"null" in request)})
        if len(reply) > limits.FILE_BYTES:
            raise ValueError("the result is too large")
    except ValueError as error:
        reply = orjson.dumps({"error": str(error)[:1000]})
    except MemoryError:
        os._exit(errno.ENOMEM)
    return reply.decode().encode(encoding)


def _run_lua(source: str, function: str | None, arguments: list[Json], nulls: bool) -> list[Json]:
    return _machine().run(source, function, arguments, nulls=nulls)


def _run_cel(source: str, function: str | None, arguments: list[Json], nulls: bool) -> list[Json]:
    if function == "compile":
        return [cel.compile_here(source)]
    return [cel.evaluate_here(source, *arguments)]


if __name__ == "__main__":
    main()
