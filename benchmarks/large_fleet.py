"""The fleet benchmark at four times the size, and with a tenth of the clusters hanging."""

from collections.abc import Iterator

from benchmarks.fleet import compare, hanging
from benchmarks.table import Row


def run(apps: int) -> Iterator[Row]:
    yield from compare(2 * apps)
    yield from hanging(max(10, 2 * apps))
