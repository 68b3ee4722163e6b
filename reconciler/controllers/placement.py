"""PlacementController: answers the scheduling requests of each revision, and records the decisions."""

import asyncio
import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

from reconciler.api.config import Ref
from reconciler.api.errors import ReconcilerError
from reconciler.api.placement import Failover
from reconciler.config.current import Config
from reconciler.kube.client import Client
from reconciler.kube.credentials import Credentials
from reconciler.placement.bindings import STAGES, Binding, RequestKey, succeeding
from reconciler.placement.capacity import Capacity, read_capacity
from reconciler.placement.division import Workload
from reconciler.placement.scheduler import Scheduler, Unknowable
from reconciler.releases.overrides import workloads
from reconciler.releases.revision import Revision, Trouble
from reconciler.rollout.targets import ABSENT
from reconciler.runtime import clock
from reconciler.runtime.single_flight import SingleFlight
from reconciler.runtime.tasks import together
from reconciler.runtime.workers import to_worker_thread
from reconciler.runtime.workqueue import Controller, Requeue
from reconciler.state.deployments import RepoSync, Status
from reconciler.state.stores import Repository, Scheduled, Stores

log = logging.getLogger(__name__)

_ASK_SECONDS = 60  # Between questions to advisors, while nothing else changes.
_RETRY_SECONDS = 5
_CAPACITY_SECONDS = 30  # A reading is reused for this long, and may take no longer.


class PlacementController(Controller):
    """Writes PLACEMENT decisions, and each Repository's `troubles`. Its key is a Repository.

    Only the leader decides. A new revision, a cluster's reachability, the health of a new copy and a timer wake
    it. It never moves a bundle itself: the SourceController makes a new revision from the recorded decisions.
    """

    def __init__(self, stores: Stores) -> None:
        super().__init__(stores.activity)
        self._stores = stores
        # For each request, this has the inputs that it was answered for, and until when the answer holds.
        self._asked: dict[tuple[str, RequestKey], tuple[object, float]] = {}
        self._restored: set[str] = set()
        self._offline_since: dict[Ref, float] = {}
        self._capacities = SingleFlight[Capacity](_CAPACITY_SECONDS)
        self._queue = self.new_queue("placement controller", self._reconcile)
        self.watch(stores.revised, lambda repo, _: self._enqueue(repo))
        self.watch(stores.polled, self._enqueue)
        self.watch(stores.config_changed, self._configured)
        self.watch(stores.role_changed, self._enqueue_all)
        self.watch(stores.rollouts.fleet_changed, self._enqueue_all)
        self.watch(stores.syncs.status_changed, self._status_changed)

    async def aclose(self) -> None:
        await super().aclose()
        await self._capacities.close()

    def _enqueue(self, repo: Repository) -> None:
        if repo.troubles or (repo.revision and repo.revision.requests):
            self._queue.add(repo)

    def _configured(self, _: Config) -> None:
        self._asked = {key: asked for key, asked in self._asked.items() if key[0] in self._stores.repos}
        self._enqueue_all()

    def _enqueue_all(self) -> None:
        for repo in self._stores.repos.values():
            self._enqueue(repo)

    def _status_changed(self, sync: RepoSync, name: str, before: Status) -> None:
        repo = self._stores.repos.get(sync.label)
        became_ready = sync.deployments[name].status.ready and not before.ready
        if (
            became_ready
            and repo
            and repo.revision
            and any(each.leaving for each in repo.revision.answers.values())
        ):
            self._queue.add(repo)

    async def _reconcile(self, repo: Repository) -> Requeue | None:
        stores = self._stores
        revision = repo.revision
        if revision is None or stores.repos.get(repo.label) is not repo:
            return None
        self._forget_other_requests(repo, revision)
        if not (stores.role.leads() and self._are_ledgers_read(repo, revision)):
            return None
        now = clock.now()
        self._offline_since = {ref: self._offline_since.get(ref, now) for ref in stores.rollouts.offline}
        fleet = _Fleet(stores, repo, revision, self._offline_since, self._capacities)
        due = [math.inf]
        # Each stage narrows the next, so a decision ends the pass. The revision that follows begins another.
        for stage in STAGES:
            if not _is_current(repo, revision):
                return None
            keys = [key for key in revision.requests if key.stage == stage]
            due += await together(self._consider(repo, revision, key, fleet) for key in keys)
        return Requeue(at=min(due))

    def _forget_other_requests(self, repo: Repository, revision: Revision) -> None:
        for key in (repo.troubles.keys() | repo.scheduled.keys()) - revision.requests.keys():
            repo.scheduled.pop(key, None)
            self._asked.pop((repo.label, key), None)
            self._set_trouble(repo, key, None)

    def _are_ledgers_read(self, repo: Repository, revision: Revision) -> bool:
        """The ledgers know what a lost record held, and where bundles run that were never decided on."""
        if repo.label not in self._restored and revision.requests:
            clusters = {
                binding.cluster for request in revision.requests.values() for binding in request.allowed
            }
            if self._stores.rollouts.unheard.isdisjoint(clusters):
                self._restored.add(repo.label)
        return repo.label in self._restored

    async def _consider(
        self, repo: Repository, revision: Revision, key: RequestKey, fleet: "_Fleet"
    ) -> float:
        """Answers a request if its inputs have changed. Returns when it is to be considered again."""
        config = self._stores.config
        last = revision.answers.get(key)
        scheduler = Scheduler(
            fleet=fleet,
            config=config.documents,
            deployers=config.deployers,
            repo=revision.access.repo,
            bundles=revision.scan.bundles,
            scan_is_complete=not (revision.scan.failures or revision.scan.errors),
            key=key,
            request=revision.requests[key],
            recorded=last,
        )
        offline = set(fleet.offline_since)
        failed = {ref for ref in offline if fleet.has_failed(scheduler.failover, ref, True)}
        replaced = bool(last and last.leaving) and fleet.is_ready(scheduler.request.bundles)
        unread = not self._stores.rollouts.unheard.isdisjoint(revision.workspace.clusters)
        inputs = revision, config, offline, failed, replaced, unread
        asked_with, due = self._asked.get((repo.label, key), (None, 0))
        if inputs != asked_with or clock.now() >= due:
            succeeded = await self._schedule(repo, revision, scheduler, offline, replaced=replaced)
            due = clock.now() + (_ASK_SECONDS if succeeded else _RETRY_SECONDS)
            self._asked[repo.label, key] = inputs, due
        if failover := scheduler.failover:
            return min([due, *(fleet.offline_since[ref] + failover.after for ref in offline - failed)])
        return due

    async def _schedule(
        self, repo: Repository, revision: Revision, scheduler: Scheduler, offline: Set[Ref], *, replaced: bool
    ) -> bool:
        stores = self._stores
        key = scheduler.key
        last = scheduler.recorded
        try:
            before, new, result = await scheduler.answer()
        except ReconcilerError as error:
            trouble = Trouble(
                f"{key}: {error}" + ("; the last decision stands" if last else ""),
                isinstance(error, Unknowable),
            )
            if last and trouble.unknowable:
                log.warning("%s", trouble.message)
            else:
                self._set_trouble(repo, key, trouble)
            return False
        subject = key.subject(repo.label)
        is_recorded = stores.decisions.get(subject) == (last and last.stored())
        if not (stores.role.leads() and _is_read_as_configured(repo, revision) and is_recorded):
            return False
        repo.scheduled[key] = Scheduled(result, revision.commit, clock.timestamp())
        self._set_trouble(repo, key, None)
        if key.stage != "spared":
            new = succeeding(before, new, offline=offline, replaced=replaced)
            new = replace(
                new, leaving=frozenset(b for b in new.leaving if b.cluster in scheduler.config.clusters)
            )
        if new != last:
            stores.decisions.set(subject, replace(new, commit=revision.commit).stored())
            if not stores.role.contacts_clusters and last is None and key.stage != "shares":
                log.warning("%s is decided without knowing where its bundles run now", key)
        return True

    def _set_trouble(self, repo: Repository, key: RequestKey, trouble: Trouble | None) -> None:
        if trouble == repo.troubles.get(key):
            return
        if trouble:
            repo.troubles[key] = trouble
        else:
            del repo.troubles[key]
        self._stores.troubles_changed.emit(repo)


def _is_read_as_configured(repo: Repository, revision: Revision) -> bool:
    config = repo.config
    return (
        revision is repo.revision
        and revision.access is config.access
        and revision.workspace is config.workspace
    )


def _is_current(repo: Repository, revision: Revision) -> bool:
    return _is_read_as_configured(repo, revision) and not repo.outdated


@dataclass(frozen=True, slots=True)
class _Fleet:
    """The scheduler's view of the stores. It covers the clusters of other processes as well as this one's."""

    stores: Stores
    repo: Repository
    revision: Revision
    offline_since: Mapping[Ref, float]
    readings: SingleFlight[Capacity]

    @property
    def is_contacted(self) -> bool:
        return self.stores.role.contacts_clusters

    def present(self, cluster: Ref) -> Set[str] | None:
        if sync := self.repo.syncs.get(cluster):
            return {name for name, entry in sync.ledger.entries.items() if entry.release}
        report = self.stores.rollouts.remote.get(cluster, {}).get(self.repo.label)
        return (
            {name for name, target in report.targets.items() if target.released != ABSENT} if report else None
        )

    def has_left(self, bundle: str) -> bool:
        return self.revision.has_left(bundle)

    def has_failed(self, failover: Failover | None, cluster: Ref, incumbent: bool) -> bool:
        if failover is None or cluster not in self.offline_since:
            return False
        return not incumbent or clock.now() - self.offline_since[cluster] >= failover.after

    def is_ready(self, bundles: Iterable[str]) -> bool:
        """Returns whether every copy that the revision wants of these bundles is healthy, and there is one."""
        copies = [
            (v.bundle.name, ref) for name in bundles for v, refs in self.revision.copies(name) for ref in refs
        ]
        for name, cluster in copies:
            target = self.stores.target(self.repo, name, cluster)
            if cluster in self.offline_since or not (
                target and target.staged and target.current and target.available
            ):
                return False
        return bool(copies)

    async def capacities(self, clusters: Collection[Ref]) -> dict[Ref, Capacity]:
        if not self.stores.config.excluded.isdisjoint(clusters):
            raise Unknowable("it depends on the capacity of clusters that are not contacted")
        found = await together(map(self._capacity, clusters))
        known = {ref: each for ref, each in zip(clusters, found, strict=True) if isinstance(each, Capacity)}
        if found and not known:
            raise ReconcilerError(f"the nodes and Pods of no cluster can be read: {found[0]}")
        return known

    async def _capacity(self, ref: Ref) -> Capacity | str:
        cluster = self.stores.clusters.get(ref)
        if cluster and cluster.error:
            return str(cluster.error)
        if ref not in self.stores.config.addresses or (cluster is None and ref in self.offline_since):
            return f"{ref[1]} is offline or in pull mode"
        try:
            return await self.readings.get(ref, partial(self._read_capacity, ref))
        except (ReconcilerError, TimeoutError) as error:
            return str(error) or "it took too long"

    async def _read_capacity(self, ref: Ref) -> Capacity:
        """The leader has every shard's credentials, so it asks their clusters itself."""
        async with asyncio.timeout(_CAPACITY_SECONDS):
            if cluster := self.stores.clusters.get(ref):
                return await read_capacity(cluster.kube.client)
            client = Client(Credentials(self.stores.config.addresses[ref]), concurrency=2)
            try:
                return await read_capacity(client)
            finally:
                await client.close()

    async def workloads(self, bundle: str, bindings: Sequence[Binding]) -> list[Workload]:
        """Renders for the first cluster that is reachable. Each other one checks that its totals agree."""
        clusters = self.stores.clusters
        reachable = (b for b in bindings if b.cluster in self.repo.syncs and not clusters[b.cluster].error)
        if binding := next(reachable, None):
            resolver = clusters[binding.cluster].resolver
        else:
            binding = bindings[0]
            resolver = self.stores.resolver(self.stores.config.documents.clusters[binding.cluster])
        variant = next(v for v, refs in self.revision.targeted[bundle] if binding.cluster in refs)
        release = (
            await resolver.entry(self.revision, replace(variant, base=variant, binding=binding), None)
        ).release
        assert release
        return await to_worker_thread(lambda: list(workloads(release, resolver.interpreters)))
