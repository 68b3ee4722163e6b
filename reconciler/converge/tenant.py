"""One repository on one cluster: its ledger, and every way in which that changes."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Protocol

from reconciler.api.kinds import Key
from reconciler.api.ledger import Desired, Entry, Identity, Ledger, Provenance, Tombstone
from reconciler.api.release import Manifest
from reconciler.converge.bundles import handover
from reconciler.converge.bundles.bundle_run import BundleRun
from reconciler.converge.bundles.crew import Crew
from reconciler.converge.bundles.order import needed_by
from reconciler.converge.bundles.report import Report
from reconciler.converge.index import Index
from reconciler.converge.item import Request
from reconciler.converge.ledger.journal import Journal
from reconciler.converge.ledger.lockout import write_despite_own_admission
from reconciler.converge.ledger.store import LedgerStore
from reconciler.converge.ledger.writer_lock import Contested, WriterLock
from reconciler.converge.pruning.strays import Strays
from reconciler.converge.scope import Blocked, ClusterScope, RepoScope
from reconciler.plan.removal import advance
from reconciler.plan.succession import added_since_fallback


class Host(ClusterScope, Protocol):
    tenants: "dict[str, Tenant]"

    def gate(self, tenant: "Tenant", bundle: str, entry: Entry) -> Blocked | None:
        """Why the bundle's dependencies hold it back."""

    def reported(
        self, tenant: "Tenant", bundle: str, before: Report | None, after: Report | None
    ) -> None: ...

    def offered(self) -> None: ...

    def ledger_changed(self) -> None: ...


class Tenant:
    def __init__(self, cluster: Host, identity: Identity) -> None:
        self.cluster, self.identity = cluster, identity
        self.index = Index(identity)
        self.ledger = Ledger()
        self.approved: set[tuple[Key, str]] = set()
        self.follows: tuple[str, ...] = ()  # URL, branch and revision.
        self.on_superseded: Callable[[], None] = lambda: None
        self._tombstones: dict[Key, Tombstone] | None = None  # The ledger's, indexed on first use.
        self._offers = 0  # On their way into the ledger.
        link = cluster.link
        store = LedgerStore(link.client, link.ledger_namespace, identity, self._make_ledger_namespace)
        self.journal = Journal(store, cluster.tasks, cluster.activity, self._follow)
        self.lock = WriterLock(self.journal, lambda: self.ledger)
        self._strays = Strays(self, self.journal)
        self._crew = Crew(
            self, self._step, partial(cluster.reported, self), self._strays.hold_soon_after_a_loss
        )
        self.runs, self.landing, self.brought = self._crew.runs, self._crew.landing, self._crew.brought

    @property
    def desired(self) -> Desired | None:
        return self.ledger.offer

    @property
    def running(self) -> bool:
        return self._crew.running

    @property
    def changing(self) -> bool:
        return self._offers > 0 or not self.running or self._index_outdated

    def start(self) -> None:
        if not self.running:
            self._crew.running = True
            self.wake_all()

    def stop(self) -> None:
        self._crew.running = False

    def wake(self, bundle: str) -> None:
        self._crew.wake(bundle)

    def wake_all(self) -> None:
        for bundle in self.runs:
            self.wake(bundle)

    def wake_claimants(self, key: Key) -> None:
        for bundle in self.index.claims[key]:
            self.wake(bundle)

    def settle_claims(self, key: Key, holder: str | None) -> None:
        handover.settle(self, key, holder)

    def yields(self, bundle: str, key: Key) -> bool:
        unknown = self.desired.unknown.get(bundle) if self.desired else None
        return unknown is not None and bool(unknown.withheld) and key not in unknown.staged

    def tombstone(self, key: Key) -> Tombstone | None:
        if self._tombstones is None:
            identify = self.cluster.link.catalog.identify
            stones = (stone for entry in self.ledger.entries.values() for stone in entry.tombstones.values())
            self._tombstones = {identify(stone.key): stone for stone in stones}
        return self._tombstones.get(key)

    def siblings(self) -> list[RepoScope]:
        alike = (other for other in self.cluster.tenants.values() if other.follows == self.follows)
        return [other for other in alike if other is not self] if self.follows else []

    async def offer(self, desired: Desired) -> None:
        """Records a commit in the ledger, after which the workers bring it about."""
        advanced = partial(self._advance, desired=desired)
        self._offers += 1
        try:
            signs = await self.lock.acquire(advanced, desired.commit)
            change = (lambda ledger: self.lock.signed(advanced(ledger))) if signs else advanced
            await write_despite_own_admission(self, partial(self.journal.change, change), advanced)
            if signs:
                self.lock.written()
        except Contested:
            self.stop()
            raise
        finally:
            self._offers -= 1

    def preview(self, desired: Desired) -> None:
        """Like `offer`, but only in memory and with no worker."""
        self._follow(self._advance(self.ledger, desired), False)

    async def reconsider(self) -> None:
        # The offer is read at its turn, or it could undo a newer one that is ahead in the queue.
        await self.journal.change(lambda now: self._advance(now, now.offer) if now.offer else now)

    async def amend(self, bundle: str, change: Callable[[Entry], Entry]) -> None:
        await self.journal.change(lambda ledger: ledger.with_entry(bundle, change))

    async def note(self, bundle: str, entry: Entry, notes: Mapping[str, str]) -> None:
        def change(now: Entry) -> Entry:
            return replace(now, notes={**now.notes, **notes}) if now.run == entry.run else now

        if not notes.items() <= entry.notes.items():
            await self.amend(bundle, change)

    async def record_provenance(self, bundle: str, keys: Mapping[Key, Provenance]) -> None:
        entry = self.ledger.entries.get(bundle)
        unrecorded = keys.keys() - entry.provenance.keys() if entry else set()
        if not (entry and unrecorded):
            return
        found = {key: keys[key] for key in unrecorded & added_since_fallback(entry)}

        def change(now: Entry) -> Entry:
            handed = added_since_fallback(now) & found.keys()
            return replace(now, provenance={**{key: found[key] for key in handed}, **now.provenance})

        if found:
            await self.amend(bundle, change)

    async def check_ledger(self) -> None:
        await self.journal.check()

    async def approve(self, bundle: str, requests: Collection[Request]) -> None:
        """A removal's approval is kept in its tombstone. Any other is acted on at once, and kept in memory."""
        if bundle not in self.runs:
            return
        uids = {}
        for request in requests:
            if request.action == "delete" and request.key in self.ledger.entries[bundle].tombstones:
                uids[request.key] = request.uid
                continue
            self.approved.add((request.key, request.uid))
            if not request.uid and bundle in self.index.claims.get(request.key, ()):
                handover.award(self, request.key, bundle)
        for item in self.runs[bundle].items:
            item.failure = None
        await self.amend(bundle, partial(_approved, uids))
        self.wake(bundle)

    async def hold_strays(self) -> None:
        self._refresh_index()
        await self._strays.hold()

    def _advance(self, ledger: Ledger, desired: Desired) -> Ledger:
        def was_healthy(name: str) -> bool | None:
            return self.runs[name].was_healthy if name in self.runs else None

        def needs(manifest: Manifest) -> list[Key]:
            interpreters = self.cluster.interpreters
            # A script would hold up the event loop. The pruner still waits for such a kind's Pods.
            return (
                []
                if interpreters.blocks(manifest.api_version, manifest.key.kind)
                else needed_by(manifest, interpreters)
            )

        identify = self.cluster.link.catalog.identify
        return advance(
            ledger, desired, identify=identify, was_healthy=was_healthy, needs=needs, now=time.time()
        )

    def _follow(self, ledger: Ledger, loaded: bool) -> None:
        before, self.ledger = self.ledger, ledger
        self._tombstones = None
        offered = not loaded and ledger.offer is not before.offer
        self._crew.follow(before.entries, self._reindex(fresh=not loaded), offered=offered)
        self.cluster.ledger_changed()
        if offered:
            handover.hand_over_early(self)
            self.cluster.offered()
            for sibling in self.siblings():
                for name in (name for name, entry in sibling.ledger.entries.items() if entry.tombstones):
                    sibling.wake(name)
        if loaded:
            self._strays.searched = False
        if loaded and (self.running or self.lock.refusal):
            self.on_superseded()

    @property
    def _index_outdated(self) -> bool:
        return self.index.outdated(self.cluster.link.catalog, self.cluster.interpreters)

    def _reindex(self, *, fresh: bool) -> set[str]:
        cluster = self.cluster
        return self.index.follow(self.ledger.entries, cluster.link.catalog, cluster.interpreters, fresh=fresh)

    def _refresh_index(self) -> None:
        if self._index_outdated:
            for affected in self._reindex(fresh=self.desired is not None):
                self.wake(affected)

    async def _step(self, run: BundleRun, entry: Entry) -> Report:
        self._refresh_index()
        return await run.step(entry, self.cluster.gate(self, run.name, entry))

    async def _make_ledger_namespace(self) -> None:
        self.cluster.link.forget_namespaces()
        await self.cluster.link.ensure_namespace(self.cluster.link.ledger_namespace)


def _approved(uids: Mapping[Key, str], entry: Entry) -> Entry:
    stones = {
        key: replace(stone, hold=None, detail="", approved_uid=uids[key]) if key in uids else stone
        for key, stone in entry.tombstones.items()
    }
    return replace(entry, tombstones=stones)
