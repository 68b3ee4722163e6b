"""Hands secret text to a program that only reads files, through named pipes, so that no disk holds it."""

import asyncio
import contextlib
import errno
import os
import threading
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

_POLL_SECONDS = 0.002


@contextlib.asynccontextmanager
async def serving(contents: Mapping[Path, bytes]) -> AsyncIterator[None]:
    """Each path can be read any number of times. Its readers must have ended before the block does."""
    if not contents:
        yield
        return
    for path in contents:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.mkfifo(path, 0o600)
    done = threading.Event()
    # Its own thread: in a full pool it would wait, and the program with it.
    server = threading.Thread(target=_serve, args=(contents, done), name="pipes", daemon=True)
    server.start()
    try:
        yield
    finally:
        done.set()
        await asyncio.to_thread(server.join)


def _serve(contents: Mapping[Path, bytes], done: threading.Event) -> None:
    while not done.wait(_POLL_SECONDS):
        for path, data in contents.items():
            try:
                _answer(path, data)
            except OSError as error:
                if error.errno not in (errno.ENXIO, errno.EPIPE):  # No reader yet, or no longer.
                    raise


def _answer(path: Path, data: bytes) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb") as pipe:
        # The next reader gets a new pipe. On this one, a slow reader could be sent the text twice.
        fresh = path.with_name(".next-pipe")
        os.mkfifo(fresh, 0o600)
        fresh.replace(path)
        os.set_blocking(pipe.fileno(), True)
        pipe.write(data)
