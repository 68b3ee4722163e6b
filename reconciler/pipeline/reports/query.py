"""Which targets, rollouts and events a request asks about."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache

from reconciler.api.data import Object
from reconciler.pipeline.reports.rows import ClusterRows, Row, Sheet


class Query:
    """Each argument holds names or patterns, without regard to case. None of a sort means all."""

    def __init__(
        self,
        *,
        bundle: Sequence[str] = (),
        cluster: Sequence[str] = (),
        repo: Sequence[str] = (),
        state: Sequence[str] = (),
        held: bool = False,
    ) -> None:
        self._bundle, self._cluster, self._repo, self._state = map(_matcher, (bundle, cluster, repo, state))
        self._held, self._every_row = held, not (bundle or state or held)

    def names(self, cluster: ClusterRows) -> bool:
        return self._cluster(cluster.name) or self._cluster("/".join(cluster.ref))

    def sheets(self, cluster: ClusterRows) -> Iterator[Sheet]:
        """With only the rows that are asked for."""
        for sheet in cluster.sheets if self.names(cluster) else ():
            if self._repo(sheet.repo):
                yield sheet if self._every_row else sheet._replace(rows=tuple(filter(self._fits, sheet.rows)))

    def entries(self, entries: Iterable[Object]) -> list[Object]:
        """An entry that says nothing about a filter's subject passes it."""
        return [
            entry
            for entry in entries
            if (not entry.get("bundle") or self._bundle(entry["bundle"]))
            and (not entry["repo"] or self._repo(entry["repo"]))
            and (not entry.get("clusters") or any(map(self._cluster, entry["clusters"])) or _abridged(entry))
        ]

    def _fits(self, row: Row) -> bool:
        return self._bundle(row.bundle) and self._state(row.state) and bool(row.held or not self._held)


def _abridged(entry: Object) -> bool:
    """Whether it concerns more clusters than it names."""
    return bool(entry.get("count", 0) > len(entry["clusters"]))


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    @cache
    def matches(name: str) -> bool:
        return not patterns or name in patterns or any(fnmatchcase(name.lower(), p.lower()) for p in patterns)

    return matches
