"""The physical limit: no start-up, no Git, and the requests made ready before the clock starts."""

import asyncio
import time
from collections.abc import Iterable

import aiohttp

from reconciler.api.data import Object, encode
from reconciler.sandbox.server import Server

CONCURRENCY = 32
NAME = f"The bare applies, {CONCURRENCY} at once"


def replay(objects: Iterable[Object], server: Server, subresource: str = "") -> float:
    pending = iter(
        [
            (f"{server.path_of(obj)}{subresource}?fieldManager=replay&force=true", encode(obj))
            for obj in objects
        ]
    )
    headers = {"Authorization": f"Bearer {server.token}", "Content-Type": "application/apply-patch+yaml"}

    async def send(session: aiohttp.ClientSession) -> None:
        for path, body in pending:
            async with session.patch(path, data=body, ssl=server.tls) as response:
                await response.read()

    async def send_all() -> float:
        async with aiohttp.ClientSession(server.url, headers=headers, raise_for_status=True) as session:
            started = time.perf_counter()
            await asyncio.gather(*(send(session) for _ in range(CONCURRENCY)))
            return time.perf_counter() - started

    return asyncio.run(send_all())
