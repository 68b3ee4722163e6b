"""Runs a release's hooks as Helm would, one step at a time and across restarts."""

from typing import Literal

from reconciler.api.annotations import BUNDLE_MARK, INTENT_MARK, REPO_LABEL, Hook, asks_to_be_kept, is_hook
from reconciler.api.data import Object, dig, digest
from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.api.kinds import JOB, wave
from reconciler.api.release import Manifest, Release
from reconciler.apply import writer
from reconciler.apply.cache import ClusterCache
from reconciler.apply.objects import HOOK_INTENT, Blocked, TrackedObject
from reconciler.kube.errors import ApiError, describe, is_outage
from reconciler.ledger.entries import Entry
from reconciler.prune.filters import holds_data
from reconciler.state.deployments import RepoSync, RunMemory

Outcome = Literal["running", "succeeded", "failed"]
_WAITED_FOR = (JOB, ("", "Pod"))


class ReleaseFailed(ReconcilerError):
    """Trying the same release again would not help."""


def hooks_for(release: Release, event: str) -> list[tuple[Manifest, Hook]]:
    found = [(m, m.hook) for m in release.hooks if m.hook and event in m.hook.events]
    return sorted(found, key=lambda pair: (pair[1].weight, wave(pair[0].key), pair[0].key.name))


class Hooks:
    """Runs one bundle's hooks as far as one step can.

    The ledger records which events are done, and a hook's own mark says which run it is from.
    """

    def __init__(self, cache: ClusterCache, sync: RepoSync, bundle: str, memory: RunMemory) -> None:
        self._cache = cache
        self._sync = sync
        self._bundle = bundle
        self._kube = cache.kube
        self._succeeded = memory.hook_succeeded

    async def run(self, entry: Entry, release: Release, event: str) -> None:
        """Returns once all have succeeded. Raises Blocked while one runs, and ReleaseFailed."""
        hooks = hooks_for(release, event)
        if not hooks or entry.hooks_done(event):
            return
        if failure := entry.progress.hook_failures.get(event):
            raise ReleaseFailed(failure)
        self._kube = self._cache.kube.acting_as(release.settings.service_account)
        objects = [self._tracked(manifest, release) for manifest, _ in hooks]
        for index, (tracked, (_, hook)) in enumerate(zip(objects, hooks, strict=True)):
            try:
                outcome = await self._advance(entry, tracked, hook, event)
            except ApiError as error:
                message = f"the {event} hook {tracked.key}: {describe(error, secret=tracked.manifest.secret)}"
                if error.permanent:
                    raise ReleaseFailed(message) from None
                raise (TransientError if is_outage(error) else ReconcilerError)(message) from None
            if outcome == "running":
                raise Blocked(f"waiting for the {event} hook {tracked.key}", reconciling=True)
            if outcome == "failed":
                remedy = "see its log" if "delete" in event else "commit a fix, or raise forceSyncGeneration"
                failure = f"the {event} hook {tracked.key} failed; {remedy}"
                await self._record_progress(entry, hook_failures={event: failure})
                failed = [tracked] if hook.delete_on_failure else []
                await self._clean_up(failed + _disposable(objects[:index]))
                raise ReleaseFailed(failure)
        await self._record_progress(entry, hooks_done_in={event: entry.run})
        await self._clean_up(_disposable(objects))

    async def _record_progress(self, entry: Entry, **progress: dict[str, str]) -> None:
        await self._sync.journal.record_progress(self._bundle, entry, **progress)

    def _tracked(self, manifest: Manifest, release: Release) -> TrackedObject:
        tracked = TrackedObject(self._kube.mapper.identify(manifest.key), self._sync.identity)
        tracked.assign(self._bundle, manifest, release.settings, retains=False, fresh=True)
        return tracked

    async def _advance(self, entry: Entry, tracked: TrackedObject, hook: Hook, event: str) -> Outcome:
        """A hook that has gone with its outcome unknown runs again, since it may have failed."""
        # With the time, because a bundle that is removed and added again starts its runs afresh.
        run = (tracked.identity.label, entry.run, entry.released_at, event)
        mark = HOOK_INTENT + digest(tracked.manifest.digest, run)[:20]
        if entry.hooks_done(mark):
            return "succeeded"
        if mark not in self._succeeded:
            await self._look(tracked, hook, mark)
        if mark not in self._succeeded:
            return "running"
        outcome: Outcome = "succeeded" if self._succeeded[mark] else "failed"
        if outcome == "succeeded" and tracked.manifest.may_vanish:
            await self._record_progress(entry, hooks_done_in={mark: entry.run})
        return outcome

    async def _look(self, tracked: TrackedObject, hook: Hook, mark: str) -> None:
        resource = await self._kube.resource(tracked.manifest.api_version, tracked.key.kind)
        tracked.key = self._kube.mapper.identify(tracked.key)
        self._kube.check_bounds(tracked.key, tracked.settings)
        path = resource.path_of(tracked.key)
        await self._cache.informers.get(resource)
        self._listen(tracked, mark)
        live = await self._kube.client.get(path)
        if _mark_of(live) != mark and mark not in self._succeeded:
            live = await self._start(tracked, hook, path, live, mark)
        self._record(tracked, mark, live)

    def _record(self, tracked: TrackedObject, mark: str, live: Object | None) -> None:
        unsettled = live and _mark_of(live) == mark and mark not in self._succeeded
        if live and unsettled and (outcome := _outcome(tracked, live)) != "running":
            self._succeeded[mark] = outcome == "succeeded"

    def _listen(self, tracked: TrackedObject, mark: str) -> None:
        def seen(live: Object | None) -> None:
            self._record(tracked, mark, live)
            if mark not in self._succeeded:
                self._listen(tracked, mark)
            self._sync.enqueue(self._bundle)

        self._cache.on_change(tracked.key, seen, slot=(self._sync, self._bundle, Hooks))

    async def _start(
        self, tracked: TrackedObject, hook: Hook, path: str, old: Object | None, mark: str
    ) -> Object | None:
        """Returns None while the previous run's object is still going away."""
        body = await writer.desired_body(tracked, None, self._cache.interpreters)
        tracked.mark(body, mark)
        if old and not self._is_old_hook(tracked, old):
            raise ReleaseFailed(
                f"the hook {tracked.key} would replace an object that is no hook of ours; rename it"
            )
        if old and not await self._may_delete(old):
            return await self._kube.apply(path, body, tracked.identity.manager)
        if old and ("deletionTimestamp" in old["metadata"] or await self._make_way(tracked, hook, path, old)):
            return None
        if tracked.settings.create_namespace and tracked.key.namespace == tracked.settings.namespace:
            await self._kube.ensure_namespace(tracked.key.namespace)
        return await writer.create(self._kube, path, tracked, body)

    async def _make_way(self, tracked: TrackedObject, hook: Hook, path: str, old: Object) -> Object | None:
        """Deletes an earlier run's object. Returns it if finalizers are holding it."""
        outcome = _outcome(tracked, old)
        bundle = dig(old, "metadata", "annotations", BUNDLE_MARK)
        anothers = bundle != self._bundle and bundle in self._sync.ledger.entries
        if outcome == "running" and (anothers or _is_at_work(old)):  # It may be halfway through a migration.
            raise Blocked(f"waiting for an earlier run of the hook {tracked.key} to end", reconciling=True)
        # A newer commit or a restart can come between a hook and its clean-up.
        overdue = _mark_of(old) and (
            hook.delete_on_failure if outcome == "failed" else hook.delete_on_success
        )
        if not (hook.delete_before or overdue):
            raise ReconcilerError(f"the hook {tracked.key} is left from an earlier run; delete it")
        return await self._kube.delete(path, old)

    def _is_old_hook(self, tracked: TrackedObject, live: Object) -> bool:
        """Returns whether the object is our hook from another run, or one that Helm or Argo CD left."""
        owner = dig(live, "metadata", "labels", REPO_LABEL)
        return (
            owner in (None, tracked.identity.label)
            and is_hook(live["metadata"])
            and not self._cache.wanted(tracked.key)
        )

    async def _clean_up(self, objects: list[TrackedObject]) -> None:
        for tracked in reversed(objects):
            path = (await self._kube.resource(tracked.manifest.api_version, tracked.key.kind)).path_of(
                tracked.key
            )
            live = await self._kube.client.get(path)
            if live and (_mark_of(live) or "").startswith(HOOK_INTENT) and await self._may_delete(live):
                await self._kube.delete(path, live)

    async def _may_delete(self, live: Object) -> bool:
        return not (asks_to_be_kept(live["metadata"]) or await holds_data(self._cache, live))


def _disposable(objects: list[TrackedObject]) -> list[TrackedObject]:
    return [
        tracked for tracked in objects if tracked.manifest.hook and tracked.manifest.hook.delete_on_success
    ]


def _mark_of(live: Object | None) -> str | None:
    mark: str | None = dig(live, "metadata", "annotations", INTENT_MARK)
    return mark


def _is_at_work(live: Object) -> bool:
    """A hook that cannot start is not at work, and the next commit may be meant to fix it."""
    return bool(dig(live, "status", "ready")) or dig(live, "status", "phase") == "Running"


def _outcome(tracked: TrackedObject, live: Object) -> Outcome:
    if tracked.key.type not in _WAITED_FOR:
        return "succeeded"
    signs = {c.get("type") for c in dig(live, "status", "conditions") or () if c.get("status") == "True"}
    signs.add(dig(live, "status", "phase"))
    return "failed" if "Failed" in signs else "succeeded" if signs & {"Complete", "Succeeded"} else "running"
