"""Gives outside programs private, short-lived folders, and limits how many programs run at once.

Secret text reaches a program through named pipes, so that no disk holds it.
"""

import asyncio
import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path

from reconciler.api.errors import InputError, TransientError

_MOST_QUICK = 8  # A Pod counts its node's cores, and has not the memory for a helm on each.
_SLOW_SECONDS = 2
_MOST_SLOW = 4  # Each may grow to the memory limit of a render.
_Pools = tuple[asyncio.Semaphore, asyncio.Semaphore]
_pools: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Pools] = weakref.WeakKeyDictionary()

_POLL_SECONDS = 0.002


@contextlib.asynccontextmanager
async def program_slot() -> AsyncIterator[None]:
    """Waits for the right to run a program, of which each core has one. Never take a second while holding one.

    A program that proves slow moves to a slot of another pool, so that quick ones do not queue behind it.
    """
    pools = asyncio.Semaphore(min(os.cpu_count() or 1, _MOST_QUICK)), asyncio.Semaphore(_MOST_SLOW)
    held, slow = _pools.setdefault(asyncio.get_running_loop(), pools)

    async def move_to_slow_pool() -> None:
        nonlocal held
        await asyncio.sleep(_SLOW_SECONDS)
        await slow.acquire()
        held.release()
        held = slow

    await held.acquire()
    moving = asyncio.create_task(move_to_slow_pool())
    try:
        yield
    finally:
        moving.cancel()
        held.release()


class Scratch:
    """Owns the scratch folders of a state directory, which several processes may share.

    A folder is locked while in use. An unlocked one was left by a dead process, and is removed at the start.
    """

    def __init__(self, state_dir: Path) -> None:
        self._root = state_dir.resolve() / "scratch"
        for folder in self._root.glob("*"):
            with contextlib.suppress(OSError), _locked(self._root), _locked(folder, wait=False):
                shutil.rmtree(folder)

    @contextlib.asynccontextmanager
    async def folder(
        self, files: Mapping[str, bytes], *, secret: Mapping[str, bytes] | None = None
    ) -> AsyncIterator[Path]:
        """Takes a program slot, and yields a folder with the files. Those in `secret` are named pipes."""
        async with program_slot(), contextlib.AsyncExitStack() as stack:
            try:
                folder = self._claim(stack)
                await _write_in_thread(folder, files)
                piped = {_inside(folder, name): data for name, data in (secret or {}).items()}
                await stack.enter_async_context(named_pipes(piped))
            except OSError as error:
                raise TransientError(f"cannot write under {self._root}: {error.strerror}") from None
            yield folder

    def _claim(self, stack: contextlib.AsyncExitStack) -> Path:
        self._root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._root.mkdir(mode=0o700, exist_ok=True)
        with _locked(self._root):  # Or a starting process could see the new folder before it is locked.
            folder = Path(tempfile.mkdtemp(dir=self._root))
            stack.enter_context(_locked(folder))
        stack.push_async_callback(asyncio.to_thread, shutil.rmtree, folder, ignore_errors=True)
        return folder


@contextlib.contextmanager
def _locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


async def _write_in_thread(folder: Path, files: Mapping[str, bytes]) -> None:
    """Waits for the thread even when cancelled, since one that outlived its folder would create it again."""
    writing = asyncio.create_task(asyncio.to_thread(_write, folder, files))
    try:
        await asyncio.shield(writing)
    finally:
        await asyncio.wait([writing])


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        path = _inside(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def _inside(folder: Path, name: str) -> Path:
    if "\0" in name or {"", ".", ".."} & set(name.split("/")):
        raise InputError(name, None, "this is not a plain relative path", remedy="rename the file")
    return folder / name


@contextlib.asynccontextmanager
async def named_pipes(contents: Mapping[Path, bytes]) -> AsyncIterator[None]:
    """Serves each text at its path, any number of times. The readers must have ended before the block does."""
    if not contents:
        yield
        return
    for path in contents:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.mkfifo(path, 0o600)
    done = threading.Event()
    # In a full executor the server would wait, and the program with it, so it has a thread of its own.
    server = threading.Thread(target=_serve_pipes, args=(contents, done), name="pipes", daemon=True)
    server.start()
    try:
        yield
    finally:
        done.set()
        await asyncio.to_thread(server.join)


def _serve_pipes(contents: Mapping[Path, bytes], done: threading.Event) -> None:
    while not done.wait(_POLL_SECONDS):
        for path, data in contents.items():
            try:
                _feed_reader(path, data)
            except OSError as error:
                if error.errno not in (errno.ENXIO, errno.EPIPE):  # No reader yet, or no longer.
                    raise


def _feed_reader(path: Path, data: bytes) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb") as pipe:
        # The next reader gets a new pipe. On this one, a slow reader could be sent the text twice.
        fresh = path.with_name(".next-pipe")
        os.mkfifo(fresh, 0o600)
        fresh.replace(path)
        os.set_blocking(pipe.fileno(), True)
        pipe.write(data)
