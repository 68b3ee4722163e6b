"""A one-file commit in a repository ten times the usual size, and beside one in the usual size."""

from collections.abc import Iterator

from benchmarks.meter import megabytes
from benchmarks.scene import scene
from benchmarks.steady import commits
from benchmarks.table import Row


def run(apps: int) -> Iterator[Row]:
    with scene(apps) as at:
        usual, _ = commits(at)
    with scene(10 * apps) as at:
        large, requests = commits(at)
        yield from (usual, large, requests)
        what = f"One-file commit among {10 * apps:,} apps, as a multiple of that among {apps:,}"
        yield Row(what, round(large.ours / usual.ours, 2))
        yield Row(f"Peak memory of the daemon, {10 * apps:,} apps", megabytes(at.daemon.process.pid), "MB")
