"""One configured cluster: connects to it, and keeps a delivery for each repository that can reach it."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from reconciler.converge.report import Report
from reconciler.converge.site import Site
from reconciler.converge.tenant import Tenant
from reconciler.converge.worker import Worker
from reconciler.kube.backoff import Backoff
from reconciler.kube.kubeconfig import Address
from reconciler.model.errors import ReconcilerError
from reconciler.pipeline.delivery import Delivery
from reconciler.pipeline.modes import Mode
from reconciler.pipeline.repository import Repository
from reconciler.pipeline.resolver import Resolver
from reconciler.pipeline.value_sources import ValueSources
from reconciler.telemetry import metrics

log = logging.getLogger(__name__)


class Member:
    def __init__(
        self, site: Site, address: Address, resolver: Resolver, mode: Mode, poll: Callable[[Repository], None]
    ) -> None:
        self.site, self.address, self._mode, self._poll = site, address, mode, poll
        self.cluster = resolver.cluster
        self.deliveries: dict[str, Delivery] = {}
        self.repositories: Mapping[str, Repository] = {}
        self.refusal: ReconcilerError | None = None  # Why it must not be contacted at all.
        self._error: ReconcilerError | None = None
        self._resolver = resolver
        self._values = ValueSources(site, self._values_changed)
        self._backoff = Backoff()
        self._check_due = False
        self._worker = Worker(f"connect to {site.name}", self._step, site.tasks, site.activity)
        site.on_report = self._reported
        if mode == "run":
            site.observer.start_watching()

    @property
    def error(self) -> ReconcilerError | None:
        return self.refusal or self._error or next(self.site.observer.errors(), None)

    @property
    def connected(self) -> bool:
        return self.repositories.keys() <= self.deliveries.keys()

    def configure(self, resolver: Resolver, repositories: Mapping[str, Repository]) -> None:
        follow = self._values.follow if self._mode == "run" else resolver.follow
        before, self.cluster, self.repositories = self._resolver, resolver.cluster, repositories
        self._resolver = replace(resolver, link=self.site.link, follow=follow)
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

    async def _step(self) -> float:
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
            if self._mode == "run" and str(error) != str(self._error):
                log.error("%s: %s", self.site.name, error)
            self._error = error
            return time.monotonic() + self._backoff.next_delay() if self._mode == "run" else math.inf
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
            poll = partial(self._poll, repository)
            self.deliveries[label] = Delivery(repository, self.site, tenant, self._resolver, self._mode, poll)
            self.deliveries[label].wake()

    def _values_changed(self) -> None:
        for delivery in self.deliveries.values():
            delivery.values_changed()

    def _reported(self, tenant: Tenant, bundle: str, before: Report | None, after: Report | None) -> None:
        if before is None or after is None or self._mode != "run":
            return
        desired, entry = tenant.desired, tenant.ledger.entries[bundle]
        if before.state in ("WaitApplied", "ErrApplied") and after.state not in ("WaitApplied", "ErrApplied"):
            if (
                desired
                and desired.committed_at
                and entry.commit == desired.commit
                and bundle in tenant.brought
            ):
                metrics.COMMIT_SECONDS.observe(max(0, time.time() - desired.committed_at))
                log.info("%s: bundle %s is applied at %s", self.site.name, bundle, entry.commit[:10])
            tenant.brought.discard(bundle)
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
