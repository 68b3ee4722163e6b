"""Coordinates staged bundles. Clusters report their standing, and are granted releases in return."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from reconciler.api.config import Ref
from reconciler.api.decisions import Subject
from reconciler.api.rollout import Strategy
from reconciler.pipeline.decisions import ROLLBACK, Decisions, cluster_name
from reconciler.pipeline.history import History
from reconciler.pipeline.repository import Repository
from reconciler.pipeline.revision import Revision
from reconciler.pipeline.rollout import queries
from reconciler.pipeline.rollout.campaign import IN_FLIGHT, SOAK, Answer, Campaign
from reconciler.plan.board import ABSENT, Standing
from reconciler.plan.partitions import DEFAULT_STRATEGY, Layout, Stage, lay_out
from reconciler.runtime.tasks import Tasks
from reconciler.runtime.worker import Worker

log = logging.getLogger(__name__)

KNOWN = "known"  # Set for a repository once every cluster has had the chance to restore lost decisions.
_PERHAPS_RELEASED = Standing("?", "?", offline=True)
_LONGEST_REST_SECONDS = 0.05


@dataclass(slots=True, kw_only=True)
class _Repo:
    campaigns: dict[str, Campaign] = field(default_factory=dict)
    tokens: dict[Ref, str] = field(default_factory=dict)  # The revision that each cluster last reported on.
    departing: dict[str, Strategy] = field(default_factory=dict)  # As the ledgers recorded them.
    shaped_for: dict[str, object] = field(default_factory=dict)


class Rollouts:
    def __init__(
        self,
        decisions: Decisions,
        history: History,
        tasks: Tasks,
        activity: Callable[[int], None],
        *,
        repositories: Callable[[], Mapping[str, Repository]],
        granted: Callable[[str, Ref], None],
        leads: Callable[[], bool] = lambda: True,
    ) -> None:
        self.decisions, self.history = decisions, history
        self._tasks, self._activity = tasks, activity
        self._repositories, self._granted, self._leads = repositories, granted, leads
        self.offline: set[Ref] = set()
        self.excluded = frozenset[Ref]()  # Clusters that will never report, such as under `--cluster`.
        self._repos: dict[str, _Repo] = {}
        self._dirty: set[Campaign] = set()
        self._asking: set[tuple[Campaign, str]] = set()
        self._worker = Worker("rollouts", self._sweep, tasks, activity)
        decisions.listeners.append(self._decided)

    def campaigns(self) -> list[Campaign]:
        return [campaign for repo in self._repos.values() for campaign in repo.campaigns.values()]

    def campaign(self, repo: str, bundle: str) -> Campaign | None:
        return self._repos[repo].campaigns.get(bundle) if repo in self._repos else None

    def grant(self, repo: str, bundle: str, cluster: Ref) -> str | None:
        return campaign.grants.get(cluster) if (campaign := self.campaign(repo, bundle)) else None

    def reason(self, repo: str, bundle: str, cluster: Ref) -> str:
        return campaign.reason(cluster) if (campaign := self.campaign(repo, bundle)) else "its turn is coming"

    def report(
        self,
        repo: str,
        cluster: Ref,
        token: str,
        standings: Mapping[str, Standing],
        departing: Mapping[str, Strategy],
    ) -> None:
        """All of a cluster's staged bundles, as of one revision."""
        state = self._repos.setdefault(repo, _Repo())
        state.tokens[cluster] = token
        state.departing.update(departing)
        for bundle, standing in standings.items():
            if bundle not in state.campaigns:
                state.campaigns[bundle] = Campaign(
                    repo=repo, bundle=bundle, decisions=self.decisions, ask=self._ask, leads=self._leads
                )
            self._put(repo, cluster, bundle, standing)
        for bundle in state.campaigns.keys() - standings.keys():
            if cluster in (campaign := state.campaigns[bundle]).board.standings:
                campaign.board.remove(cluster)
                campaign.grants.pop(cluster, None)
                self._touch(campaign, reshaped=True)

    def update(self, repo: str, cluster: Ref, bundle: str, standing: Standing) -> None:
        self._put(repo, cluster, bundle, standing)

    def stirred(self, cluster: Ref) -> None:
        """Anything about the cluster may have changed. Only other processes need to be told."""

    def elsewhere(self, repo: str, bundle: str) -> dict[Ref, Standing]:
        """Of clusters that other processes serve, even if the bundle is not staged."""
        return {}

    def _put(self, repo: str, cluster: Ref, bundle: str, standing: Standing) -> None:
        if (campaign := self.campaign(repo, bundle)) is None:
            return
        before = campaign.board.standings.get(cluster)
        if not self._is_current(repo, cluster):
            standing = standing._replace(staged=None)
        if standing.offline != (cluster in self.offline):
            standing = standing._replace(offline=not standing.offline)
        if standing == before and cluster not in campaign.grants:
            return
        campaign.put(cluster, standing)
        if campaign.board.standings[cluster] != before:
            self._touch(
                campaign, reshaped=before is None or (standing.staged == ABSENT and before.staged != ABSENT)
            )

    def set_offline(self, cluster: Ref, offline: bool) -> None:
        (self.offline.add if offline else self.offline.discard)(cluster)
        self.reconsider()

    def reconsider(self) -> None:
        for campaign in self.campaigns():
            self._touch(campaign, reshaped=True)

    def all_tried(self, repo: str, commit: str) -> None:
        """Every ledger that can be read has been. Without a record, the others may hold anything."""
        if not self.decisions.get(Subject(KNOWN, repo)):
            for cluster in self.offline:
                self.decisions.set(Subject(IN_FLIGHT, repo, cluster=cluster_name(cluster)), commit)
            self.decisions.set(Subject(KNOWN, repo), True)
            self.reconsider()

    def revised(self, repo: str) -> None:
        """What clusters have staged is unknown until they report on the new revision."""
        for campaign in self._repos[repo].campaigns.values() if repo in self._repos else ():
            for cluster, standing in list(campaign.board.standings.items()):
                if standing.staged is not None and not self._is_current(repo, cluster):
                    campaign.board.put(cluster, standing._replace(staged=None))
            self._touch(campaign, reshaped=True)

    def roll_back(self, repo: str, bundle: str, standings: Mapping[Ref, Standing], why: str) -> list[Ref]:
        """Undoes the newest change, and holds it back from clusters yet to take it. Returns those that had it."""
        repository = self._repositories()[repo]
        taken = {cluster: s for cluster, s in standings.items() if s.current and s.released}
        newest = max(taken.values(), key=lambda standing: standing.released_at, default=None)
        if newest is None or repository.revision is None:
            return []
        undone = [c for c, s in taken.items() if s.commit == newest.commit or s.released == newest.released]
        waiting = standings.keys() - taken.keys()
        if campaign := self.campaign(repo, bundle):  # A decision would be a write to production's ledgers.
            waiting -= campaign.shielded(waiting | {c for c in undone if standings[c].undoable})
        for cluster in {*undone, *waiting}:
            standing = standings[cluster]
            verb = "stopped" if cluster in taken and not standing.undoable else "rolled back"
            decision = {
                "undo": standing.released if cluster in taken else "",
                "input": standing.input if standing.staged else "",
                "commit": repository.revision.snapshot.commit,
                "reason": f"commit {newest.commit[:10]} was {verb} {why}; a newer commit lifts this",
            }
            self.decisions.set(Subject(ROLLBACK, repo, bundle, cluster_name(cluster)), decision)
        log.warning("bundle %s: commit %s is rolled back %s", bundle, newest.commit[:10], why)
        self.history.add("rolled back", repository.identity.name, bundle, commit=newest.commit, message=why)
        return [cluster for cluster in undone if standings[cluster].undoable]

    def _is_current(self, repo: str, cluster: Ref) -> bool:
        repository = self._repositories().get(repo)
        return repository is not None and self._repos[repo].tokens.get(cluster) == repository.token

    def _decided(self, subject: Subject) -> None:
        if subject.kind not in (IN_FLIGHT, SOAK) and (
            campaign := self.campaign(subject.repo, subject.bundle)
        ):
            self._touch(campaign)

    def _touch(self, campaign: Campaign, *, reshaped: bool = False) -> None:
        if reshaped:
            self._repos[campaign.repo].shaped_for.pop(campaign.bundle, None)
        self._dirty.add(campaign)
        self._worker.wake()

    async def _sweep(self) -> float:
        """Grants are announced together, so that a cluster records them in one write."""
        started, now = time.monotonic(), time.time()
        due = self._dirty | {campaign for campaign in self.campaigns() if campaign.wake_at <= now}
        self._dirty = set()
        self._announce([(campaign, cluster) for campaign in due for cluster in self._advance(campaign)])
        await asyncio.sleep(min(_LONGEST_REST_SECONDS, 4 * (time.monotonic() - started)))
        return time.monotonic() + min((c.wake_at for c in self.campaigns()), default=math.inf) - time.time()

    def _announce(self, granted: list[tuple[Campaign, Ref]]) -> None:
        for campaign, cluster in granted:
            if campaign.budgeted and (revision := self._repositories()[campaign.repo].revision):
                self.decisions.set(campaign.subject(IN_FLIGHT, cluster), revision.snapshot.commit)
        for repo, cluster in {(campaign.repo, cluster) for campaign, cluster in granted}:
            self._granted(repo, cluster)

    def _advance(self, campaign: Campaign) -> Iterable[Ref]:
        repository, state = self._repositories().get(campaign.repo), self._repos[campaign.repo]
        if state.campaigns.get(campaign.bundle) is not campaign:
            return ()
        if repository is None or repository.revision is None:
            del state.campaigns[campaign.bundle]
            return ()
        revision = repository.revision
        if campaign.layout is None or state.shaped_for.get(campaign.bundle) is not revision:
            campaign.layout = self._shape(campaign, revision, state)
            state.shaped_for[campaign.bundle] = revision
        if campaign.board.standings.keys().isdisjoint(state.tokens.keys()):
            del state.campaigns[campaign.bundle]
            state.departing.pop(campaign.bundle, None)
            return ()
        releases = campaign.advance(campaign.layout, time.time())
        had_given_up, campaign.given_up = campaign.given_up, bool(campaign.overdue) and self._leads()
        if campaign.given_up and not had_given_up:
            self._give_up(campaign, repository)
        if releases:
            self._touch(campaign)  # `maxNew` may have held some back.
        return releases

    def _give_up(self, campaign: Campaign, repository: Repository) -> None:
        if campaign.layout and campaign.layout.strategy.auto_rollback:
            undecided = any(
                not s.frozen for s in campaign.board.standings.values() if s.current and not s.proven
            )
            if undecided or "query" in campaign.overdue:
                self.roll_back(
                    campaign.repo, campaign.bundle, campaign.board.standings, f"because {campaign.overdue}"
                )
        else:
            log.error("bundle %s: the rollout has stopped, because %s", campaign.bundle, campaign.overdue)
            self.history.add("stopped", repository.identity.name, campaign.bundle, message=campaign.overdue)

    def _shape(self, campaign: Campaign, revision: Revision, state: _Repo) -> Layout:
        """Gives each member that has not reported a place on the board, and cuts the members into stages."""
        board, bundle = campaign.board, revision.scan.bundles.get(campaign.bundle)
        strategy = (
            bundle.spec.rollout_strategy if bundle else state.departing.get(campaign.bundle)
        ) or DEFAULT_STRATEGY
        clusters = revision.workspace.clusters.keys()
        members = set[Ref]().union(*(placed for _, placed in revision.placed.get(campaign.bundle, ())))
        members |= board.standings.keys() & state.tokens.keys() & clusters
        if any(standing.staged == ABSENT for standing in board.standings.values()):
            members |= clusters - state.tokens.keys()  # It may be on any cluster that has not been read.
        if not strategy.partitions:
            members -= self.excluded
        for cluster in board.standings.keys() - members:
            board.remove(cluster)
        for cluster in members - (board.standings.keys() & state.tokens.keys()):
            board.put(cluster, self._unread(campaign, cluster, revision))
        if (
            campaign.layout
            and campaign.layout.strategy is strategy
            and campaign.layout.members == members
            and not strategy.partitions
        ):
            return campaign.layout
        return lay_out(strategy, frozenset(members), revision.workspace.matching)

    def _unread(self, campaign: Campaign, cluster: Ref, revision: Revision) -> Standing:
        """One that went offline before we could ask keeps a slot if it may have taken the release."""
        offline, subject = (
            cluster in self.offline or cluster in self.excluded,
            campaign.subject(IN_FLIGHT, cluster),
        )
        doubts = (self.decisions.get(subject), self.decisions.get(subject._replace(bundle="")))
        return (
            _PERHAPS_RELEASED if offline and revision.snapshot.commit in doubts else Standing(offline=offline)
        )

    def _ask(self, campaign: Campaign, stage: Stage) -> None:
        access, asked_at = self._repositories()[campaign.repo].access, time.time()

        async def ask() -> None:
            try:
                objection = await queries.objection(
                    stage.rules.query, access.repo.spec.prometheus, access.secrets
                )
            finally:
                self._asking.discard((campaign, stage.name))
            campaign.answers[stage.name] = Answer(objection, asked_at)
            self._touch(campaign)

        if (campaign, stage.name) not in self._asking:
            self._asking.add((campaign, stage.name))
            self._tasks.start(ask(), f"query for {campaign.bundle}")
