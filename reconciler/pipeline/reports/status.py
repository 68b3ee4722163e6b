"""The answer to `status`, built from rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache

import orjson

from reconciler.api.data import Object
from reconciler.pipeline.commands.operations import awaiting_approval
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.reports.placement_status import describe_placements
from reconciler.pipeline.reports.query import Query
from reconciler.pipeline.reports.rows import ClusterRows, Row, Sheet
from reconciler.pipeline.reports.survey import Survey
from reconciler.pipeline.reports.tally import Tally, count_states
from reconciler.pipeline.repository import Repository

_BRIEF_FROM, _MOST_IN_BRIEF = 300, 1000


class Status:
    """Takes one cluster at a time, so that its caller can do other work in between."""

    def __init__(self, engine: Engine, query: Query) -> None:
        self._engine, self._query = engine, query
        self.tally = Tally(engine)
        self.counts = Counter[str]()
        self.chosen: list[tuple[ClusterRows, Sheet]] = []
        self._clusters: list[ClusterRows] = []
        self._omitted = 0

    def add(self, cluster: ClusterRows) -> None:
        self.tally.add(cluster)
        if self._query.names(cluster):
            self._clusters.append(cluster)
        for sheet in self._query.sheets(cluster):
            self.chosen.append((cluster, sheet))
            self.counts.update(count_states(sheet))

    def abridge(self) -> Iterator[None]:
        """Keeps what needs attention, if there is too much to read. Yields between clusters."""
        if self.counts.total() <= _BRIEF_FROM:
            return
        room = _MOST_IN_BRIEF
        for number, (cluster, sheet) in enumerate(self.chosen):
            kept = tuple(row for row in sheet.rows if row.held or (room > 0 and row.state != "Ready"))
            room -= len(kept)
            self._omitted += len(sheet.rows) - len(kept)
            self.chosen[number] = cluster, sheet._replace(rows=kept)
            yield
        self._clusters = [cluster for cluster in self._clusters if cluster.error]

    def encoded_targets(self) -> Iterator[bytes]:
        """The inside of a JSON array, in pieces. Each distinct row is encoded once."""
        comma = b""
        for cluster, sheet in self.chosen:
            if sheet.rows:
                opening = orjson.dumps(cluster.place(sheet))[:-1] + b","
                yield comma + opening + (b"," + opening).join(map(_closing, sheet.rows))
                comma = b","

    def surroundings(self, config_error: str) -> Object:
        """Everything but the targets and the rollouts."""
        engine = self._engine
        return {
            "counts": dict(self.counts),
            "omitted": self._omitted,
            "summaries": self.tally.summaries(),
            "approvals": self._query.entries(approvals(engine)),
            "placements": describe_placements(engine),
            "repos": repos(engine),
            "clusters": [describe_cluster(cluster) for cluster in self._clusters],
            "configError": config_error,
        }


def describe(engine: Engine) -> Object:
    """All at once, for a command that has nothing else to do."""
    status, survey = Status(engine, Query()), Survey(engine)
    for member in engine.members.values():
        status.add(survey.of(member))
    found = [cluster.place(sheet) | row.described() for cluster, sheet in status.chosen for row in sheet.rows]
    return {"targets": found, "rollouts": list(status.tally.rollouts())} | status.surroundings("")


def approvals(engine: Engine) -> list[Object]:
    return [description for description, _, _ in awaiting_approval(engine)]


def repos(engine: Engine) -> Sequence[Object]:
    return [_describe_repo(repository) for repository in engine.repositories.values()]


def describe_cluster(cluster: ClusterRows) -> Object:
    return {
        key: getattr(cluster, key) for key in ("name", "workspace", "labels", "reachable", "offline", "error")
    }


@lru_cache(maxsize=4096)
def _closing(row: Row) -> bytes:
    return orjson.dumps(row.described())[1:]


def _describe_repo(repository: Repository) -> Object:
    identity, revision = repository.identity, repository.revision
    return {
        "name": identity.name,
        "workspace": identity.workspace,
        "id": identity.label,
        "url": identity.url,
        "commit": revision.snapshot.commit if revision else "",
        "error": "\n".join(repository.problems()),
        "warnings": list(revision.scan.warnings) if revision else [],
    }
