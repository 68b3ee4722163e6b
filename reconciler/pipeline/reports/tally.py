"""Counts the states of targets by repository, bundle, cluster, group and partition."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import attrgetter

from reconciler.api.config import Ref
from reconciler.api.data import Object
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.reports.rows import ClusterRows, Row, Sheet
from reconciler.pipeline.rollout.campaign import Campaign
from reconciler.plan.summary import summarise

_Counts = defaultdict[str, Counter[str]]


def count_states(sheet: Sheet) -> Counter[str]:
    return Counter(map(attrgetter("state"), sheet.rows))


class Tally:
    """Clusters with equal rows are counted together, since most of a fleet is alike."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._alike: defaultdict[Sheet, set[Ref]] = defaultdict(set)
        self._on_cluster: defaultdict[Ref, Counter[str]] = defaultdict(Counter)
        self._rows: defaultdict[tuple[str, str], list[tuple[Row, set[Ref]]]] = defaultdict(list)

    def add(self, cluster: ClusterRows) -> None:
        for sheet in (sheet for sheet in cluster.sheets if sheet.rows):
            clusters = self._alike[sheet]
            for row in () if clusters else sheet.rows:
                self._rows[sheet.label, row.bundle].append((row, clusters))
            clusters.add(cluster.ref)
            self._on_cluster[cluster.ref].update(count_states(sheet))

    def summaries(self) -> Object:
        by: dict[str, _Counts] = {
            level: defaultdict(Counter) for level in ("repos", "bundles", "clusters", "groups")
        }
        for sheet, clusters in self._alike.items():
            by["repos"][sheet.repo].update({s: n * len(clusters) for s, n in count_states(sheet).items()})
        for (_, bundle), rows in self._rows.items():
            counts = by["bundles"][bundle]
            for row, clusters in rows:
                counts[row.state] += len(clusters)
        for (_, name), counts in self._on_cluster.items():
            by["clusters"][name].update(counts)
        workspaces = {id(repo.workspace): repo.workspace for repo in self._engine.repositories.values()}
        groups = {(name, ref) for each in workspaces.values() for name, refs in each.groups() for ref in refs}
        for name, ref in groups:
            by["groups"][name].update(self._on_cluster.get(ref, {}))
        return {
            level: {name: _summary(counts) for name, counts in named.items()} for level, named in by.items()
        }

    def rollouts(self) -> Iterable[Object]:
        for campaign in self._engine.rollouts.campaigns():
            if campaign.layout and (repository := self._engine.repositories.get(campaign.repo)):
                yield {
                    "id": campaign.repo,
                    "repo": repository.identity.name,
                    "bundle": campaign.bundle,
                    "finished": not campaign.board.behind,
                    "message": campaign.overdue
                    or "; ".join(campaign.last.closed if campaign.board.pending else ()),
                    "partitions": self._partitions(campaign),
                }

    def _partitions(self, campaign: Campaign) -> list[Object]:
        assert campaign.layout
        in_state: defaultdict[str, set[Ref]] = defaultdict(set)
        for row, clusters in self._rows.get((campaign.repo, campaign.bundle), ()):
            in_state[row.state] |= clusters
        found = []
        for number, stage in enumerate(campaign.layout.stages):
            counts = Counter({state: len(stage.members & clusters) for state, clusters in in_state.items()})
            counts["Pending"] += len(stage.members) - counts.total()
            found.append(
                {
                    "name": stage.name,
                    "count": len(stage.members),
                    "maxUnavailable": stage.budget,
                    "unavailable": len(stage.members & campaign.board.down),
                    "upToDate": len(stage.members - campaign.board.behind),
                    "reached": number < campaign.last.reached,
                    "summary": _summary(counts),
                }
            )
        return found


def _summary(counts: Counter[str]) -> Object:
    return summarise(+counts)  # A Counter of a Counter is a copy, so the targets are not walked again.
