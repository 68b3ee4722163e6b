"""Finds and runs outside programs such as helm.

Programs come from PATH, or from the user's cache, where `installer.py` puts them. Each run has a
deadline, a bare environment, and bounds on its memory and output.
"""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from reconciler.api import limits
from reconciler.api.errors import ReconcilerError
from reconciler.runtime.installer import RENDERERS, tools_prefix
from reconciler.runtime.program_versions import REQUIREMENTS, version_in

log = logging.getLogger(__name__)

_MEMORY_CHECK_SECONDS = 0.05
_PIPE_BYTES = 65536
_VERSION_SECONDS = 10  # How long a program may take to tell its version, and how long the answer is kept.
_versions: dict[str, tuple[tuple[int, ...] | None, float]] = {}  # By path, each with the time of its expiry.


class ProgramError(ReconcilerError):
    """A program is missing or too old, or passed a limit."""


@dataclass(frozen=True, slots=True)
class Finished:
    status: int
    stdout: bytes
    stderr: bytes  # May quote the input, so check for secrets before showing it.


def find(name: str) -> str:
    found = shutil.which(name) or shutil.which(name, path=tools_prefix() / "bin")
    if found is None:
        remedy = (
            "put it on PATH, or run `reconciler tools install`" if name in RENDERERS else "put it on PATH"
        )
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
    """Runs a program that sees `env` and nothing of the daemon's environment but PATH.

    If it fails, its version is checked, so that its input is not blamed for its age. A success costs no check.
    """
    path = find(name)
    requirement = REQUIREMENTS.get(name)
    if requirement and requirement.guard_flag:
        arguments = [*arguments[:1], requirement.guard_flag, *arguments[1:]]
    finished = await _run(name, [path, *arguments], cwd, stdin, env or {}, seconds)
    if finished.status and requirement:
        await _refuse_if_too_old(name, path, cwd)
    return finished


async def _refuse_if_too_old(name: str, path: str, cwd: Path) -> None:
    requirement = REQUIREMENTS[name]
    version, expiry = _versions.get(path, (None, 0.0))
    if time.monotonic() >= expiry:
        answer = await _run(name, [path, *requirement.question], cwd, b"", {}, _VERSION_SECONDS)
        version = version_in(answer.stdout)
        _versions[path] = version, time.monotonic() + _VERSION_SECONDS
    if version and version < requirement.oldest[: len(version)]:
        found, needed = (".".join(map(str, numbers)) for numbers in (version, requirement.oldest))
        raise ProgramError(
            f"{name} {found} at {path} is too old: reconciler needs {needed} or later; upgrade it, "
            f"or run `reconciler tools install` and put {tools_prefix() / 'bin'} first on PATH"
        )


async def _run(
    name: str, command: Sequence[str], cwd: Path, stdin: bytes, env: Mapping[str, str], seconds: float
) -> Finished:
    # Not the event loop's own subprocesses: uvloop's have sockets for pipes, so /dev/stdout cannot be opened.
    process = subprocess.Popen(
        command,
        cwd=cwd,
        env={"PATH": os.environ.get("PATH", os.defpath), "HOME": str(cwd), **env},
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
        if process.returncode is None:
            # Kill the whole group, since a child that outlives the program keeps its output open.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await asyncio.to_thread(process.wait)
    return Finished(status, *(task.result() for task in output))


async def _feed(pipe: IO[bytes], data: bytes) -> None:
    loop = asyncio.get_running_loop()
    rest = memoryview(data)
    with pipe, contextlib.suppress(BrokenPipeError):  # The program need not read it all.
        os.set_blocking(pipe.fileno(), False)
        while rest:
            await _ready(pipe, loop.add_writer, loop.remove_writer)
            rest = rest[os.write(pipe.fileno(), rest) :]


async def _drain(name: str, pipe: IO[bytes]) -> bytes:
    loop = asyncio.get_running_loop()
    output = bytearray()
    with pipe:
        while len(output) <= limits.BUNDLE_BYTES:
            await _ready(pipe, loop.add_reader, loop.remove_reader)
            if not (chunk := os.read(pipe.fileno(), _PIPE_BYTES)):
                return bytes(output)
            output += chunk
    raise ProgramError(f"{name} was stopped: it wrote more than {limits.BUNDLE_BYTES // limits.MIB} MiB")


async def _ready(pipe: IO[bytes], watch: Callable[..., None], unwatch: Callable[[int], object]) -> None:
    """Waits for a pipe. uvloop's pipe transport would close its descriptor twice, when a thread may own it."""
    ready = asyncio.Event()
    watch(pipe.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(pipe.fileno())


async def _guard_memory(name: str, pid: int) -> None:
    """Raises when a program uses too much. An rlimit cannot bound Go, which reserves far more than it uses."""
    statm = Path(f"/proc/{pid}/statm")
    with contextlib.suppress(OSError):  # The process has ended, or this is not Linux.
        while int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") < limits.RENDER_MEMORY_BYTES:
            await asyncio.sleep(_MEMORY_CHECK_SECONDS)
        raise ProgramError(f"{name} was stopped: it used over {limits.RENDER_MEMORY_BYTES // limits.MIB} MiB")
