"""Rollouts among several processes. Clusters report through summaries, and use only grants that are published."""

import time
from collections.abc import Callable

from reconciler.api.config import Ref
from reconciler.api.rollout import Strategy
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.rollout.campaign import Campaign
from reconciler.pipeline.rollout.rollouts import Rollouts
from reconciler.plan.board import Standing
from reconciler.plan.partitions import DEFAULT_STRATEGY
from reconciler.sharding.grants import Grant, Grants
from reconciler.sharding.summary import Summary


class Relay(Rollouts):
    """The side that a process's own clusters see."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(
            engine.decisions,
            engine.history,
            engine.tasks,
            engine.activity,
            repositories=lambda: engine.repositories,
            granted=engine.deliver_again,
            leads=lambda: engine.leading,
        )
        self.published: Grants = {}
        self.declined: dict[Ref, set[str]] = {}  # For each cluster that is ready to use grants.
        self.on_stirred: Callable[[Ref], None] = lambda cluster: None

    def report(self, repo: str, cluster: Ref, *_: object) -> None:
        self.stirred(cluster)

    def update(self, repo: str, cluster: Ref, bundle: str, standing: Standing) -> None:
        self.stirred(cluster)

    def set_offline(self, cluster: Ref, offline: bool) -> None:
        super().set_offline(cluster, offline)
        self.stirred(cluster)

    def stirred(self, cluster: Ref) -> None:
        self.on_stirred(cluster)

    def grant(self, repo: str, bundle: str, cluster: Ref) -> str | None:
        grant, declined = self.published.get(cluster, {}).get((repo, bundle)), self.declined.get(cluster)
        return grant.release if grant and declined is not None and grant.id not in declined else None

    def receive(self, published: Grants) -> None:
        before, self.published = self.published, published
        for cluster in before.keys() | published.keys():
            if before.get(cluster) != published.get(cluster):
                self.offer_grants(cluster)
                self.stirred(cluster)

    def offer_grants(self, cluster: Ref) -> None:
        for repo in {repo for repo, _ in self.published.get(cluster, ())}:
            self._granted(repo, cluster)


class FleetRollouts(Relay):
    """Every replica works out every rollout from the summaries. Only the leader grants."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.summaries: dict[Ref, Summary] = {}
        self.open: Grants = {}  # The leader's include those that it has yet to publish.
        self.on_grants: Callable[[], None] = lambda: None

    def hear(self, cluster: Ref, *, offline: bool) -> None:
        """After a change to the cluster's summary, grants or reachability."""
        if offline != (cluster in self.offline):
            Rollouts.set_offline(self, cluster, offline)
        summary, grants = self.summaries.get(cluster), self.open.get(cluster, {})
        for key in [key for key, grant in grants.items() if not grant.is_open(summary)]:
            del grants[key]
            self.on_grants()
        for repo in summary.parts if summary else ():
            self._enter(repo, cluster)

    def set_offline(self, cluster: Ref, offline: bool) -> None:
        self.hear(cluster, offline=offline)
        self.stirred(cluster)

    def revised(self, repo: str) -> None:
        """Some will have reported on this revision before we had it."""
        for cluster, summary in self.summaries.items():
            if repo in summary.parts:
                self._enter(repo, cluster)
        super().revised(repo)

    def all_tried(self, repo: str, commit: str) -> None:
        """A shard knows that only of its own clusters."""

    def all_heard(self, repo: str, commit: str) -> None:
        super().all_tried(repo, commit)

    def elsewhere(self, repo: str, bundle: str) -> dict[Ref, Standing]:
        parts = ((cluster, summary.parts.get(repo)) for cluster, summary in self.summaries.items())
        return {
            cluster: part.standings[bundle] for cluster, part in parts if part and bundle in part.standings
        }

    def _enter(self, repo: str, cluster: Ref) -> None:
        repository, part = self._repositories().get(repo), self.summaries[cluster].parts[repo]
        if repository is None or cluster not in repository.workspace.clusters:
            return
        standings = {name: part.standings[name] for name in part.staged}
        for (label, bundle), grant in self.open.get(cluster, {}).items():
            if label == repo and bundle in standings:
                standings[bundle] = grant.spent_on(standings[bundle])
        departing = {name: Strategy.model_validate(each) for name, each in part.departing.items()}
        for name in departing if repository.workspace.clusters[cluster].spec.pull else ():
            # A strategy governs other clusters, so its word counts only where there is no other.
            layout = campaign.layout if (campaign := self.campaign(repo, name)) else None
            if layout and layout.strategy is not DEFAULT_STRATEGY:
                departing[name] = layout.strategy
        Rollouts.report(self, repo, cluster, part.token, standings, departing)

    def _announce(self, granted: list[tuple[Campaign, Ref]]) -> None:
        now = time.time()
        for campaign, cluster in granted:
            grant = Grant(now, campaign.repo, campaign.bundle, campaign.grants.pop(cluster), cluster)
            self.open.setdefault(cluster, {})[grant.repo, grant.bundle] = grant
            self.on_grants()
