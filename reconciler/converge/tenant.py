"""One repository on one cluster: its ledger, and a worker for each bundle in it."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Protocol

from reconciler.converge.bundle_run import BundleRun
from reconciler.converge.hooks import HOOK_INTENT
from reconciler.converge.index import Index
from reconciler.converge.item import Request
from reconciler.converge.journal import Journal
from reconciler.converge.ledger_store import LedgerStore, Superseded
from reconciler.converge.report import Report
from reconciler.converge.scope import Blocked, ClusterScope
from reconciler.converge.step import Outdated
from reconciler.converge.worker import Worker
from reconciler.model.kinds import NAMESPACE, Key
from reconciler.model.ledger import Desired, Entry, Identity, Ledger, Tombstone
from reconciler.plan.removal import advance

log = logging.getLogger(__name__)


class Host(ClusterScope, Protocol):
    def gate(self, tenant: "Tenant", bundle: str, entry: Entry) -> Blocked | None:
        """Why the bundle's dependencies hold it back."""

    def reported(
        self, tenant: "Tenant", bundle: str, before: Report | None, after: Report | None
    ) -> None: ...

    def offered(self) -> None: ...


class Tenant:
    def __init__(self, cluster: Host, identity: Identity) -> None:
        self.cluster, self.identity = cluster, identity
        self.index = Index(identity)
        self.ledger = Ledger()
        self.desired: Desired | None = None  # None until an offer, and again after another process writes.
        self.approved: set[tuple[Key, str]] = set()
        self.runs: dict[str, BundleRun] = {}
        self.on_superseded: Callable[[], None] = lambda: None
        self.brought: set[str] = set()  # Bundles whose release this process has changed.
        self._workers: dict[str, Worker] = {}
        self.running = False
        self._offers = 0
        self.landing: set[str] = set()  # Bundles that have had no step since their release changed.
        self._next_desired: Desired | None = None
        link = cluster.link
        store = LedgerStore(link.client, link.ledger_namespace, identity, self._make_ledger_namespace)
        self.journal = Journal(store, cluster.tasks, self._follow)

    @property
    def changing(self) -> bool:
        return self._offers > 0 or not self.running

    def start(self) -> None:
        if not self.running:
            self.running = True
            self.wake_all()

    def stop(self) -> None:
        self.running = False

    async def offer(self, desired: Desired) -> None:
        """Records a commit in the ledger, after which the workers bring it about."""

        def change(ledger: Ledger) -> Ledger:
            self._next_desired = desired
            return self._advance(ledger, desired)

        self._offers += 1
        try:
            await self.journal.change(change)
        finally:
            self._offers -= 1
            self._next_desired = None

    def preview(self, desired: Desired) -> None:
        """Like `offer`, but only in memory and with no worker."""
        self._next_desired = desired
        self._follow(self._advance(self.ledger, desired), False)

    def _advance(self, ledger: Ledger, desired: Desired) -> Ledger:
        def was_healthy(name: str) -> bool | None:
            return self.runs[name].was_healthy if name in self.runs else None

        identify = self.cluster.link.catalog.identify
        return advance(ledger, desired, identify=identify, was_healthy=was_healthy, now=time.time())

    async def reconsider(self) -> None:
        if self.desired:
            await self.offer(self.desired)

    async def amend(self, bundle: str, change: Callable[[Entry], Entry]) -> None:
        await self.journal.change(lambda ledger: ledger.with_entry(bundle, change))

    async def note(self, bundle: str, entry: Entry, notes: Mapping[str, str]) -> None:
        def change(now: Entry) -> Entry:
            return replace(now, notes={**now.notes, **notes}) if now.run == entry.run else now

        if not notes.items() <= entry.notes.items():
            await self.amend(bundle, change)

    async def check_ledger(self) -> None:
        await self.journal.check()

    async def approve(self, bundle: str, requests: Collection[Request]) -> None:
        uids = {request.key: request.uid for request in requests if request.action == "delete"}

        def change(entry: Entry) -> Entry:
            approved = {
                k: replace(s, hold=None, approved_uid=uids[k])
                for k, s in entry.tombstones.items()
                if k in uids
            }
            return replace(entry, tombstones={**entry.tombstones, **approved})

        stones = self.ledger.entries[bundle].tombstones if bundle in self.ledger.entries else {}
        for request in (request for request in requests if request.key not in stones):
            if claims := () if request.uid else self.index.claims.get(request.key, ()):
                self.index.award(request.key, bundle)
                for name in claims:
                    self.wake(name)
            self.approved.add((request.key, request.uid))
        for item in self.runs[bundle].items if bundle in self.runs else ():
            item.failure = None
        await self.amend(bundle, change)
        self.wake(bundle)

    async def hold_strays(self) -> None:
        """Objects with our marks that the ledger has lost are shown, so that an operator can let them go."""
        if self.desired is None or self.desired.unknown or not any(self._strays()):
            return
        await self.check_ledger()

        def change(ledger: Ledger) -> Ledger:
            entries = dict(ledger.entries)
            for bundle, stone in self._strays():
                entry = entries.get(bundle) or Entry(release=None)
                entries[bundle] = replace(entry, tombstones={**entry.tombstones, stone.key: stone})
            return replace(ledger, entries=entries)

        await self.journal.change(change)

    def _strays(self) -> Iterator[tuple[str, Tombstone]]:
        identify = self.cluster.link.catalog.identify
        known = {identify(key) for entry in self.ledger.entries.values() for key in entry.tombstones}
        feeds = list(self.cluster.observer.feeds.values())
        for feed in feeds:
            for key, seen in feed.objects.items():
                ours = (
                    seen.repo == self.identity.label and seen.genuine and seen.bundle and not seen.terminating
                )
                if (
                    ours
                    and key not in self.index.items
                    and key not in known
                    and not seen.intent.startswith(HOOK_INTENT)
                ):
                    version = feed.resource.api_version
                    yield (
                        seen.bundle,
                        Tombstone(key=key, api_version=version, commit=self.ledger.commit, hold="stray"),
                    )

    def wake(self, bundle: str) -> None:
        if self.running and bundle in self._workers:
            self._workers[bundle].wake()

    def wake_all(self) -> None:
        for bundle in self._workers:
            self.wake(bundle)

    def settle_claims(self, key: Key, holder: str | None) -> None:
        """`holder` is the bundle that the live object names, which settles who came first."""
        claims, item = self.index.claims[key], self.index.items[key]
        if (
            holder != item.bundle
            and holder in claims
            and key.type != NAMESPACE
            and (key, "") not in self.approved
            and not self.yields(holder, key)
        ):
            self.index.award(key, holder, fresh=False)
            self.wake_claimants(key)

    def wake_claimants(self, key: Key) -> None:
        for bundle in self.index.claims[key]:
            self.wake(bundle)

    def reindex(self, *, fresh: bool = False) -> set[str]:
        cluster = self.cluster
        return self.index.follow(self.ledger.entries, cluster.link.catalog, cluster.interpreters, fresh=fresh)

    async def _make_ledger_namespace(self) -> None:
        self.cluster.link.forget_namespaces()
        await self.cluster.link.ensure_namespace(self.cluster.link.ledger_namespace)

    def _follow(self, ledger: Ledger, loaded: bool) -> None:
        before, self.ledger = self.ledger.entries, ledger
        offered = not loaded and self._next_desired is not None
        self.desired = None if loaded else self._next_desired or self.desired
        affected = self.reindex(fresh=not loaded)
        if offered:
            affected |= self._hand_over_early()
        for name in before.keys() - ledger.entries.keys():
            del self._workers[name]
            self.landing.discard(name)
            self.cluster.reported(self, name, self.runs.pop(name).report, None)
        for name, entry in ledger.entries.items():
            old = before.get(name)
            if old is None:
                self.runs[name] = BundleRun(self, name)
                self._workers[name] = Worker(
                    name, partial(self._step, name), self.cluster.tasks, self.cluster.activity
                )
            if old is None or old.run != entry.run:
                (self.landing.add if entry.release else self.landing.discard)(name)
                (self.brought.add if offered and entry.release else self.brought.discard)(name)
                self._publish(self.runs[name], Report())
            if old is not entry or name in affected or (offered and entry.tombstones) or not entry.release:
                self.wake(name)
        if offered:
            self.cluster.offered()
        if loaded and self.running:
            self.on_superseded()

    def _hand_over_early(self) -> set[str]:
        """An object that leaves a held-back bundle goes to its new one without waiting."""
        affected: set[str] = set()
        for name, unknown in self.desired.unknown.items() if self.desired else ():
            release = (
                self.ledger.entries[name].release
                if unknown.withheld and name in self.ledger.entries
                else None
            )
            for manifest in release.manifests if release else ():
                key = self.cluster.link.catalog.identify(manifest.key)
                heirs = self.index.claims.get(key, {}).keys() - {name}
                if heirs and not manifest.is_patch and self.yields(name, manifest.key):
                    self.index.award(key, min(heirs))
                    affected |= {name, *heirs}
        return affected

    def yields(self, bundle: str, key: Key) -> bool:
        unknown = self.desired.unknown.get(bundle) if self.desired else None
        return unknown is not None and bool(unknown.withheld) and key not in unknown.staged

    def _publish(self, run: BundleRun, report: Report) -> None:
        before, run.report = run.report, report
        run.was_healthy = (run.was_healthy or report.ready) if report.release else None
        self.cluster.reported(self, run.name, before, report)

    async def _step(self, name: str) -> float:
        entry, run = self.ledger.entries.get(name), self.runs.get(name)
        if entry is None or run is None or not self.running:
            return math.inf
        if entry.release is None and self.landing:
            return math.inf  # What replaces it lands first, and the last of those wakes it.
        if self.index.outdated(self.cluster.link.catalog, self.cluster.interpreters):
            for affected in self.reindex(fresh=self.desired is not None):
                self.wake(affected)
        try:
            report = await run.step(entry, self.cluster.gate(self, name, entry))
        except (Outdated, Superseded):
            return time.monotonic() + 0.05
        except Exception:
            log.exception("internal error in bundle %s on cluster %s", name, self.cluster.name)
            report = Report(state="ErrApplied", message="internal error; see the log", hopeful=False)
            run.next_step_at = time.monotonic() + 60
        current = self.ledger.entries.get(name)
        if current and current.run == entry.run and self.runs.get(name) is run:
            self._publish(run, report)
            self._landed(name)
        return run.next_step_at

    def _landed(self, name: str) -> None:
        if name in self.landing:
            self.landing.remove(name)
            if not self.landing:
                for departed in (n for n, entry in self.ledger.entries.items() if entry.release is None):
                    self.wake(departed)
