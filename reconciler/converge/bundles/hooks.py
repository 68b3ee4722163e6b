"""Runs a release's hooks as Helm would, one step at a time and across restarts."""

from typing import Literal

from reconciler.api.annotations import BUNDLE_MARK, INTENT_MARK, REPO_LABEL, Hook, asks_to_be_kept, is_hook
from reconciler.api.data import Object, dig, digest
from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.api.kinds import JOB, wave
from reconciler.api.ledger import Entry
from reconciler.api.release import Manifest, Release
from reconciler.converge.applying import writer
from reconciler.converge.applying.desired import desired_body
from reconciler.converge.item import Item
from reconciler.converge.pruning.dependents import holds_data
from reconciler.converge.scope import Blocked, RepoScope
from reconciler.kube.errors import ApiError, describe, is_outage

HOOK_INTENT = "hook-"
Outcome = Literal["running", "succeeded", "failed"]
_WAITED_FOR = (JOB, ("", "Pod"))


class ReleaseFailed(ReconcilerError):
    """Trying the same release again would not help."""


def hooks_for(release: Release, event: str) -> list[tuple[Manifest, Hook]]:
    found = [(m, m.hook) for m in release.hooks if m.hook and event in m.hook.events]
    return sorted(found, key=lambda pair: (pair[1].weight, wave(pair[0].key), pair[0].key.name))


class Hooks:
    """One bundle's. The ledger notes which events are done; a hook's own mark says which run it is from."""

    def __init__(self, repo: RepoScope, bundle: str) -> None:
        self._repo, self._bundle, self._link = repo, bundle, repo.cluster.link
        self._outcomes: dict[str, Outcome] = {}  # By mark. A Job may clean itself up before we read it.
        self.succeeded = 0  # Only grows, as a sign of progress.

    async def run(self, entry: Entry, release: Release, event: str) -> None:
        """Returns once all have succeeded. Raises Blocked while one runs, and ReleaseFailed."""
        hooks = hooks_for(release, event)
        if not hooks or entry.noted(event):
            return
        if failure := entry.notes.get(f"{event}:failed"):
            raise ReleaseFailed(failure)
        self._link = self._repo.cluster.link.acting_as(release.settings.service_account)
        items = [self._item(manifest, release) for manifest, _ in hooks]
        for index, (item, (_, hook)) in enumerate(zip(items, hooks, strict=True)):
            try:
                outcome = await self._advance(entry, item, hook, event)
            except ApiError as error:
                words = describe(error, secret=item.manifest.secret)
                failed = (
                    ReleaseFailed
                    if error.permanent
                    else TransientError
                    if is_outage(error)
                    else ReconcilerError
                )
                raise failed(f"the {event} hook {item.key}: {words}") from None
            if outcome == "running":
                raise Blocked(f"waiting for the {event} hook {item.key}", hopeful=True)
            if outcome == "failed":
                remedy = "see its log" if "delete" in event else "commit a fix, or raise forceSyncGeneration"
                failure = f"the {event} hook {item.key} failed; {remedy}"
                await self._repo.note(self._bundle, entry, {f"{event}:failed": failure})
                await self._clean_up([item] * hook.delete_on_failure + _disposable(items[:index]))
                raise ReleaseFailed(failure)
        await self._repo.note(self._bundle, entry, {event: entry.run})
        self._outcomes.clear()
        await self._clean_up(_disposable(items))

    def _item(self, manifest: Manifest, release: Release) -> Item:
        item = Item(self._link.catalog.identify(manifest.key), self._repo.identity)
        item.assign(self._bundle, manifest, release.settings, retains=False, fresh=True)
        return item

    async def _advance(self, entry: Entry, item: Item, hook: Hook, event: str) -> Outcome:
        """A hook that has gone with its outcome unknown runs again, since it may have failed."""
        # With the time, because a bundle that is removed and added again starts its runs afresh.
        run = (item.identity.label, entry.run, entry.released_at, event)
        mark = HOOK_INTENT + digest(item.manifest.digest, run)[:20]
        if entry.noted(mark):
            return "succeeded"
        if mark not in self._outcomes:
            await self._look(item, hook, mark)
        outcome = self._outcomes.get(mark, "running")
        if outcome == "succeeded" and item.manifest.may_vanish:
            await self._repo.note(self._bundle, entry, {mark: entry.run})
        return outcome

    async def _look(self, item: Item, hook: Hook, mark: str) -> None:
        resource = await self._link.resource(item.manifest.api_version, item.key.kind)
        item.key = self._link.catalog.identify(item.key)
        self._link.check_bounds(item.key, item.settings)
        path = resource.path_of(item.key)
        await self._repo.cluster.observer.feed(resource)
        self._listen(item, mark)
        live = await self._link.client.get(path)
        if _mark_of(live) != mark and mark not in self._outcomes:
            live = await self._start(item, hook, path, live, mark)
        self._record(item, mark, live)

    def _record(self, item: Item, mark: str, live: Object | None) -> None:
        unsettled = live and _mark_of(live) == mark and mark not in self._outcomes
        if live and unsettled and (outcome := _outcome(item, live)) != "running":
            self._outcomes[mark] = outcome
            self.succeeded += outcome == "succeeded"

    def _listen(self, item: Item, mark: str) -> None:
        def seen(live: Object | None) -> None:
            self._record(item, mark, live)
            if mark not in self._outcomes:
                self._listen(item, mark)
            self._repo.wake(self._bundle)

        self._repo.cluster.on_change(item.key, seen, slot=self)

    async def _start(self, item: Item, hook: Hook, path: str, old: Object | None, mark: str) -> Object | None:
        """None while the previous run's object is still going away."""
        body = await desired_body(item, None, self._repo.cluster.interpreters)
        item.mark(body, mark)
        if old and not self._is_old_hook(item, old):
            raise ReleaseFailed(
                f"the hook {item.key} would replace an object that is no hook of ours; rename it"
            )
        if old and not await self._may_delete(old):
            return await self._link.apply(path, body, item.identity.manager)
        if old and ("deletionTimestamp" in old["metadata"] or await self._make_way(item, hook, path, old)):
            return None
        if item.settings.create_namespace and item.key.namespace == item.settings.namespace:
            await self._link.ensure_namespace(item.key.namespace)
        return await writer.create(self._link, path, item, body)

    async def _make_way(self, item: Item, hook: Hook, path: str, old: Object) -> Object | None:
        """Deletes an earlier run's object. Returns it if finalizers are holding it."""
        outcome, bundle = _outcome(item, old), dig(old, "metadata", "annotations", BUNDLE_MARK)
        anothers = bundle != self._bundle and bundle in self._repo.ledger.entries
        if outcome == "running" and (anothers or _is_at_work(old)):  # It may be halfway through a migration.
            raise Blocked(f"waiting for an earlier run of the hook {item.key} to end", hopeful=True)
        # A newer commit or a restart can come between a hook and its clean-up.
        overdue = _mark_of(old) and (
            hook.delete_on_failure if outcome == "failed" else hook.delete_on_success
        )
        if not (hook.delete_before or overdue):
            raise ReconcilerError(f"the hook {item.key} is left from an earlier run; delete it")
        return await self._link.delete(path, old)

    def _is_old_hook(self, item: Item, live: Object) -> bool:
        """Ours from another run, or left by Helm or Argo CD before us."""
        owner = dig(live, "metadata", "labels", REPO_LABEL)
        return (
            owner in (None, item.identity.label)
            and is_hook(live["metadata"])
            and not self._repo.cluster.wanted(item.key)
        )

    async def _clean_up(self, items: list[Item]) -> None:
        for item in reversed(items):
            path = (await self._link.resource(item.manifest.api_version, item.key.kind)).path_of(item.key)
            live = await self._link.client.get(path)
            if live and (_mark_of(live) or "").startswith(HOOK_INTENT) and await self._may_delete(live):
                await self._link.delete(path, live)

    async def _may_delete(self, live: Object) -> bool:
        return not (asks_to_be_kept(live["metadata"]) or await holds_data(self._repo.cluster, live))


def _disposable(items: list[Item]) -> list[Item]:
    return [item for item in items if item.manifest.hook and item.manifest.hook.delete_on_success]


def _mark_of(live: Object | None) -> str | None:
    mark: str | None = dig(live, "metadata", "annotations", INTENT_MARK)
    return mark


def _is_at_work(live: Object) -> bool:
    """Not so for one that cannot start, which the next commit may be meant to fix."""
    return bool(dig(live, "status", "ready")) or dig(live, "status", "phase") == "Running"


def _outcome(item: Item, live: Object) -> Outcome:
    if item.key.type not in _WAITED_FOR:
        return "succeeded"
    signs = {c.get("type") for c in dig(live, "status", "conditions") or () if c.get("status") == "True"}
    signs.add(dig(live, "status", "phase"))
    return "failed" if "Failed" in signs else "succeeded" if signs & {"Complete", "Succeeded"} else "running"
