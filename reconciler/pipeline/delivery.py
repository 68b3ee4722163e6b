"""Carries each revision of one repository to one cluster."""

import logging
import math
import time
from collections.abc import Callable

from reconciler.converge.ledger_store import Superseded
from reconciler.converge.site import Site
from reconciler.converge.tenant import Tenant
from reconciler.converge.worker import Worker
from reconciler.kube.backoff import Backoff
from reconciler.kube.errors import is_outage
from reconciler.model.data import digest
from reconciler.model.errors import ReconcilerError
from reconciler.model.ledger import Desired
from reconciler.pipeline.modes import Mode
from reconciler.pipeline.propagation import with_dependencies
from reconciler.pipeline.repository import Repository
from reconciler.pipeline.resolver import Resolver
from reconciler.pipeline.wishes import Wishes

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = (
    1.0  # How long quick bundles wait for slow ones, so that a commit is usually one ledger write.
)
_ATTEMPTS = 3


class Delivery:
    def __init__(
        self,
        repository: Repository,
        site: Site,
        tenant: Tenant,
        resolver: Resolver,
        mode: Mode,
        poll: Callable[[], None],
    ) -> None:
        self.repository, self.tenant, self.resolver = repository, tenant, resolver
        self._site, self._mode, self._poll = site, mode, poll
        self._worker = Worker(
            f"deliver {tenant.identity.name} to {site.name}", self._step, site.tasks, site.activity
        )
        self.wishes = Wishes(site.tasks, self.wake, site.activity)
        self.error: ReconcilerError | None = None
        self.held_before = {
            key for e in tenant.ledger.entries.values() for key, s in e.tombstones.items() if s.hold
        }
        self._backoff = Backoff(0.25, 60)
        self._retry_at = math.inf
        self._first_poll = 0  # The first whose result may be offered.
        self._stopped = False
        tenant.on_superseded = self._superseded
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

    def _superseded(self) -> None:
        """The other process may have seen a newer commit, which ours must not undo."""
        self._first_poll = self.repository.next_poll()
        self.wishes.forget()
        self._poll()

    async def _step(self) -> float:
        if self._stopped or self.repository.revision is None or self.repository.polls < self._first_poll:
            return math.inf
        self._first_poll = 0
        if time.monotonic() >= self._retry_at:
            self.wishes.forget_outages()
        try:
            await self._deliver()
            self.error = None
        except Superseded:
            return math.inf
        except ReconcilerError as error:
            if str(error) != str(self.error):
                log.error("%s: repository %s: %s", self._site.name, self.tenant.identity.name, error)
            self.error = error
        if self.error or (self._mode == "run" and self.wishes.troubled):
            if not time.monotonic() < self._retry_at < math.inf:
                self._retry_at = time.monotonic() + self._backoff.next_delay()
        else:
            self._backoff.reset()
            self._retry_at = math.inf
        return self._retry_at if self._mode == "run" or self.retrying else math.inf

    async def _deliver(self) -> None:
        revision, tenant = self.repository.revision, self.tenant
        assert revision
        scope = digest(self.repository.scope, self.resolver.cluster.name)
        patience = None if self._mode == "preview" else _PATIENCE_SECONDS
        desired = await self.wishes.desired(revision, tenant.ledger, self.resolver, scope, patience)
        desired = await with_dependencies(
            desired, revision, tenant.ledger, self.resolver, self._site.interpreters
        )
        if self._stopped or self._first_poll or revision is not self.repository.revision:
            return None  # Whoever made it stale has woken us.
        self._tell(desired)
        if self._mode == "preview":
            return tenant.preview(desired)
        await tenant.offer(desired)
        tenant.start()

    def _tell(self, desired: Desired) -> None:
        before = self.tenant.desired.unknown if self.tenant.desired else {}
        for name, unknown in desired.unknown.items() if self._mode == "run" else ():
            if unknown.error and (name not in before or before[name].error != unknown.error):
                log.error("%s: bundle %s: %s", self._site.name, name, unknown.error)
