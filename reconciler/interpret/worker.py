"""The worker process that runs the calls of `scripts.py`."""

import os
import resource
import time
from functools import cache

import orjson

from reconciler.api import limits
from reconciler.interpret import cel
from reconciler.interpret.lua.vm import LuaVM
from reconciler.runtime.workers import serve

_lua = cache(LuaVM)


def _answer(line: bytes) -> bytes:
    language, _, request = line.partition(b" ")
    encoding = "latin-1" if language == b"lua" else "utf-8"
    source, function, arguments = orjson.loads(request.decode(encoding))
    try:
        if language == b"lua":
            results = _lua().run(source, function, arguments, nulls=b"null" in request)
        else:
            results = [cel.ENTRY_POINTS[function](source, *arguments)]
        reply = orjson.dumps({"results": results})
        if len(reply) > limits.FILE_BYTES:
            raise ValueError("the result is too large")
    except ValueError as error:
        reply = orjson.dumps({"error": str(error)[:1000]})
    return reply.decode().encode(encoding)


if __name__ == "__main__":
    os.environ["TZ"] = "UTC"  # A script's dates must not depend on the host.
    time.tzset()
    memory = 4 * limits.SCRIPT_MEMORY_BYTES  # Lua has its own, lower limit, which also holds on macOS.
    serve(_answer, cpu_seconds=limits.SCRIPT_SECONDS, rlimit=resource.RLIMIT_DATA, memory_bytes=memory)
