"""One configured cluster: connects to it, and keeps a delivery for each repository that can reach it."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from reconciler.api.config import Schedule
from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.converge.bundles.report import Report
from reconciler.converge.site import Site
from reconciler.converge.tenant import Tenant
from reconciler.kube.kubeconfig import Address
from reconciler.pipeline.delivery import Delivery
from reconciler.pipeline.dependants import Dependants
from reconciler.pipeline.modes import Mode
from reconciler.pipeline.repository import Repository
from reconciler.pipeline.resolving.resolver import Resolver
from reconciler.pipeline.resolving.value_sources import ValueSources
from reconciler.pipeline.rollout.rollouts import Rollouts
from reconciler.runtime.backoff import Backoff
from reconciler.runtime.worker import Worker

log = logging.getLogger(__name__)


class Fleet(Protocol):
    mode: Mode
    rollouts: Rollouts

    def poll(self, repository: Repository) -> None: ...

    def member_tried(self, member: "Member") -> None: ...


class Member:
    def __init__(self, site: Site, address: Address, resolver: Resolver, fleet: Fleet) -> None:
        self.site, self.address, self._fleet = site, address, fleet
        self.mode, self.rollouts = fleet.mode, fleet.rollouts
        self.schedules: Sequence[Schedule] = ()
        self.cluster = resolver.cluster
        self.deliveries: dict[str, Delivery] = {}
        self.repositories: Mapping[str, Repository] = {}
        self.refusal: ReconcilerError | None = None  # Why it must not be contacted at all.
        self._error: ReconcilerError | None = None
        self._resolver = resolver
        self._values = ValueSources(site, self._values_changed)
        self._dependants = Dependants(site, self.deliveries)
        self._backoff = Backoff()
        self._check_due = False
        self._worker = Worker(f"connect to {site.name}", self._step, site.tasks, site.activity)
        site.on_report = self._reported
        if self.mode == "run":
            site.observer.start_watching()

    @property
    def error(self) -> ReconcilerError | None:
        return self.refusal or self._error or next(self.site.observer.errors(), None)

    @property
    def connected(self) -> bool:
        return self.repositories.keys() <= self.deliveries.keys()

    def configure(self, resolver: Resolver, repositories: Mapping[str, Repository]) -> None:
        follow = self._values.follow if self.mode == "run" else resolver.follow
        before, self.cluster, self.repositories = self._resolver, resolver.cluster, repositories
        self._resolver = replace(resolver, link=self.site.link, observer=self.site.observer, follow=follow)
        for label, delivery in list(self.deliveries.items()):
            if repositories.get(label) is not delivery.repository:
                self.deliveries.pop(label).stop()
                if label not in repositories:
                    self.site.forget(label)
            elif not self._resolver.gives_the_same_as(before):
                delivery.use(self._resolver)
        self._worker.wake()

    def check(self) -> None:
        """Asks for a full check."""
        self._check_due = True
        self._worker.wake()

    def poll(self, repository: Repository) -> None:
        self._fleet.poll(repository)

    @property
    def offline(self) -> bool:
        errors = (self._error, *self.site.observer.errors(), *(d.error for d in self.deliveries.values()))
        unconnected = self.refusal is not None or (self._error is not None and not self.connected)
        return unconnected or any(isinstance(error, TransientError) for error in errors)

    def note_reachability(self) -> None:
        if (offline := self.offline) != (self.cluster.ref in self.rollouts.offline):
            self.rollouts.set_offline(self.cluster.ref, offline)
            for delivery in self.deliveries.values():
                delivery.admission.refresh()

    async def _step(self) -> float:
        try:
            return await self._attend()
        finally:
            self.note_reachability()
            self._fleet.member_tried(self)
            self.rollouts.stirred(self.cluster.ref)

    async def _attend(self) -> float:
        if self.refusal:
            return math.inf
        try:
            await self._connect()
            if self._check_due:
                await self.site.full_check()
                self._check_due = False
                for delivery in self.deliveries.values():
                    delivery.recheck()
        except ReconcilerError as error:
            if self.mode == "run" and str(error) != str(self._error):
                log.error("%s: %s", self.site.name, error)
            self._error = error
            return time.monotonic() + self._backoff.next_delay() if self.mode == "run" else math.inf
        self._error = None
        self._backoff.reset()
        return math.inf

    async def _connect(self) -> None:
        if self.connected:
            return
        await self.site.open(repository.identity for repository in self.repositories.values())
        for label in self.site.tenants.keys() - self.repositories.keys():
            self.site.forget(label)
        for label in self.site.tenants.keys() - self.deliveries.keys():
            repository, tenant = self.repositories[label], self.site.tenants[label]
            self.deliveries[label] = Delivery(repository, tenant, self._resolver, self)
            self.deliveries[label].wake()
        if self.mode == "run":
            self.site.answer_challenges()

    def _values_changed(self) -> None:
        for delivery in self.deliveries.values():
            delivery.values_changed()

    def _reported(self, tenant: Tenant, bundle: str, before: Report | None, after: Report | None) -> None:
        self.rollouts.stirred(self.cluster.ref)
        if delivery := self.deliveries.get(tenant.identity.label):
            delivery.reported(bundle, before, after)
        self._dependants.reported(tenant, bundle, before, after)
        if before is None or after is None:
            return
        if after.outage not in ("", before.outage):
            log.warning("%s: bundle %s will be tried again: %s", self.site.name, bundle, after.outage)
        if self.mode != "run":
            return
        if after.state == "ErrApplied" and after.message != before.message:
            log.error("%s: bundle %s: %s", self.site.name, bundle, after.message)
        for request in set(after.held) - set(before.held):
            log.warning(
                "%s: %s waits for approval to %s it: %s",
                self.site.name,
                request.key,
                request.action,
                request.reason,
            )
