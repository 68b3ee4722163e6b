"""A first sync through a proxy that adds 30 ms a round trip, as to a cluster in another region."""

from collections.abc import Iterator

from benchmarks.first_sync import KUBECTL, deploy, kubectl_command, sync_command
from benchmarks.table import Row
from benchmarks.workload import workload

_DELAY = 0.030


def run(apps: int) -> Iterator[Row]:
    with workload(apps) as load:
        ours, kubectl = deploy(load, sync_command(load), _DELAY), deploy(load, kubectl_command(load), _DELAY)
    yield Row(
        f"First sync of {len(load.objects):,} objects, 30 ms away",
        ours.seconds,
        "s",
        KUBECTL,
        kubectl.seconds,
    )
