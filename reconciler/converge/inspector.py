"""Reduces a live object to what its item remembers: a fingerprint, a few facts, and health."""

import time
from collections.abc import Callable
from dataclasses import replace

from reconciler.api.annotations import INTENT_MARK
from reconciler.api.data import Json, Object, dig
from reconciler.converge import fields
from reconciler.converge.applying import adoption, hand_edits, recreation
from reconciler.converge.health import assess
from reconciler.converge.item import OTHER_WRITER, Item, View
from reconciler.converge.scope import ClusterScope
from reconciler.interpret.health import Health
from reconciler.runtime.workers import to_worker_thread

_MISSING = Health("Missing", "it is missing")
_UNJUDGED = Health("Progressing", "its health is being checked")


class Inspector:
    def __init__(self, site: ClusterScope, on_judged: Callable[[Item], None]) -> None:
        self._site, self._on_judged = site, on_judged
        self._unjudged: dict[Item, Object] = {}

    def observe(self, item: Item, live: Object | None) -> bool:
        """Says whether the item's fingerprint or health has changed."""
        fingerprint, health = item.seen_fingerprint, item.health
        if live is None:
            self._miss(item)
        else:
            item.view = _view(item, live)
            if item.confirmed is None and self._site.confirmations.take(item.view.fingerprint):
                item.confirmed, item.checked_at = item.view.fingerprint, time.monotonic()
            if not ("deletionTimestamp" in live["metadata"] and _has_finished(item)):
                self._judge(item, live)
        if item.seen_fingerprint != fingerprint and item.failure and not item.drift:
            item.failure = replace(item.failure, retry_at=0)
        return (fingerprint, health) != (item.seen_fingerprint, item.health)

    def _miss(self, item: Item) -> None:
        self._unjudged.pop(item, None)
        if item.view:
            item.forget()
        if not _has_finished(item):
            item.health = _MISSING

    def _judge(self, item: Item, live: Object) -> None:
        site, policy = self._site, item.manifest.policy
        if not (policy.readiness or item.follows_overrides or site.interpreters.blocks(*_type_of(live))):
            self._unjudged.pop(item, None)
            item.health, item.status = assess(live, item.manifest, item.settings, site.interpreters)
            return
        item.overrides_due = None
        if item.assessed != (revision := _revision(live)):
            item.assessed, item.health = revision, _UNJUDGED
        if item not in self._unjudged:
            site.activity(1)
            task = site.tasks.start(self._judge_in_a_thread(item), f"health of {item.key}")
            task.add_done_callback(lambda _: site.activity(-1))
        self._unjudged[item] = live

    async def _judge_in_a_thread(self, item: Item) -> None:
        """CEL and scripts may block. In a storm of updates, only the latest is judged."""

        def judge(live: Object) -> tuple[Health, Json, str | None]:
            health, status = assess(live, item.manifest, item.settings, self._site.interpreters)
            return health, status, item.overrides_outcome(live)

        while live := self._unjudged.get(item):
            result = await to_worker_thread(judge, live)
            if self._unjudged.get(item) is live:
                del self._unjudged[item]
                item.health, item.status, item.overrides_due = result
                self._on_judged(item)


def _view(item: Item, live: Object) -> View:
    manager, fingerprint = item.identity.manager, item.fingerprint(live)
    owned = fields.owned_by(live, manager)
    predecessors = adoption.predecessors(live, manager, taking_over=False)
    return View(
        fingerprint=fingerprint,
        still_owned=None if item.confirmed in (None, fingerprint) else owned,
        lens=item.lens,
        rival=_rival(item, live),
        owns_replicas=fields.owns_replicas(live, manager),
        headless=recreation.is_headless(live, manager),
        inherits=not owned or bool(predecessors) or hand_edits.any_shared(live, manager),
        extended=item.manifest.policy.replace and fields.extended_by_others(live, manager),
    )


def _rival(item: Item, live: Object) -> str:
    """A confined and an unconfined process keep their ledgers apart, and so cannot challenge each other."""
    intent = dig(live, "metadata", "annotations", INTENT_MARK) or item.intent
    rewritten = item.confirmed is not None and intent.partition(".")[0] != item.intent.partition(".")[0]
    rival = fields.last_rival(live, item.identity.manager)
    return rival or (OTHER_WRITER if rewritten else "")


def _has_finished(item: Item) -> bool:
    """A Job that is cleaned up keeps its verdict."""
    return item.manifest.may_vanish and item.health.status in ("Healthy", "Degraded")


def _type_of(live: Object) -> tuple[str, str]:
    return live["apiVersion"], live["kind"]


def _revision(live: Object) -> object:
    """An earlier verdict says nothing once this has changed. Not every kind has a generation."""
    metadata = live["metadata"]
    return metadata.get("uid"), metadata.get("generation"), dig(metadata, "annotations", INTENT_MARK)
