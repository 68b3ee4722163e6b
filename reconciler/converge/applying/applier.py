"""Brings one object to what the ledger says, asking the server as little as it can."""

import logging
import time

from reconciler.api.annotations import INTENT_MARK, REPO_LABEL
from reconciler.api.data import Object, dig
from reconciler.api.errors import ReconcilerError
from reconciler.api.kinds import NAMESPACE, Key
from reconciler.converge.applying import claimants, patches, repairs, versions, writer
from reconciler.converge.applying.desired import desired_body
from reconciler.converge.applying.retries import failure_of, retry_on_change
from reconciler.converge.health import HEALTHY
from reconciler.converge.item import Item, content
from reconciler.converge.ledger.store import Superseded
from reconciler.converge.link import refuse_own
from reconciler.converge.observer import Feed
from reconciler.converge.scope import Blocked, RepoScope
from reconciler.kube.errors import ApiError
from reconciler.plan.succession import ONCE
from reconciler.runtime import metrics
from reconciler.runtime.workers import to_worker_thread

log = logging.getLogger(__name__)

APPLIED = "applied"  # A note, kept only for bundles whose drift is not repaired.
_RACES = 4


def needs_work(item: Item) -> bool:
    if item.in_sync or (item.checked_at is not None and (item.view is None or item.manifest.is_patch)):
        item.failure = None
        return False
    return item.failure is None or item.failure.retry_at <= time.monotonic()


async def converge(repo: RepoScope, item: Item, *, gated: bool = False) -> None:
    """Leaves the outcome in the item. While `gated`, only what has already landed is repaired."""
    async with repo.cluster.link.locks.hold(item.key):
        current = item.manifest.is_patch or repo.index.items.get(item.key) is item
        if not current or not needs_work(item):
            return
        lens, attempt = item.lens, _Attempt(repo, item, gated)
        # A Namespace is also written on behalf of other bundles, and then its own must hear of it.
        item.attended = item.key.type != NAMESPACE
        try:
            await attempt.run()
            failure = None
        except Superseded:
            raise
        except ReconcilerError as error:
            if crd := repo.cluster.crd_for(item.key):
                retry_on_change(repo, item, crd.key)
            entry = repo.ledger.entries.get(item.bundle)
            failure = failure_of(
                item, error, crd, wrote=attempt.wrote, sensitive=entry is None or entry.sensitive
            )
            if attempt.wrote and not failure.hopeful:
                metrics.APPLIES.labels("failed").inc()
        finally:
            item.attended = False
        if item.lens == lens:
            item.failure = failure
        if item.confirmed is not None and needs_work(item):
            repo.wake(item.bundle)  # It has changed again already.


class _Attempt:
    """Works on the manifest as it was at the start. If a commit changes it meanwhile, another attempt follows."""

    def __init__(self, repo: RepoScope, item: Item, gated: bool) -> None:
        self._repo, self._item, self._gated = repo, item, gated
        self._cluster, self._link = repo.cluster, repo.cluster.link.acting_as(item.settings.service_account)
        self._lens, self._manifest = item.lens, item.manifest
        self._drifted = item.confirmed is not None
        # Overrides may ask for a new write although nobody has touched our fields.
        self._overriding = (
            self._drifted and item.follows_overrides and item.seen_fingerprint == item.confirmed
        )
        self._overrides_outcome: str | None = None
        self.wrote = False

    async def run(self) -> None:
        item = self._item
        resource = await self._link.resource(self._manifest.api_version, item.key.kind)
        if self._link.catalog.identify(item.key) != item.key:
            raise Blocked("its kind has only just appeared", hopeful=True, until=time.monotonic())
        self._link.check_bounds(item.key, item.settings)
        self._path = resource.path_of(item.key)
        if self._manifest.is_patch:
            if not self._gated:
                await patches.converge(self._repo, item, self._path)
            return None
        try:
            self._feed: Feed = await self._cluster.observer.feed(resource)
        except ApiError as error:
            if error.status == 404:
                await self._link.discovery.refresh()
            raise
        seen = self._feed.objects.get(item.key)
        if item.in_sync or (self._gated and not self._drifted and not (seen and seen.intent == item.intent)):
            return None
        if self._drifted:
            repairs.yield_to_a_fight(item)
            if seen is None or seen.intent != item.intent:
                await self._repo.check_ledger()  # Another process may have moved on to a newer commit.
        for races in range(_RACES):
            try:
                return await self._bring(read=races > 0 or self._must_read())
            except ApiError as error:
                migrated = await versions.migrate(self._link, self._path, item.identity.manager, error)
                if not (migrated or writer.is_race(error)) or races == _RACES - 1:
                    raise

    def _must_read(self) -> bool:
        item, seen = self._item, self._feed.objects.get(self._item.key)
        if seen is None:
            # A create fails if the object exists, so it needs no read when it is the likely next step.
            missed = self._drifted and item.settings.correct_drift and not self._manifest.may_vanish
            return self._manifest.policy.disable_updates or not (item.fresh or missed)
        unseen = seen.intent == item.intent and (item.view is None or item.view.lens != item.lens)
        strange = seen.repo != item.identity.label or seen.terminating
        return strange or unseen or writer.must_read_first(item)

    async def _bring(self, *, read: bool) -> None:
        item, seen = self._item, self._feed.objects.get(self._item.key)
        live = None
        if read:
            live = await self._link.client.get(self._path)
            self._feed.answered(item.key, live)
        if item.lens != self._lens:
            return None
        if item.in_sync and not self._overriding:
            item.checked_at = time.monotonic()
            return None
        if live is None and (read or seen is None):
            return await self._create()
        if live and (self._manifest.policy.disable_updates or self._is_expiring(live)):
            return self._confirm(live)
        if live:
            await self._check_writable(live)
        uid, intent = (seen.uid, seen.intent) if seen and not live else _uid_and_intent(live)
        await self._update(uid, live, applied_before=intent == item.intent or item.is_shared(live))

    async def _create(self) -> None:
        item = self._item
        if self._manifest.may_vanish and self._has_run():
            item.checked_at = time.monotonic()
            item.health = item.health if item.health.status == "Degraded" else HEALTHY
            return
        if self._only_reports():
            item.checked_at, item.drift = time.monotonic(), "it is missing"
            return
        body = await self._body(None)
        await self._make_namespace()
        self._wait_for_account()
        self.wrote = True
        with metrics.APPLY_SECONDS.time():
            try:
                created = await writer.create(self._link, self._path, item, body)
            except ApiError as error:
                if error.status == 404:
                    await self._find_what_is_missing(error)
                raise
        item.created = True
        self._written(created, "created")
        if self._drifted:
            repairs.record(self._cluster, item, None, created)

    def _is_expiring(self, live: Object) -> bool:
        return self._manifest.may_vanish and "deletionTimestamp" in live["metadata"] and self._has_run()

    def _has_run(self) -> bool:
        entry = self._repo.ledger.entries.get(self._item.bundle)
        noted = entry is not None and entry.notes.get(ONCE + self._item.key.id) == self._manifest.digest
        return noted or self._drifted

    async def _find_what_is_missing(self, error: ApiError) -> None:
        if error.missing_kind != "namespaces":
            return await self._link.discovery.refresh()
        namespace = _namespace(self._item.key)
        self._link.forget_namespaces()
        retry_on_change(self._repo, self._item, namespace)
        if self._drifted or self._cluster.wanted(namespace):
            raise Blocked(error.message, hopeful=self._item.failure is None) from None

    async def _make_namespace(self) -> None:
        item = self._item
        if not item.key.namespace:
            return
        for repo, declared in self._cluster.wanted(_namespace(item.key)):
            if needs_work(declared):
                await converge(repo, declared)
            if declared.view:
                return
        if item.settings.create_namespace and item.key.namespace == item.settings.namespace:
            await self._link.ensure_namespace(item.key.namespace)

    def _wait_for_account(self) -> None:
        """A token Secret's ServiceAccount may be in another bundle."""
        account = self._manifest.account
        if account is None:
            return
        declared = [item for _, item in self._cluster.wanted(account)]
        if declared and not any(
            item.view or item.manifest.policy.disable_reconciliation for item in declared
        ):
            retry_on_change(self._repo, self._item, account)
            attempts = self._item.failure.attempts if self._item.failure else 0
            raise Blocked(f"it waits for {account}", hopeful=attempts < _RACES)

    async def _check_writable(self, live: Object) -> None:
        refuse_own(live)
        if "deletionTimestamp" in live["metadata"]:
            message = "it is being deleted, and will be created again once it has gone"
            raise Blocked(message, hopeful=self._manifest.policy.recreate)
        await claimants.require_handover(self._repo, self._item, live)
        if dig(live, "metadata", "labels", REPO_LABEL) != self._repo.identity.label:
            # Once it has our marks, only the ledger can tell it from an object that this release created.
            await self._repo.record_provenance(self._item.bundle, {self._manifest.key: "adopted"})

    async def _update(self, uid: str, live: Object | None, *, applied_before: bool) -> None:
        item = self._item
        body = await self._body(live)
        view, before = item.view, self._feed.objects.get(item.key)
        if applied_before and (item.whole or not self._drifted) and await self._already_right(body, live):
            return None
        if self._only_reports():
            item.confirmed, item.overrides_sent = item.seen_fingerprint, self._overrides_outcome
            item.drift = f"it was changed by {item.rival}"
            return None
        self.wrote = True
        with metrics.APPLY_SECONDS.time():
            written = await writer.update(self._link, self._path, item, body, uid, live)
        if written is None:
            self._feed.answered(item.key, None)
            self._drifted = False
            return await self._create()
        changed = before is None or written["metadata"]["resourceVersion"] != str(before.version)
        self._written(written, "updated" if changed else "unchanged")
        if changed and self._overriding:
            item.count_repair()  # Overrides that never settle are a fight with ourselves.
        elif changed and (self._drifted or (applied_before and not item.is_shared(live))):
            repairs.record(self._cluster, item, view, written)

    async def _already_right(self, body: Object, live: Object | None) -> bool:
        """Lets the server say whether an apply would change anything. A dry run is not a write."""
        item, view = self._item, self._item.view
        if view is None or (view.extended and self._manifest.policy.replace):
            return False
        try:
            trial = await writer.apply(self._link, self._path, item, body, dry_run=True)
        except ApiError as error:
            if error.status != 422:
                raise
            return False
        if live and item.whole:
            right = item.fingerprint(trial) == item.fingerprint(live) or content(live) == content(trial)
        else:
            right = item.fingerprint(trial) == view.fingerprint
        if right and item.lens == self._lens:
            self._settle(view.fingerprint)
        return right

    def _only_reports(self) -> bool:
        entry = self._repo.ledger.entries.get(self._item.bundle)
        return not self._item.settings.correct_drift and entry is not None and entry.noted(APPLIED)

    async def _body(self, live: Object | None) -> Object:
        body = await desired_body(self._item, live, self._cluster.interpreters)
        if self._item.follows_overrides:
            self._overrides_outcome = await to_worker_thread(self._item.overrides_outcome, live)
        if self._item.lens != self._lens:
            raise Blocked("its manifest has just changed", hopeful=True)
        self._item.mark_or_share(body, live)
        return body

    def _written(self, live: Object, result: str) -> None:
        item = self._item
        metrics.APPLIES.labels(result).inc()
        self._repo.approved.discard((item.key, live["metadata"]["uid"]))
        self._confirm(live)
        log.debug("%s: %s %s", self._cluster.name, item.key, result)

    def _confirm(self, live: Object) -> None:
        item = self._item
        is_latest = self._feed.answered(item.key, live)
        if item.lens == self._lens:
            self._settle(item.view.fingerprint if is_latest and item.view else item.fingerprint(live))
            item.fresh = False

    def _settle(self, fingerprint: str) -> None:
        item = self._item
        item.confirmed, item.overrides_sent = fingerprint, self._overrides_outcome
        item.drift = ""
        # The watch may have shown the object's deletion before this answer came. Then it is still to be made.
        item.checked_at = time.monotonic() if item.view else None


def _namespace(key: Key) -> Key:
    return Key(*NAMESPACE, "", key.namespace)


def _uid_and_intent(live: Object | None) -> tuple[str, str]:
    return dig(live, "metadata", "uid"), dig(live, "metadata", "annotations", INTENT_MARK) or ""
