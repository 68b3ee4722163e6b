"""Finds outside programs, and runs them with a deadline, a bare environment and bounded output."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from reconciler.api import limits
from reconciler.api.errors import ReconcilerError

_MEMORY_CHECK_SECONDS = 0.05
_PIPE_BYTES = 65536


class ProgramError(ReconcilerError):
    """A program is missing, or passed a limit."""


@dataclass(frozen=True, slots=True)
class Finished:
    status: int
    stdout: bytes
    stderr: bytes  # May quote the input, so check for secrets before showing it.


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reconciler"
    return Path(os.environ.get("RECONCILER_CACHE_DIR") or default)


def tools_prefix() -> Path:
    """Where `reconciler tools install` puts programs, under `bin`."""
    return cache_dir() / "tools"


def find(name: str) -> str:
    found = shutil.which(name) or shutil.which(name, path=tools_prefix() / "bin")
    if found is None:
        installable = name in ("helm", "kustomize", "sops")
        remedy = "put it on PATH, or run `reconciler tools install`" if installable else "put it on PATH"
        raise ProgramError(f"{name} is needed but is not installed; {remedy}")
    return found


async def run(
    name: str,
    arguments: Sequence[str],
    *,
    cwd: Path,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    seconds: float = limits.RENDER_SECONDS,
) -> Finished:
    """Runs a program that sees `env` and nothing of the daemon's environment but PATH."""
    # Not the event loop's own subprocesses: uvloop's have sockets for pipes, so /dev/stdout cannot be opened.
    process = subprocess.Popen(
        [find(name), *arguments],
        cwd=cwd,
        env={"PATH": os.environ.get("PATH", os.defpath), "HOME": str(cwd), **(env or {})},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    assert process.stdin and process.stdout and process.stderr
    try:
        async with asyncio.timeout(seconds), asyncio.TaskGroup() as tasks:
            guard = tasks.create_task(_guard_memory(name, process.pid))
            tasks.create_task(_feed(process.stdin, stdin))
            output = [tasks.create_task(_drain(name, pipe)) for pipe in (process.stdout, process.stderr)]
            await asyncio.wait(output)
            guard.cancel()
            status = await asyncio.to_thread(process.wait)
    except TimeoutError:
        raise ProgramError(f"{name} was stopped after {seconds:g} seconds") from None
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    finally:
        if (
            process.returncode is None
        ):  # The whole group, since a child that outlives it keeps its output open.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await asyncio.to_thread(process.wait)
    return Finished(status, *(task.result() for task in output))


async def _feed(pipe: IO[bytes], data: bytes) -> None:
    loop, rest = asyncio.get_running_loop(), memoryview(data)
    with pipe, contextlib.suppress(BrokenPipeError):  # The program need not read it all.
        os.set_blocking(pipe.fileno(), False)
        while rest:
            await _ready(pipe, loop.add_writer, loop.remove_writer)
            rest = rest[os.write(pipe.fileno(), rest) :]


async def _drain(name: str, pipe: IO[bytes]) -> bytes:
    loop, output = asyncio.get_running_loop(), bytearray()
    with pipe:
        while len(output) <= limits.BUNDLE_BYTES:
            await _ready(pipe, loop.add_reader, loop.remove_reader)
            if not (chunk := os.read(pipe.fileno(), _PIPE_BYTES)):
                return bytes(output)
            output += chunk
    raise ProgramError(f"{name} was stopped: it wrote more than {limits.BUNDLE_BYTES // limits.MIB} MiB")


async def _ready(pipe: IO[bytes], watch: Callable[..., None], unwatch: Callable[[int], object]) -> None:
    """Not a pipe transport: uvloop's closes its descriptor twice, and a thread may own it by then."""
    ready = asyncio.Event()
    watch(pipe.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(pipe.fileno())


async def _guard_memory(name: str, pid: int) -> None:
    """Go programs reserve far more address space than they use, so an rlimit cannot bound them."""
    statm = Path(f"/proc/{pid}/statm")
    with contextlib.suppress(OSError):  # The process has ended, or this is not Linux.
        while int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") < limits.RENDER_MEMORY_BYTES:
            await asyncio.sleep(_MEMORY_CHECK_SECONDS)
        raise ProgramError(f"{name} was stopped: it used over {limits.RENDER_MEMORY_BYTES // limits.MIB} MiB")
