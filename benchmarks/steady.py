"""The running daemon: at rest, repairing an edit, applying a small commit, and restarting."""

import itertools
import shutil
import time
from collections.abc import Iterator
from statistics import median, quantiles

from benchmarks.meter import cpu_seconds, megabytes
from benchmarks.scene import Scene, scene
from benchmarks.table import Row
from benchmarks.workload import NAMESPACE
from tests.support import objects
from tests.support.repo import write_files

BARE = "One bare apply"
_REST_SECONDS = 30
_TRIALS = 21  # Each on another object: repeated edits of one would be a fight, which backs off.


def run(apps: int) -> Iterator[Row]:
    with scene(max(1, apps // 4)) as small:
        yield Row(
            f"Peak memory of the daemon, {len(small.load.names):,} apps",
            megabytes(small.daemon.process.pid),
            "MB",
        )
    with scene(apps) as at:
        yield Row(f"Peak memory of the daemon, {apps:,} apps", megabytes(at.daemon.process.pid), "MB")
        yield from _rest(at)
        pairs = [(at.drift(name), at.bare_apply()) for name in at.load.names[:_TRIALS]]
        yield Row(
            "Drift repair, median", median(p[0] for p in pairs), "ms", BARE, median(p[1] for p in pairs)
        )
        yield from commits(at)
        yield from _restart(at, keep_state=True)
        yield from _restart(at, keep_state=False)
        yield _drift_during_renders(at)


def commits(at: Scene) -> Iterator[Row]:
    timings, requests, bare = [], [], []
    for name in at.load.names[-_TRIALS:]:
        mark = at.server.audit_mark()
        timings.append(at.commit(name))
        at.settle()
        requests.append(len(at.server.requests(since=mark)))
        bare.append(at.bare_apply())
    what = f"One-file commit among {len(at.load.names):,} apps"
    yield Row(f"{what}, webhook to applied, median", median(timings), "ms", BARE, median(bare))
    yield Row(f"{what}, API requests, median", median(requests))


def _rest(at: Scene) -> Iterator[Row]:
    time.sleep(3)  # Lets it save its caches.
    pid, mark = at.daemon.process.pid, at.server.audit_mark()
    used = cpu_seconds(pid)
    time.sleep(_REST_SECONDS)
    yield Row(
        "Share of one core at rest, in percent", round(100 * (cpu_seconds(pid) - used) / _REST_SECONDS, 2)
    )
    asked = [request for request in at.server.requests(since=mark) if request.verb != "watch"]
    yield Row(f"Requests in {_REST_SECONDS} s at rest, other than watch renewals", len(asked))


def _restart(at: Scene, *, keep_state: bool) -> Iterator[Row]:
    at.daemon.stop()
    if not keep_state:
        shutil.rmtree(at.daemon.state_dir)
    mark, started = at.server.audit_mark(), time.perf_counter()
    at.daemon.start()
    at.daemon.process.until(at.is_ready, "the daemon to be ready")
    restart = f"Restart with the state directory {'kept' if keep_state else 'lost'}"
    yield Row(f"{restart}, start to ready", time.perf_counter() - started, "s")
    at.settle()
    yield Row(f"{restart}, writes", len(at.server.writes(since=mark)))


def _drift_during_renders(at: Scene) -> Row:
    """Another bundle of 2,000 objects is rendered again and again. Only a comment changes, so nothing is applied."""
    repository, timings = at.load.repository, []
    many = [
        objects.deployment(f"many-{number}", "default", replicas=0)
        for number in range(2 * len(at.load.names))
    ]
    write_files(
        repository.folder, {"many/fleet.yaml": {"defaultNamespace": NAMESPACE}, "many/all.yaml": many}
    )
    repository.commit("Add a large bundle", "many/fleet.yaml", "many/all.yaml")
    at.push()
    at.daemon.process.until(
        lambda: at.server.get("Deployment", many[-1]["metadata"]["name"], "default"), "it to land"
    )
    at.settle()
    names = itertools.cycle(at.load.names)
    for _ in range(10):
        repository.edit("many/all.yaml", "kind: Deployment", "kind: Deployment #")
        before = _renders(at)
        at.push()
        while _renders(at) == before:
            timings += [at.drift(next(names)) for _ in range(2)]
    return Row(
        "Drift repair while a large bundle renders, 99th percentile",
        quantiles(timings, n=100, method="inclusive")[-1],
        "ms",
    )


def _renders(at: Scene) -> list[str]:
    return [line for line in at.daemon.metrics().splitlines() if line.startswith("reconciler_renders_total")]
