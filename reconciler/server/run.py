"""Starts the daemon, and stops it cleanly on a signal."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from aiohttp import web
from yarl import URL

from reconciler.api.errors import UsageError
from reconciler.pipeline.configuration.inputs import Inputs
from reconciler.pipeline.engine import Engine, started
from reconciler.server.access import load_tokens, publish
from reconciler.server.http import application
from reconciler.server.service import Service
from reconciler.sharding.options import ReplicaOptions

if TYPE_CHECKING:
    from reconciler.sharding.pull import Pull
    from reconciler.sharding.replica import Replica

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class DaemonOptions:
    listen: tuple[str, int]
    interval: float
    resync: float
    watch_timeout: float
    token_file: Path | None
    read_token_file: Path | None
    replicas: ReplicaOptions


async def run(inputs: Inputs, options: DaemonOptions) -> None:
    task = asyncio.create_task(_serve(inputs, options))
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task
    log.info("stopped")


async def _serve(inputs: Inputs, options: DaemonOptions) -> None:
    tokens = load_tokens(inputs.state_dir, options.token_file, options.read_token_file, options.listen[0])

    def prepare(engine: Engine) -> None:
        engine.extra_credentials |= {tokens.full.encode(), tokens.read.encode()}
        if peer:
            peer.attach(engine)

    async with contextlib.AsyncExitStack() as stack:
        # First, so that a busy port stops us before any write.
        listener = stack.enter_context(_bind(*options.listen))
        peer = await stack.enter_async_context(_peer(options.replicas))
        engine = await stack.enter_async_context(
            started(inputs, "run", prepare, watch_idle_seconds=options.watch_timeout)
        )
        host, port = listener.getsockname()[:2]
        url = str(
            URL.build(scheme="http", host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port=port)
        )
        announce = partial(publish, inputs.state_dir, url, tokens)
        service = Service(engine, interval=options.interval, resync=options.resync, announce=announce)
        runner = web.AppRunner(application(service, tokens), access_log=None, shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener).start()
        if peer:
            stack.push_async_callback(peer.stop)
            await peer.start(service.survey)
        service.start()
        stack.callback(service.stop)
        announce()
        log.info("listening on %s", url)
        await asyncio.Future()


@contextlib.asynccontextmanager
async def _peer(options: ReplicaOptions) -> AsyncIterator["Replica | Pull | None"]:
    """None for a process on its own, which loads none of this."""
    if options.pull:
        from reconciler.sharding.pull import Pull

        async with contextlib.aclosing(Pull(options)) as pull:
            yield pull
    elif options.home:
        from reconciler.sharding.replica import Replica

        async with contextlib.aclosing(Replica(options)) as replica:
            await replica.home.open()
            yield replica
    else:
        yield None


def _bind(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(
            f"cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}; pass another --listen"
        ) from None
