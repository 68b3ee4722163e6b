"""The process that runs scripts: a line of JSON in, a line of JSON out, until its input closes.

It sets its own deadline, on a signal that ends the process. That works inside a pattern match, where
Lua's hooks do not fire, and also when the parent is gone. Scripts cannot wait, so the deadline counts
processor time, and a busy machine does not make a sound script fail.
"""

import contextlib
import resource
import signal
import sys

import orjson

from reconciler.interpret.lua.machine import Machine
from reconciler.model import limits


def main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core file could hold a Secret.
    with contextlib.suppress(ValueError):  # macOS refuses. Lua's own limit still holds there.
        resource.setrlimit(resource.RLIMIT_DATA, (4 * limits.SCRIPT_MEMORY_BYTES,) * 2)
    machine = Machine()
    for request in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, limits.SCRIPT_SECONDS)
        reply = _answer(machine, request)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(reply + b"\n")
        sys.stdout.buffer.flush()


def _answer(machine: Machine, request: bytes) -> bytes:
    source, function, arguments = orjson.loads(request.decode("latin-1"))
    try:
        reply = orjson.dumps({"results": machine.run(source, function, arguments, nulls=b"null" in request)})
        if len(reply) > limits.FILE_BYTES:
            raise ValueError("the result is too large")
    except ValueError as error:
        reply = orjson.dumps({"error": str(error)[:1000]})
    except MemoryError:
        reply = orjson.dumps({"error": "not enough memory"})
    return reply.decode().encode("latin-1")


if __name__ == "__main__":
    main()
