"""A one-file commit in a repository ten times the usual size."""

from collections.abc import Iterator

from benchmarks.meter import megabytes
from benchmarks.scene import scene
from benchmarks.steady import commits
from benchmarks.table import Row


def run(apps: int) -> Iterator[Row]:
    with scene(10 * apps) as at:
        yield from commits(at)
        yield Row(f"Peak memory of the daemon, {10 * apps:,} apps", megabytes(at.daemon.process.pid), "MB")
