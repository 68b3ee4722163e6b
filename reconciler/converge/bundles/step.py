"""One pass over a release: hooks, readiness groups and waves, as far as they can go now."""

import time

from reconciler.api.errors import ReconcilerError
from reconciler.api.kinds import CRD, JOB
from reconciler.api.ledger import Entry
from reconciler.api.release import Manifest, Release
from reconciler.converge.applying import applier
from reconciler.converge.bundles import volumes
from reconciler.converge.bundles.hooks import Hooks, hooks_for
from reconciler.converge.bundles.order import order_of
from reconciler.converge.bundles.report import is_applied, is_available
from reconciler.converge.item import Item, Request
from reconciler.converge.ledger.store import Superseded
from reconciler.converge.scope import Blocked, RepoScope
from reconciler.plan.succession import EARLY, ONCE, RENDER_AGAIN
from reconciler.runtime.tasks import together


class Outdated(Exception):
    """A newer release arrived during the step."""


class Early(Blocked):
    """A dependency holds back a chart that has only just been rendered, and so was rendered without it."""


class Step:
    def __init__(self, repo: RepoScope, name: str, entry: Entry, hooks: Hooks, gate: Blocked | None) -> None:
        self._repo, self._name, self._entry, self._hooks = repo, name, entry, hooks
        self.gate = gate  # Why nothing new may be written.
        self._dependency_gate = gate
        self.began_at = time.monotonic()
        self.items: list[Item] = []
        self.contested: list[Request] = []
        self.error: ReconcilerError | None = None

    async def deploy(self, release: Release) -> None:
        if not self.gate and self._entry.noted(EARLY):
            self.gate = self._dependency_gate = Blocked("its dependencies are met, so it is rendered again")
            await self._repo.note(self._name, self._entry, {RENDER_AGAIN: self._entry.run})
        groups = await order_of(release, self._repo.cluster.interpreters)
        self._check_current()
        waves = [[self._own(wave) for wave in group] for group in groups]
        self.items = [item for group in waves for wave in group for item in wave]
        if not self.gate and release.hooks:
            await self._prepare(release)
        for number, group in enumerate(waves, 1):
            for wave in group:
                await self._converge(wave)
            if number < len(waves) and not self.gate:
                self._wait_for([item for wave in group for item in wave], "its readiness group")
        hooks_remain = self._has_hooks(release, "pre") or self._has_hooks(release, "post")
        if not (self.error or hooks_remain) and self.landed:
            self.gate = None  # It only held back what had not landed.
        await self._note_what_landed(release)
        if not self.gate and self.landed and self._has_hooks(release, "post"):
            self._wait_for(self._ready_before_hooks(release), "the hooks that follow")
            if not self.gate:
                await self._run_hooks(release, "post")

    @property
    def landed(self) -> bool:
        return all(map(is_applied, self.items))

    @property
    def awaits_dependency(self) -> bool:
        return self.gate is not None and self.gate is self._dependency_gate

    @property
    def hooks_done(self) -> int:
        return self._hooks.succeeded

    def awaited(self, release: Release) -> list[Item]:
        """What `helm --wait` waits for."""
        return [item for item in self.items if release.settings.wait_for_jobs or item.key.type != JOB]

    async def _prepare(self, release: Release) -> None:
        if self._has_hooks(release, "pre"):
            from_crds_folder = (
                i for i in self.items if i.key.type == CRD and i.manifest.policy.disable_updates
            )
            await self._converge(list(from_crds_folder))
            await self._run_hooks(release, "pre")
        elif self._entry.event == "install":  # This note is what makes the next release an upgrade.
            await self._repo.note(self._name, self._entry, {"pre-install": self._entry.run})
            self._check_current()

    def _own(self, wave: list[Manifest]) -> list[Item]:
        """The items of a wave that are this bundle's to write."""
        items = []
        for manifest in wave:
            if manifest.policy.disable_reconciliation:
                continue
            item = self._repo.index.item(self._name, manifest)
            if item.admits(self._name, manifest):
                items.append(item)
            elif not self._repo.yields(self._name, manifest.key):
                reason = f"it is also declared by bundle {item.bundle}, which came first; remove it from one of the two"
                self.contested.append(Request(action="take over", key=item.key, reason=reason, uid=""))
        return items

    async def _converge(self, items: list[Item]) -> None:
        self._check_current()
        gated = self.gate is not None
        await together(applier.converge(self._repo, i, gated=gated) for i in items if applier.needs_work(i))
        await together(
            volumes.excuse(self._repo.cluster.link, i) for i in items if volumes.is_pending_claim(i)
        )

    def _check_current(self) -> None:
        current = self._repo.ledger.entries.get(self._name)
        if current is None or current.run != self._entry.run:
            raise Outdated
        self._entry = current

    def _wait_for(self, items: list[Item], purpose: str) -> None:
        if late := next((item for item in items if not is_available(item)), None):
            failed = late.health.status == "Degraded" or (
                late.failure is not None and not late.failure.hopeful
            )
            self.gate = Blocked(f"waiting for {late.key} to be ready, for {purpose}", hopeful=not failed)

    def _has_hooks(self, release: Release, when: str) -> bool:
        event = f"{when}-{self._entry.event}"
        return bool(release.hooks and hooks_for(release, event)) and not self._entry.noted(event)

    async def _run_hooks(self, release: Release, when: str) -> None:
        try:
            await self._hooks.run(self._entry, release, f"{when}-{self._entry.event}")
        except Superseded:
            raise
        except Blocked as running:
            self.gate = running
        except ReconcilerError as error:
            self.gate, self.error = Blocked(str(error)), error
        self._check_current()

    def _ready_before_hooks(self, release: Release) -> list[Item]:
        if any(hook.after_ready for _, hook in hooks_for(release, f"post-{self._entry.event}")):
            return self.items
        return self.awaited(release) if release.settings.timeout_seconds or release.settings.atomic else []

    async def _note_what_landed(self, release: Release) -> None:
        notes = {
            ONCE + i.key.id: i.manifest.digest for i in self.items if i.manifest.may_vanish and i.confirmed
        }
        if not release.settings.correct_drift and self.landed:
            notes[applier.APPLIED] = self._entry.run
        if isinstance(self.gate, Early):
            notes[EARLY] = self._entry.run
        await self._repo.note(self._name, self._entry, notes)
        # These had our marks although the ledger did not know them, as after its loss.
        found = (item for item in self.items if item.introduced and item.view and not item.created)
        await self._repo.record_provenance(self._name, {item.manifest.key: "handed" for item in found})
