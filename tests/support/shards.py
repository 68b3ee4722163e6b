"""The daemon's HTTP interface over a large fleet, whose rows arrive as those of other shards do."""

import asyncio
import contextlib
import threading
from concurrent.futures import Future

from aiohttp import web

from reconciler.api.kinds import Key
from reconciler.config.current import Role
from reconciler.config.inputs import Inputs
from reconciler.server.access import Tokens
from reconciler.server.http import application
from reconciler.server.service import Service
from reconciler.state.stores import Stores
from reconciler.status.cache import StatusCache
from reconciler.status.rows import ClusterRows, Held, RepoRows, Row

COMMIT = "c0ffee12" * 5


def large_fleet(bundles, clusters):
    """Every 97th cluster has one bundle in trouble. The 6th is offline, and the 8th holds a removal."""
    ready = tuple(Row(f"shop-app-{number}", "Ready", COMMIT) for number in range(bundles))
    troubles = ("ErrApplied", "NotReady", "OutOfSync", "WaitApplied", "Pending")
    for number in range(clusters):
        rows = list(ready)
        if number % 97 == 96:
            at = number % bundles
            rows[at] = rows[at]._replace(state=troubles[number % 5], message="trouble")
        if number == 7:
            held = Held(
                "0123456789", "delete", Key("", "Namespace", "", "old"), "deleting this kind destroys data"
            )
            rows[0] = rows[0]._replace(state="Modified", held=(held,))
        repos = (RepoRows("shop-1", "default", "shop", tuple(rows)),)
        labels, down = {"env": "prod" if number % 10 else "dev"}, number == 5
        yield ClusterRows("default", f"edge-{number}", labels, not down, down, "no answer" * down, repos)


@contextlib.contextmanager
def serving(state_dir, clusters):
    """Gives the address and the token."""
    tokens, started = Tokens(state_dir, None, None, "127.0.0.1"), Future()

    async def serve():
        stores = Stores(Inputs(state_dir=state_dir, source=str(state_dir)), Role())
        status = StatusCache(stores, remote=lambda: clusters)
        service = Service(stores, status, interval=60, resync=600, announce=lambda: None)
        runner, stopped = web.AppRunner(application(service, tokens), shutdown_timeout=1), asyncio.Event()
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        started.set_result((runner.addresses[0][1], asyncio.get_running_loop(), stopped))
        await stopped.wait()
        await runner.cleanup()

    thread = threading.Thread(target=lambda: asyncio.run(serve()))
    thread.start()
    port, loop, stopped = started.result(20)
    try:
        yield f"http://127.0.0.1:{port}", tokens.full
    finally:
        loop.call_soon_threadsafe(stopped.set)
        thread.join()
