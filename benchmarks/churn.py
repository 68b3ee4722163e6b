"""Memory over a long run: an hour's worth of commits and drift, one of each every 3 s, with no pauses."""

import itertools
from collections.abc import Iterator

from benchmarks.meter import megabytes
from benchmarks.scene import scene
from benchmarks.table import Row


def run(apps: int) -> Iterator[Row]:
    rounds, memory = apps * 6 // 5, []
    with scene(max(1, apps // 4)) as at:
        for name in itertools.islice(itertools.cycle(at.load.names), rounds):
            at.commit(name)
            at.drift(name)
            memory.append(megabytes(at.daemon.process.pid, "VmRSS"))
    what = f"Memory after {rounds:,} commits and repairs on {len(at.load.names):,} apps"
    yield Row(what, memory[-1], "MB", "After half of them", memory[rounds // 2])
