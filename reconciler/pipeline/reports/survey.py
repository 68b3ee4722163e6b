"""The one provider of rows. It rebuilds only those of deliveries that have changed."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import islice
from operator import is_
from typing import NamedTuple

from reconciler.api.config import Ref
from reconciler.api.kinds import Key
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.member import Member
from reconciler.pipeline.reports.rows import ClusterRows, Held, Row, Sheet, paced
from reconciler.pipeline.reports.targets import Target, targets_of
from reconciler.pipeline.repository import Repository

_LISTED_OBJECTS = 100
_plain_row = lru_cache(maxsize=16384)(Row)


class _Kept(NamedTuple):
    sources: list[object]  # Immutable, so that identity tells whether they have changed.
    words: list[object]
    sheet: Sheet


class Survey:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._kept: dict[Ref, dict[str, _Kept]] = {}
        # Clusters that other processes look after.
        self.elsewhere: Callable[[], Iterable[ClusterRows]] = tuple

    async def clusters(self) -> list[ClusterRows]:
        """The whole fleet."""
        found = {cluster.ref: cluster for cluster in self.elsewhere()}
        return list((found | {cluster.ref: cluster for cluster in await self.local()}).values())

    async def local(self) -> list[ClusterRows]:
        members = self._engine.members
        self._kept = {ref: kept for ref, kept in self._kept.items() if ref in members}
        return [self.of(member) async for member in paced(list(members.values()))]

    def of(self, member: Member) -> ClusterRows:
        cluster, error = member.cluster, member.error
        before = self._kept.get(cluster.ref, {})
        kept = self._kept[cluster.ref] = {
            label: _refreshed(before.get(label), repository, member)
            for label, repository in member.repositories.items()
        }
        return ClusterRows(
            workspace=cluster.workspace,
            name=cluster.name,
            labels=cluster.metadata.labels,
            reachable=member.connected and error is None,
            offline=cluster.ref in member.rollouts.offline,
            error=str(error or ""),
            sheets=tuple(each.sheet for each in kept.values()),
        )


def _refreshed(kept: _Kept | None, repository: Repository, member: Member) -> _Kept:
    identity, error = repository.identity, member.error
    sources: list[object] = [repository.revision]
    words: list[object] = [error and (str(error), member.offline)]
    if delivery := member.deliveries.get(identity.label):
        tenant = delivery.tenant
        sources += [tenant.ledger, delivery.error, *[run.report for run in tenant.runs.values()]]
        unknown = tenant.desired.unknown if tenant.desired else {}
        words += [delivery.admission.withheld(name, u.withheld) for name, u in unknown.items() if u.withheld]
    if (
        kept
        and kept.words == words
        and len(kept.sources) == len(sources)
        and all(map(is_, kept.sources, sources))
    ):
        return kept
    rows = tuple(map(row_of, targets_of(repository, member)))
    return _Kept(sources, words, Sheet(identity.label, identity.workspace, identity.name, rows))


def row_of(target: Target) -> Row:
    _, _, bundle, state, commit, message, report, released = target
    row = _plain_row(bundle, state, commit, message, released, report.degraded)
    if not (report.modified or report.removing or report.non_ready or report.held):
        return row
    leaving = {request.key: request.reason for request in report.held if request.action == "delete"}
    return row._replace(
        modified=_listed({**report.modified, **report.removing, **leaving}),
        non_ready=_listed(report.non_ready),
        held=tuple(Held(target.request_id(r), r.action, r.key, r.reason) for r in report.held),
    )


def _listed(messages: Mapping[Key, str]) -> tuple[tuple[Key, str], ...]:
    return tuple(islice(messages.items(), _LISTED_OBJECTS))
