"""A first sync, beside kubectl and beside the bare requests. Each gets a new etcd and API server."""

import asyncio
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import aiohttp

from benchmarks.table import Row
from benchmarks.workload import Workload, empty_cluster, workload
from reconciler.model.data import encode
from reconciler.model.yaml_writer import write_documents
from reconciler.sandbox.daemon import COMMAND
from reconciler.sandbox.server import Server
from reconciler.tools.install import install_control_plane

_REPLAY_CONCURRENCY = 32
# A child's peak memory starts from its parent's, so a small process does the measuring.
_METER = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.perf_counter() - started, used.ru_utime + used.ru_stime, peak / 1e6)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def run(apps: int) -> Iterator[Row]:
    with workload(apps) as load:
        stream = load.folder / "all.yaml"
        stream.write_text(write_documents(load.objects))
        ours = _measure(load, [*COMMAND, "sync", load.repository.url])
        kubectl = _measure(
            load, [install_control_plane() / "kubectl", "apply", "--server-side", "-f", stream]
        )
        with empty_cluster() as server:
            replay = asyncio.run(_replay(load, server))
            load.check_deployed(server)
    measure, baseline = f"First sync of {len(load.objects):,} objects", "`kubectl apply --server-side`"
    yield Row(f"{measure}, start to exit", ours.seconds, "s", baseline, kubectl.seconds)
    yield Row(
        f"{measure}, start to exit",
        ours.seconds,
        "s",
        f"The bare applies, {_REPLAY_CONCURRENCY} at once",
        replay,
    )
    yield Row(f"{measure}, client CPU", ours.cpu_seconds, "s", baseline, kubectl.cpu_seconds)
    yield Row(f"{measure}, peak memory", ours.megabytes, "MB", baseline, kubectl.megabytes)


def _measure(load: Workload, command: Sequence[str | Path]) -> Cost:
    with empty_cluster() as server:
        metered = [sys.executable, "-S", "-c", _METER, *command]
        done = subprocess.run(metered, env=load.environment(server), capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr[-4000:])
        load.check_deployed(server)
    return Cost(*map(float, done.stdout.split()))


async def _replay(load: Workload, server: Server) -> float:
    """The physical limit: no start-up, no Git, and the requests made ready before the clock starts."""
    pending = iter(
        [(f"{server.path_of(obj)}?fieldManager=replay&force=true", encode(obj)) for obj in load.objects]
    )
    headers = {"Authorization": f"Bearer {server.token}", "Content-Type": "application/apply-patch+yaml"}

    async def send(session: aiohttp.ClientSession) -> None:
        for path, body in pending:
            async with session.patch(path, data=body, ssl=server.tls) as response:
                await response.read()

    async with aiohttp.ClientSession(server.url, headers=headers, raise_for_status=True) as session:
        started = time.perf_counter()
        await asyncio.gather(*(send(session) for _ in range(_REPLAY_CONCURRENCY)))
        return time.perf_counter() - started
