"""The processor time that a small commit costs a daemon which serves a large fleet."""

import time
from collections.abc import Iterator
from statistics import median

from benchmarks.meter import cpu_seconds
from benchmarks.scene import FleetScene, fleet_scene, push
from benchmarks.table import Row
from tests.support import objects

_TRIALS = 5
_SHORTEST_SPAN_SECONDS = 5  # Work that the daemon puts off, such as saving its caches, counts too.
_BUSY = 0.2  # The share of a core above which the daemon is taken to be still at work.
_CLUSTER = "c0"
_FILES = {
    "README.md": "edit-0\n",
    "single/fleet.yaml": {"overrideTargets": [{"clusterName": _CLUSTER}]},
    "single/app.yaml": objects.config_map("single", version="edit-0"),
    "app-0/fleet.yaml": {"targetCustomizations": [{"clusterName": _CLUSTER, "yaml": {"overlays": ["one"]}}]},
    "app-0/overlays/one/app.yaml": objects.config_map("app-0", version="edit-0"),
}
# What is edited, its file, and the ConfigMap that the edit changes on _CLUSTER.
_EDITS = (
    ("a README edit", "README.md", None),
    ("an edit to a bundle that has one target", "single/app.yaml", "single"),
    ("an edit to one cluster's overlay", "app-0/overlays/one/app.yaml", "app-0"),
)


def run(bundles: int, clusters: int) -> Iterator[Row]:
    with fleet_scene(bundles, clusters, _FILES, extra_targets=1) as at:
        for what, path, config_map in _EDITS:
            busy, idle = zip(*(_trial(at, path, config_map, n) for n in range(_TRIALS)), strict=True)
            measure = f"CPU for {what}, {bundles:,} bundles on {clusters:,} clusters, median"
            yield Row(measure, 1000 * median(busy), "ms", "At rest for as long", 1000 * median(idle))


def _trial(at: FleetScene, path: str, config_map: str | None, number: int) -> tuple[float, float]:
    """Returns the processor seconds for one commit, and those for an equally long rest after it."""
    pid = at.daemon.process.pid
    version = f"edit-{number + 1}"
    started = time.monotonic()
    before = cpu_seconds(pid)  # Read ahead of the commit, which a poll may find before the webhook comes.
    commit = at.fleet.repo.edit(path, f"edit-{number}", version)
    push(at.daemon, at.fleet.repo.url)
    time.sleep(_SHORTEST_SPAN_SECONDS - 1)

    def finished() -> tuple[float, float] | None:
        # Questions cost the daemon time, so it is asked only once it looks idle and the clocks are read.
        if _rest(pid, 1) > _BUSY:
            return None
        readings = cpu_seconds(pid) - before, time.monotonic() - started
        landed = not config_map or at.fleet.get(_CLUSTER, config_map)["data"]["version"] == version
        return readings if landed and _follows(at, commit) and at.is_settled() else None

    busy, span = at.daemon.process.until(finished, f"the edit of {path}", seconds=600)
    return busy, _rest(pid, span)


def _follows(at: FleetScene, commit: str) -> bool:
    return [repo["commit"] for repo in at.daemon.status()["repos"]] == [commit]


def _rest(pid: int, seconds: float) -> float:
    before = cpu_seconds(pid)
    time.sleep(seconds)
    return cpu_seconds(pid) - before
