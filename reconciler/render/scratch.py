"""Private, short-lived folders for outside programs, and the limit on how many of those run at once."""

import asyncio
import contextlib
import fcntl
import os
import shutil
import tempfile
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path

from reconciler.api.errors import InputError, TransientError
from reconciler.render import pipes

_MOST_QUICK = 8  # A Pod counts its node's cores, and has not the memory for a helm on each.
_SLOW_SECONDS = 2
_MOST_SLOW = 4  # Each may grow to the memory limit of a render.
_Pools = tuple[asyncio.Semaphore, asyncio.Semaphore]
_pools: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Pools] = weakref.WeakKeyDictionary()


@contextlib.asynccontextmanager
async def slots() -> AsyncIterator[None]:
    """There is one for each core. Never wait for a second while holding one.

    A program that proves slow moves to a slot of another pool, so that quick ones do not queue behind it.
    """
    pools = asyncio.Semaphore(min(os.cpu_count() or 1, _MOST_QUICK)), asyncio.Semaphore(_MOST_SLOW)
    held, slow = _pools.setdefault(asyncio.get_running_loop(), pools)

    async def step_aside() -> None:
        nonlocal held
        await asyncio.sleep(_SLOW_SECONDS)
        await slow.acquire()
        held.release()
        held = slow

    await held.acquire()
    stepping = asyncio.create_task(step_aside())
    try:
        yield
    finally:
        stepping.cancel()
        held.release()


class Scratch:
    """Each folder is locked while in use, so an unlocked one was left by a dead process."""

    def __init__(self, state_dir: Path) -> None:
        self._root = state_dir.resolve() / "scratch"
        for folder in self._root.glob("*"):
            with contextlib.suppress(OSError), _locked(self._root), _locked(folder, wait=False):
                shutil.rmtree(folder)

    @contextlib.asynccontextmanager
    async def folder(
        self, files: Mapping[str, bytes], *, secret: Mapping[str, bytes] | None = None
    ) -> AsyncIterator[Path]:
        """Takes a slot. `secret` files are named pipes, which suit a program that opens them by name."""
        async with slots(), contextlib.AsyncExitStack() as stack:
            try:
                folder = self._claim(stack)
                await _to_the_end(asyncio.create_task(asyncio.to_thread(_write, folder, files)))
                piped = {_inside(folder, name): data for name, data in (secret or {}).items()}
                await stack.enter_async_context(pipes.serving(piped))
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


async def _to_the_end(writing: asyncio.Task[None]) -> None:
    """A thread cannot be cancelled, and one that outlived its folder would create it again."""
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
