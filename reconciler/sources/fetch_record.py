"""Records which remote charts went into a bundle, and keeps a cached one from downgrading a cluster.

During an outage a range gives the version that it gave last, which need not be the newest: the cluster may have got a
later one from another replica, another machine's `sync`, or a pin that has since been reverted. So the ledger holds
the versions that a cluster runs, and an unconfirmed chart is deployed only where it is known to be no step back.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple

from reconciler.api.errors import TransientError


class Fetch(NamedTuple):
    chart: str  # Its name and address, without credentials.
    version: str  # Or the tag, commit or digest of a chart that is not chosen by version.
    outage: str  # Why the server could not confirm the version, or "" if it did or need not.


_record: ContextVar[list[Fetch]] = ContextVar("fetches")


@contextlib.contextmanager
def recording() -> Iterator[list[Fetch]]:
    """Yields a list, to which every chart that is fetched within the block is added."""
    token = _record.set([])
    try:
        yield _record.get()
    finally:
        _record.reset(token)


def note(fetch: Fetch) -> None:
    _record.get([]).append(fetch)


def versions_in(fetches: Iterable[Fetch]) -> dict[str, str]:
    """Returns what the ledger stores. A chart that is used in several versions has them all, a line each."""
    versions: dict[str, set[str]] = {}
    for fetch in fetches:
        versions.setdefault(fetch.chart, set()).add(fetch.version)
    return {chart: "\n".join(sorted(each)) for chart, each in versions.items()}


def refuse_downgrade(fetches: Iterable[Fetch], running: Mapping[str, str]) -> None:
    """Raises unless each unconfirmed chart is the one that the cluster is `running`, or a later version."""
    for fetch in fetches:
        versions = running.get(fetch.chart, "").splitlines()
        if not fetch.outage or fetch.version in versions:
            continue
        if not versions or not all(_is_later(fetch.version, version) for version in versions):
            runs = " and ".join(versions) or "an unknown version"
            raise TransientError(
                f"chart {fetch.chart}: {fetch.outage}; the cached copy ({fetch.version}) may be older than "
                f"what the cluster runs ({runs}), so nothing changes until the chart can be looked up"
            )


def _is_later(one: str, other: str) -> bool:
    from reconciler.sources import semver  # A sync of plain YAML does not need it.

    first = semver.parse(one)
    second = semver.parse(other)
    return first is not None and second is not None and first > second
