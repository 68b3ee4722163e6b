"""Reduces a live object to what its item remembers: a fingerprint, a few facts, and health."""

import asyncio
import time
from dataclasses import replace

from reconciler.converge import adoption, fields
from reconciler.converge.health import assess
from reconciler.converge.item import Item, View
from reconciler.converge.scope import ClusterScope
from reconciler.interpret.interpreters import Health
from reconciler.model.data import Object, dig

_MISSING = Health("Missing", "it is missing")


class Inspector:
    def __init__(self, site: ClusterScope) -> None:
        self._site = site
        self._unassessed: dict[Item, Object] = {}

    def observe(self, item: Item, live: Object | None) -> bool:
        before = item.view and item.view.fingerprint, item.health
        if live is None:
            self._unassessed.pop(item, None)
            item.checked_at = None if item.view else item.checked_at
            if not (item.manifest.may_vanish and item.health.status in ("Healthy", "Degraded")):
                item.health = _MISSING
            item.view = None
        else:
            item.view = self._view(item, live)
            if item.confirmed is None and self._site.confirmations.take(item.view.fingerprint):
                item.confirmed, item.checked_at = item.view.fingerprint, time.monotonic()
            self._assess(item, live)
        if (item.view and item.view.fingerprint) != before[0] and item.failure and not item.drift:
            item.failure = replace(item.failure, retry_at=0)
        return before != (item.view and item.view.fingerprint, item.health)

    def _view(self, item: Item, live: Object) -> View:
        manager = item.identity.manager
        return View(
            fingerprint=item.fingerprint(live),
            lens=item.lens,
            rival=fields.last_rival(live, manager),
            owns_replicas=dig(fields.owned_by(live, manager), "f:spec", "f:replicas") is not None,
            inherits=bool(adoption.predecessors(live, manager, taking_over=False)),
            extended=item.manifest.policy.replace and fields.extended_by_others(live, manager),
        )

    def _assess(self, item: Item, live: Object) -> None:
        if not self._site.interpreters.blocks(live["apiVersion"], live["kind"]):
            item.health, item.status = assess(live, item.manifest, item.settings, self._site.interpreters)
            return
        if item.assessed != (generation := (live["metadata"].get("uid"), live["metadata"].get("generation"))):
            item.assessed, item.health = generation, Health("Progressing", "its health is being checked")
        if item not in self._unassessed:
            self._site.activity(1)
            self._site.tasks.start(self._assess_by_script(item), f"health of {item.key}").add_done_callback(
                lambda _: self._site.activity(-1)
            )
        self._unassessed[item] = live

    async def _assess_by_script(self, item: Item) -> None:
        """Off the event loop. In a storm of updates, only the latest is judged."""
        while live := self._unassessed.get(item):
            result = await asyncio.to_thread(
                assess, live, item.manifest, item.settings, self._site.interpreters
            )
            if self._unassessed.get(item) is live:
                del self._unassessed[item]
                item.health, item.status = result
                for repo, _ in self._site.wanted(item.key):
                    repo.wake(item.bundle)
