"""Objects with a repository's marks that its ledger has lost. They are shown, and never deleted unasked."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

from reconciler.api.annotations import REPO_LABEL
from reconciler.api.errors import ReconcilerError
from reconciler.api.ledger import Entry, Ledger, Tombstone
from reconciler.converge.bundles.hooks import HOOK_INTENT
from reconciler.converge.ledger.journal import Journal
from reconciler.converge.observer import Seen
from reconciler.converge.scope import RepoScope
from reconciler.kube.client import METADATA_LIST
from reconciler.kube.discovery import Resource
from reconciler.kube.errors import ApiError
from reconciler.runtime.tasks import together
from reconciler.runtime.worker import Worker


class Strays:
    def __init__(self, repo: RepoScope, journal: Journal) -> None:
        self._repo, self._journal = repo, journal
        self._worker = Worker("look for strays", self._step, repo.cluster.tasks, repo.cluster.activity)
        self.searched = False  # Among all kinds, since the ledger was last read.

    async def hold(self) -> None:
        if self._repo.desired is None or not self._repo.desired.complete:
            return
        if not self.searched and self._ledger_was_lost():
            await self._watch_every_marked_kind()
        self.searched = True
        if any(self._among_watched()):
            await self._journal.check()
            await self._journal.change(self._recorded)

    def hold_soon_after_a_loss(self) -> None:
        """Once the ledger has been rebuilt, a restart would no longer know that there was one."""
        if not self.searched and self._journal.store.condition != "whole":
            self._worker.wake()

    async def _step(self) -> float:
        with contextlib.suppress(ReconcilerError):  # The next full check tries again.
            await self.hold()
        return math.inf

    def _ledger_was_lost(self) -> bool:
        if (condition := self._journal.store.condition) == "missing":
            return any(item.view and not item.created for item in self._repo.index.items.values())
        return condition == "damaged"

    async def _watch_every_marked_kind(self) -> None:
        """It may have held kinds that Git no longer mentions, and so nothing watches."""
        link, observer = self._repo.cluster.link, self._repo.cluster.observer
        watched = {(resource.group, resource.kind) for resource in observer.feeds}
        query = {"labelSelector": f"{REPO_LABEL}={self._repo.identity.label}"}

        async def look(resource: Resource) -> None:
            with contextlib.suppress(ApiError):  # A kind that we may not list is one that we never applied.
                if await link.client.list(resource.path(link.confined_to), query, accept=METADATA_LIST):
                    await observer.feed(resource)

        await together(
            look(resource)
            for kind, resource in link.catalog.preferred.items()
            if resource.listable and kind not in watched and (resource.namespaced or not link.confined_to)
        )

    def _among_watched(self) -> Iterator[tuple[str, Tombstone]]:
        """A tombstone for each, with the bundle that its mark names."""
        repo, identify = self._repo, self._repo.cluster.link.catalog.identify
        buried = {identify(key) for entry in repo.ledger.entries.values() for key in entry.tombstones}
        for feed in list(repo.cluster.observer.feeds.values()):
            for key, seen in feed.objects.items():
                if key not in repo.index.items and key not in buried and self._was_ours_to_track(seen):
                    stone = Tombstone(
                        key=key, api_version=feed.resource.api_version, commit=repo.ledger.commit
                    )
                    yield seen.bundle, replace(stone, hold="stray", weighed=True)

    def _was_ours_to_track(self, seen: Seen) -> bool:
        desired = self._repo.desired
        if desired is None or seen.bundle in desired.unknown:  # That bundle may well still declare it.
            return False
        applied = seen.repo == self._repo.identity.label and seen.genuine and bool(seen.bundle)
        return applied and not seen.terminating and not seen.intent.startswith(HOOK_INTENT)

    def _recorded(self, ledger: Ledger) -> Ledger:
        entries = dict(ledger.entries)
        for bundle, stone in () if self._repo.changing else self._among_watched():
            entry = entries.get(bundle) or Entry(release=None)
            entries[bundle] = replace(entry, tombstones={stone.key: stone, **entry.tombstones})
        return replace(ledger, entries=entries)
