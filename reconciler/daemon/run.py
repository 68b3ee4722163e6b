"""Starts the daemon, and stops it cleanly on a signal."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from aiohttp import web
from yarl import URL

from reconciler.daemon.access import load_token, publish
from reconciler.daemon.http import application
from reconciler.daemon.service import Service
from reconciler.model.errors import UsageError
from reconciler.pipeline.engine import Engine, started
from reconciler.pipeline.inputs import Inputs

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class DaemonOptions:
    listen: tuple[str, int]
    interval: float
    resync: float
    watch_timeout: float
    token_file: Path | None


async def run(inputs: Inputs, options: DaemonOptions) -> None:
    task = asyncio.create_task(_serve(inputs, options))
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task
    log.info("stopped")


async def _serve(inputs: Inputs, options: DaemonOptions) -> None:
    token = load_token(inputs.state_dir, options.token_file)

    def prepare(engine: Engine) -> None:
        engine.extra_credentials.add(token.encode())

    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(
            _bind(*options.listen)
        )  # First, so that a busy port stops us before any write.
        engine = await stack.enter_async_context(
            started(inputs, "run", prepare, watch_idle_seconds=options.watch_timeout)
        )
        host, port = listener.getsockname()[:2]
        url = str(
            URL.build(scheme="http", host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port=port)
        )
        announce = partial(publish, inputs.state_dir, url, None if options.token_file else token)
        service = Service(engine, interval=options.interval, resync=options.resync, announce=announce)
        runner = web.AppRunner(application(service, token), access_log=None, shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener).start()
        service.start()
        stack.callback(service.stop)
        announce()
        log.info("listening on %s", url)
        await asyncio.Future()


def _bind(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(
            f"cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}; pass another --listen"
        ) from None
