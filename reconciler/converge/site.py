"""One cluster: its connection, its watches, and the repositories that deploy to it."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from reconciler.api.annotations import BUNDLE_MARK, CHALLENGER_LABEL, REPO_LABEL
from reconciler.api.data import Object, dig, digest
from reconciler.api.errors import ReconcilerError
from reconciler.api.kinds import BUILT_IN_GROUPS, Key
from reconciler.api.ledger import Entry, Identity
from reconciler.converge.bundles.gates import Gates
from reconciler.converge.bundles.report import Report
from reconciler.converge.confirmations import Confirmations
from reconciler.converge.inspector import Inspector
from reconciler.converge.item import Item
from reconciler.converge.ledger.store import Superseded, list_versions
from reconciler.converge.ledger.writer_lock import Challenges
from reconciler.converge.link import Link
from reconciler.converge.observer import Observer
from reconciler.converge.scope import Blocked, RepoScope
from reconciler.converge.tenant import Tenant
from reconciler.interpret.interpreters import Interpreters
from reconciler.kube.client import Client
from reconciler.kube.credentials import Credentials
from reconciler.kube.discovery import SECRETS, Resource
from reconciler.kube.fence import Fence
from reconciler.kube.kubeconfig import Address
from reconciler.kube.watch import IDLE_SECONDS, Watch
from reconciler.runtime.tasks import Tasks, together

log = logging.getLogger(__name__)

_DRIFTS_REMEMBERED = 100

Reported = Callable[[Tenant, str, Report | None, Report | None], None]


@dataclass(frozen=True, slots=True, kw_only=True)
class SiteOptions:
    state_dir: Path
    concurrency: int
    activity: Callable[[int], None]
    watch_idle_seconds: float = IDLE_SECONDS
    fence: Fence | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Drift:
    at: float
    repo: str
    bundle: str
    key: Key
    cause: str
    manager: str  # Who changed it. Empty for a deletion.
    fields: tuple[str, ...]


class Site:
    def __init__(
        self, name: str, address: Address, namespace: str, interpreters: Interpreters, options: SiteOptions
    ) -> None:
        self.name, self.interpreters, self._options = name, interpreters, options
        self.tasks = Tasks()
        client = Client(Credentials(address), concurrency=options.concurrency, fence=options.fence)
        self.link = Link(client, namespace)
        self.observer = Observer(
            self.link.client, namespace, self._seen, self.tasks, options.watch_idle_seconds
        )
        self.confirmations = Confirmations(options.state_dir / "fingerprints")
        self.tenants: dict[str, Tenant] = {}
        self.drifts: deque[Drift] = deque(maxlen=_DRIFTS_REMEMBERED)
        self.on_report: Reported = lambda *_: None
        self._gates = Gates(self.tenants)
        self._callbacks: dict[Key, dict[object, Callable[[Object | None], None]]] = {}
        self._waiting_removals: set[tuple[RepoScope, str]] = set()
        self._challenges: Watch | None = None
        self._unsaved = False
        self._inspector = Inspector(self, self._judged)

    async def open(self, identities: Iterable[Identity]) -> None:
        """Reads the ledgers of these repositories, all before any lists, so that one list serves them all."""
        new = [Tenant(self, identity) for identity in identities if identity.label not in self.tenants]
        if not self.tenants:
            await self.link.discovery.refresh()
        existing = await list_versions(self.link.client, self.link.ledger_namespace) if new else {}
        await together(tenant.journal.load() for tenant in new if tenant.journal.head_name in existing)
        place = await self.link.client.server(), self.link.confined_to
        for tenant in new:
            self.confirmations.load(tenant.identity.label, digest(*place, tenant.identity.label))
        self.tenants.update({tenant.identity.label: tenant for tenant in new})

    def answer_challenges(self) -> None:
        """From now on, tells a writer that disagrees with this process that it is still running."""
        if self._challenges is None:
            path, query = SECRETS.path(self.link.ledger_namespace), {"labelSelector": CHALLENGER_LABEL}
            follower = Challenges(self._challenged)
            self._challenges = Watch(self.link.client, path, query, follower, metadata_only=True)
            self.tasks.start(self._challenges.run(self._options.watch_idle_seconds), "watch for challenges")

    def _challenged(self, head_name: str) -> None:
        async def defend(tenant: Tenant) -> None:
            try:
                await tenant.lock.defend()
            except ReconcilerError as error:
                log.warning("%s: cannot answer another writer of %s: %s", self.name, head_name, error)

        for tenant in self.tenants.values():
            if tenant.journal.head_name == head_name:
                self.tasks.start(defend(tenant), f"defend {head_name}")

    def forget(self, label: str) -> None:
        """Leaves the repository's objects and ledger as they are."""
        if tenant := self.tenants.pop(label, None):
            tenant.stop()

    async def close(self) -> None:
        await self.tasks.close()
        self.save_confirmations()
        await self.link.client.close()

    async def full_check(self) -> None:
        """Lists everything again, and gives whatever has failed another try."""
        if not self.tenants:
            return
        versions = await list_versions(self.link.client, self.link.ledger_namespace)
        for tenant in list(self.tenants.values()):
            with contextlib.suppress(Superseded):
                await tenant.journal.audit(versions)
        if self._challenges and self._challenges.error:
            log.warning("%s: a second writer would go unanswered: %s", self.name, self._challenges.error)
        await self.link.refresh_capabilities()
        self.observer.distrust({item.key for item in self._items() if item.health.status == "Unknown"})
        await self.observer.relist(set(self._kinds_in_use()))
        self._recheck_what_no_list_shows()
        for tenant in list(self.tenants.values()):
            tenant.wake_all()
            with contextlib.suppress(Superseded):
                await tenant.hold_strays()

    def _items(self) -> Iterator[Item]:
        for tenant in self.tenants.values():
            yield from (*tenant.index.items.values(), *tenant.index.patches.values())

    def _recheck_what_no_list_shows(self) -> None:
        watched = {key for feed in self.observer.feeds.values() for key in feed.objects}
        for item in self._items():
            if item.failure:
                item.failure = replace(item.failure, retry_at=0)
            elif (item.view and item.key not in watched) or item.manifest.is_patch:
                item.forget()

    def _kinds_in_use(self) -> Iterator[tuple[str, str]]:
        for entry in (entry for tenant in self.tenants.values() for entry in tenant.ledger.entries.values()):
            for release in filter(None, (entry.release, entry.previous)):
                yield from (
                    (m.api_version, m.key.kind)
                    for m in (*release.manifests, *release.hooks)
                    if not m.is_patch
                )
            for stone in entry.tombstones.values():
                preferred = self.link.catalog.preferred.get(stone.key.type)
                yield from (
                    (v, stone.key.kind)
                    for v in (stone.api_version, preferred.api_version if preferred else "")
                )

    def save_confirmations(self) -> None:
        if not self._unsaved:
            return
        self._unsaved = False
        for label, tenant in self.tenants.items():
            items = tenant.index.items.values()
            self.confirmations.save(
                label, (item.confirmed for item in items if item.confirmed and not item.drift)
            )

    def use_interpreters(self, interpreters: Interpreters) -> None:
        """No body is kept, so the objects are listed again to be judged anew."""
        self.interpreters = interpreters
        self.observer.distrust(set(self.wanted_keys()))

    def wanted(self, key: Key) -> list[tuple[RepoScope, Item]]:
        return [(tenant, item) for tenant in self.tenants.values() if (item := tenant.index.items.get(key))]

    def repos(self) -> Iterable[RepoScope]:
        return self.tenants.values()

    def wake_on_any_ledger(self, repo: RepoScope, bundle: str) -> None:
        self._waiting_removals.add((repo, bundle))

    def ledger_changed(self) -> None:
        waiting, self._waiting_removals = self._waiting_removals, set()
        for repo, bundle in waiting:
            repo.wake(bundle)

    def wanted_keys(self) -> Iterator[Key]:
        return (key for tenant in self.tenants.values() for key in tenant.index.items)

    def crd_for(self, key: Key) -> Item | None:
        if key.group in BUILT_IN_GROUPS:
            return None
        crds = (item for tenant in self.tenants.values() for item in tenant.index.crds(key.group))
        return next((item for item in crds if item.manifest.defines == key.type), None)

    def on_change(self, key: Key, callback: Callable[[Object | None], None], *, slot: object) -> None:
        self._callbacks.setdefault(key, {})[slot] = callback

    def gate(self, tenant: Tenant, bundle: str, entry: Entry) -> Blocked | None:
        return self._gates.check(tenant, bundle, entry)

    def offered(self) -> None:
        self._gates.changed()

    def reported(self, tenant: Tenant, bundle: str, before: Report | None, after: Report | None) -> None:
        if before is None or after is None or _standing(before) != _standing(after):
            self._gates.changed(bundle)
        if before is None or after is None or (before.state, before.message) != (after.state, after.message):
            self.ledger_changed()
        if after and after.hopeful and (after.message or after.removing):
            self.observer.start_watching()
        self.on_report(tenant, bundle, before, after)

    def activity(self, change: int) -> None:
        self._unsaved = True
        self._options.activity(change)

    def record_drift(self, item: Item, manager: str, fields: tuple[str, ...]) -> None:
        cause = f"changed by {manager}" if manager else "deleted"
        log.info("%s: repaired %s, which was %s", self.name, item.key, cause)
        drift = Drift(
            at=time.time(),
            repo=item.identity.name,
            bundle=item.bundle,
            key=item.key,
            cause=cause,
            manager=manager,
            fields=fields,
        )
        self.drifts.append(drift)

    def _seen(self, key: Key, resource: Resource, live: Object | None) -> None:
        for tenant in self.tenants.values():
            item = tenant.index.items.get(key)
            if item and item.manifest.api_version == resource.api_version:
                ours = dig(live, "metadata", "labels", REPO_LABEL) == tenant.identity.label
                tenant.settle_claims(key, dig(live, "metadata", "annotations", BUNDLE_MARK) if ours else None)
                if self.observe(item, live) and not (item.attended and len(tenant.index.claims[key]) == 1):
                    tenant.wake_claimants(key)
        for callback in self._callbacks.pop(key, {}).values():
            callback(live)

    def _judged(self, item: Item) -> None:
        if tenant := self.tenants.get(item.identity.label):
            for bundle in {item.bundle, *tenant.index.claims.get(item.key, ())}:
                tenant.wake(bundle)

    def observe(self, item: Item, live: Object | None) -> bool:
        return self._inspector.observe(item, live)


def _standing(report: Report) -> tuple[str, bool, bool]:
    return report.state, report.hopeful, report.degraded
