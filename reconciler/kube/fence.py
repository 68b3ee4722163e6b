"""A last check before each write leaves the process."""

from collections.abc import Callable

import aiohttp

Fence = Callable[[], None]  # Raises a ReconcilerError if nothing may be written now.


def fenced(fence: Fence | None) -> list[aiohttp.TraceConfig]:
    """For a session's `trace_configs`. It runs after every wait for a slot, a login or a connection."""
    if fence is None:
        return []

    async def check(_: object, __: object, request: aiohttp.TraceRequestHeadersSentParams) -> None:
        if request.method != "GET":
            fence()

    trace = aiohttp.TraceConfig()
    trace.on_request_headers_sent.append(check)  # Despite its name, just before they are sent.
    return [trace]
