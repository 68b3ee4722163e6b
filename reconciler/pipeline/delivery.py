"""Carries each revision of one repository to one cluster."""

import contextlib
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from reconciler.api.config import Schedule
from reconciler.api.data import digest
from reconciler.api.errors import ReconcilerError
from reconciler.api.ledger import Desired, Entry, Writer
from reconciler.converge.bundles.report import Report
from reconciler.converge.ledger.store import Superseded
from reconciler.converge.ledger.writer_lock import Contested, new_process_id, this_host
from reconciler.converge.site import Site
from reconciler.converge.tenant import Tenant
from reconciler.kube.errors import is_outage
from reconciler.pipeline.modes import Mode
from reconciler.pipeline.repository import Repository
from reconciler.pipeline.resolving.propagation import with_dependencies
from reconciler.pipeline.resolving.resolver import Resolver
from reconciler.pipeline.resolving.wishes import Wishes
from reconciler.pipeline.rollout.admission import CHECKING, Admission
from reconciler.pipeline.rollout.rollouts import Rollouts
from reconciler.plan.succession import HEALTHY
from reconciler.runtime import metrics
from reconciler.runtime.backoff import Backoff
from reconciler.runtime.worker import Worker

log = logging.getLogger(__name__)

# How long quick bundles wait for slow ones, so that a commit is usually one ledger write.
_PATIENCE_SECONDS = 1.0
_ATTEMPTS = 3
_MOST_RACES = 5
# The fields of a GitRepo that decide what it deploys. Processes that differ in one would undo each other's work.
_DECIDING_FIELDS = {
    "branch", "revision", "paths", "bundles", "targets", "service_account", "target_namespace",
    "keep_resources", "delete_namespace", "correct_drift", "force_sync_generation", "helm_enable_dns",
}  # fmt: skip


class Destination(Protocol):
    """The cluster that a delivery goes to."""

    site: Site
    mode: Mode
    rollouts: Rollouts
    schedules: Sequence[Schedule]

    def poll(self, repository: Repository) -> None: ...

    def note_reachability(self) -> None: ...


class Delivery:
    def __init__(self, repository: Repository, tenant: Tenant, resolver: Resolver, to: Destination) -> None:
        self.repository, self.tenant, self.resolver = repository, tenant, resolver
        self._to, site, mode = to, to.site, to.mode
        self._site, self._mode = site, mode
        self.admission = Admission(to.rollouts, repository, tenant, observes_first=mode == "run")
        self._announced: dict[str, str] = {}
        to.rollouts.decisions.merge(tenant.ledger.decisions)
        self._worker = Worker(
            f"deliver {tenant.identity.name} to {site.name}", self._step, site.tasks, site.activity
        )
        self.wishes = Wishes(site.tasks, self.wake, site.activity)
        self.error: ReconcilerError | None = None
        self.held_before = {
            key for e in tenant.ledger.entries.values() for key, s in e.tombstones.items() if s.hold
        }
        self._backoff = Backoff(0.25, 15)
        self._retry_at = math.inf
        self._first_poll = 0  # The first whose result may be offered.
        self._fresh_poll = repository.next_poll()  # The first that is newer than the ledger as it was read.
        self._stopped = False
        tenant.on_superseded = self._superseded
        spec = repository.access.repo.spec
        tenant.follows = (tenant.identity.url, spec.branch, spec.revision)
        tenant.lock.me = self._writer()
        tenant.lock.is_single_pass = mode != "run"
        self._races = 0  # Offers in a row that another process's write has overtaken.
        if mode == "run":
            tenant.start()  # Drift is repaired from the ledger, even while the source is down.

    @property
    def retrying(self) -> bool:
        """Whether a single pass should wait for another attempt."""
        return self.error is not None and is_outage(self.error) and self._backoff.attempts < _ATTEMPTS

    @property
    def tried(self) -> bool:
        """Whether every bundle has had a step, or cannot have one."""
        offered = (
            self.tenant.desired is not None or self.error is not None or self.repository.error is not None
        )
        return offered and not self.tenant.landing

    @property
    def awaits_poll(self) -> bool:
        return self._first_poll > 0

    def wake(self) -> None:
        self._worker.wake()

    def stop(self) -> None:
        self._stopped = True
        self.wishes.forget()

    def use(self, resolver: Resolver) -> None:
        """After a change of configuration. What is unchanged resolves to the same entry without a render."""
        self.resolver = resolver
        self.wishes.forget()
        self.wake()

    def recheck(self) -> None:
        """Charts are asked again, since what they read from the cluster may have changed."""
        self.wishes.forget(lambda variant, _: variant.recipe is None or variant.recipe.uses_helm)
        self.wishes.forget_outages()
        self.wake()

    def values_changed(self) -> None:
        self.wishes.forget(lambda variant, _: variant.options.helm.values_from)
        self.wake()

    def _writer(self) -> Writer:
        """This process, as the ledger names it."""
        revision, cluster, before = self.repository.revision, self.resolver.cluster, self.tenant.lock.me
        spec = (revision.access if revision else self.repository.access).repo.spec
        ref = f"revision {spec.revision}" if spec.revision else f"branch {spec.branch}" if spec.branch else ""
        settings = digest(
            spec.model_dump(include=_DECIDING_FIELDS, exclude_defaults=True),
            cluster.metadata.model_dump(exclude_defaults=True),
            cluster.spec.template_values,
        )
        return Writer(
            process=before.process if before else new_process_id(),
            host=this_host(),
            cluster=cluster.name,
            ref=ref or "the default branch",
            settings=settings[:20],
        )

    def _superseded(self) -> None:
        """The other process may have seen a newer commit, which ours must not undo."""
        self._first_poll = self.repository.next_poll()
        self.wishes.forget()
        self._to.poll(self.repository)

    async def _step(self) -> float:
        if self._stopped or self.repository.revision is None or self.repository.polls < self._first_poll:
            return math.inf
        self._first_poll = 0
        if self._may_be_behind_the_ledger():
            self._first_poll = self._fresh_poll
            self._to.poll(self.repository)
            return math.inf
        if time.monotonic() >= self._retry_at:
            self.wishes.forget_outages()
        if self._races > _MOST_RACES and time.monotonic() < self._retry_at:
            return self._retry_at if self._mode == "run" or self.retrying else math.inf
        try:
            await self._deliver()
            self.error = None
            self._races = 0
        except Superseded as error:
            self._races += 1
            if self._races <= _MOST_RACES:  # The ledger has been read again, and a poll will wake us.
                self._superseded()
                return math.inf
            self._fail(error)
        except ReconcilerError as error:
            self._fail(error)
        if isinstance(self.error, Contested):
            self._retry_at = self.error.retry_at
        elif self.error or (self._mode == "run" and self.wishes.troubled):
            if not time.monotonic() < self._retry_at < math.inf:
                self._retry_at = time.monotonic() + self._backoff.next_delay()
        else:
            self._backoff.reset()
            self._retry_at = math.inf
        self._to.note_reachability()
        self._to.rollouts.stirred(self.resolver.cluster.ref)
        opens_in = self.admission.changes_at - time.time()
        if self._mode == "run":
            return min(self._retry_at, time.monotonic() + max(0, opens_in))
        if opens_in <= 0:
            self.wake()
        return self._retry_at if self.retrying else math.inf

    def _fail(self, error: ReconcilerError) -> None:
        if str(error) != str(self.error):
            log.error("%s: repository %s: %s", self._site.name, self.tenant.identity.name, error)
        self.error = error

    def _may_be_behind_the_ledger(self) -> bool:
        """Another process may have recorded a newer commit after our poll, and ours would prune what it added."""
        revision, tenant = self.repository.revision, self.tenant
        differs = revision is not None and tenant.ledger.commit not in ("", revision.snapshot.commit)
        return differs and tenant.desired is None and self.repository.polls < self._fresh_poll

    async def _deliver(self) -> None:
        revision, tenant = self.repository.revision, self.tenant
        assert revision
        scope = digest(self.repository.scope, self.resolver.cluster.name)
        patience = None if self._mode == "preview" else _PATIENCE_SECONDS
        desired = await self.wishes.desired(revision, tenant.ledger, self.resolver, scope, patience)
        desired = await with_dependencies(
            desired, revision, tenant.ledger, self.resolver, self._site.interpreters
        )
        desired = self.resolver.permitted(desired, tenant.ledger)
        if (
            self._stopped
            or self._first_poll
            or self.repository.outdated
            or revision is not self.repository.revision
        ):
            return None  # Whoever made it stale has woken us.
        self._tell(desired)
        if self._mode == "preview":
            return tenant.preview(desired)
        admitted = self.admission.admit(desired, revision, self.resolver.cluster, self._to.schedules)
        tenant.lock.me = self._writer()
        await tenant.offer(admitted)
        if any(u.withheld == CHECKING and name not in tenant.landing for name, u in admitted.unknown.items()):
            self.wake()  # Its report came during the write, before `reported` could know that we wait for it.
        tenant.start()
        self.admission.recorded()

    async def record_decisions(self) -> None:
        """Copies the decisions that bind the ledger into it, whether or not the source can be read."""
        decisions, label = self._to.rollouts.decisions, self.tenant.identity.label
        cluster = self.resolver.cluster.ref
        if self.tenant.lock.refusal:
            return
        await self.tenant.journal.change(
            lambda ledger: replace(ledger, decisions=decisions.binding(label, cluster, ledger.entries))
        )

    def reported(self, bundle: str, before: Report | None, after: Report | None) -> None:
        self.admission.changed(bundle)
        entry, desired = self.tenant.ledger.entries.get(bundle), self.tenant.desired
        if before is None or after is None or entry is None or not after.release:
            return
        if desired and (unknown := desired.unknown.get(bundle)) and unknown.withheld == CHECKING:
            self.wake()
        if self.admission.coordinates(bundle) and not after.ready:
            self._site.observer.start_watching()
        if after.ready and not before.ready and entry.strategy and entry.strategy.progress_deadline:
            self._site.tasks.start(self._note_healthy(bundle, entry), f"note {bundle} as healthy")
        applied = after.state not in ("WaitApplied", "ErrApplied")
        if applied and bundle in self.tenant.brought and self._announced.get(bundle) != entry.run:
            self._announced[bundle] = entry.run
            self._announce(bundle, entry, desired)

    async def _note_healthy(self, bundle: str, entry: Entry) -> None:
        """So that an outage after a later restart is not taken for a missed deadline."""
        with contextlib.suppress(ReconcilerError):
            await self.tenant.note(bundle, entry, {HEALTHY: entry.run})

    def _announce(self, bundle: str, entry: Entry, desired: Desired | None) -> None:
        event = "restored" if entry.event == "rollback" else "released"
        repo, cluster = self.tenant.identity.name, self._site.name
        self._to.rollouts.history.add(event, repo, bundle, commit=entry.commit, cluster=cluster)
        if self._mode == "run":
            log.info("%s: bundle %s is applied at %s", cluster, bundle, entry.commit[:10])
        if desired and desired.committed_at and entry.commit == desired.commit:
            metrics.COMMIT_SECONDS.observe(max(0, time.time() - desired.committed_at))

    def _tell(self, desired: Desired) -> None:
        before = self.tenant.desired.unknown if self.tenant.desired else {}
        for name, unknown in desired.unknown.items() if self._mode == "run" else ():
            if unknown.error and (name not in before or before[name].error != unknown.error):
                log.error("%s: bundle %s: %s", self._site.name, name, unknown.error)
