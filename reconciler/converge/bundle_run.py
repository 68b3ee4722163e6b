"""One bundle on one cluster. A step does all that can be done now and returns; events bring the next."""

import math
import random
import time

from reconciler.converge.hooks import HookFailed, Hooks
from reconciler.converge.item import Item
from reconciler.converge.ledger_store import Superseded
from reconciler.converge.pruner import Pruner, Pruning
from reconciler.converge.report import Report, compose, is_applied, is_available
from reconciler.converge.scope import Blocked, Refused, RepoScope
from reconciler.converge.step import Outdated, Step
from reconciler.kube.backoff import Backoff
from reconciler.kube.errors import is_outage
from reconciler.model.errors import ReconcilerError
from reconciler.model.kinds import JOB
from reconciler.model.ledger import FAREWELL, Entry
from reconciler.model.release import Release
from reconciler.plan.succession import ADOPTED, FAILED, FAILURE, HEALTHY
from reconciler.telemetry import metrics

_ATOMIC_SECONDS = 300  # Helm's default.
_UNWATCHED_POLL_SECONDS = 5
_PATIENCE = 3


class BundleRun:
    def __init__(self, repo: RepoScope, name: str) -> None:
        self._repo, self.name = repo, name
        self._hooks = Hooks(repo, name)
        self._backoff = Backoff()
        self._run, self._began, self._was_ready = "", 0.0, False
        self.report = Report()
        self.was_healthy: bool | None = None  # At any time on this release; None before its first step.
        self.items: list[Item] = []
        self.next_step_at = math.inf

    async def step(self, entry: Entry, gate: Blocked | None) -> Report:
        """Raises Outdated or Superseded, after which another step follows."""
        if entry.run != self._run:
            self._run, self._began, self._was_ready = entry.run, time.monotonic(), False
        self._recheck_due_items()
        step, pruning = Step(self._repo, self.name, entry, self._hooks, gate), Pruning()
        try:
            if entry.release:
                await step.deploy(entry.release)
                await self._enforce_deadline(entry, entry.release, step)
            if entry.tombstones or entry.release is None:
                pruning = await self._prune(step)
        except Superseded:
            raise
        except Blocked as running:
            step.gate = running
        except ReconcilerError as error:
            step.error = error
        return self._conclude(entry, step, pruning)

    def _conclude(self, entry: Entry, step: Step, pruning: Pruning) -> Report:
        troubled = pruning.retry or (step.error is not None and not isinstance(step.error, HookFailed))
        passing = step.error is not None and is_outage(step.error) and self._backoff.attempts < _PATIENCE
        error = str(step.error) if step.error and not passing else None
        error = error or (str(step.gate) if isinstance(step.gate, Refused) else None)
        self.items = step.items
        report = compose(
            entry.release.id if entry.release else "",
            step.items,
            step.contested,
            pruning,
            error=(entry.release and entry.notes.get(FAILURE)) or error,
            waiting=str(step.error if passing else step.gate or "") or None,
            stuck=not passing and step.gate is not None and not step.gate.hopeful,
        )
        times = [item.failure.retry_at for item in step.items if item.failure]
        times += [due for item in step.items if (due := self._due_at(item))]
        if troubled:
            times.append(time.monotonic() + self._backoff.next_delay())
        else:
            self._backoff.reset()
        if entry.release and (seconds := _deadline(entry.release)) and not self._was_ready:
            times += [at for at in [self._began + seconds] if at > time.monotonic()]
        # What a gate holds back is tried again when the gate opens, not by the clock.
        self.next_step_at = min(
            (at for at in times if not step.gate or at > time.monotonic()), default=math.inf
        )
        return report

    def _due_at(self, item: Item) -> float | None:
        """When an object is to be read again although no watch has shown a change."""
        if item.checked_at is None:
            return None
        interval = item.manifest.policy.reconcile_interval
        unwatched = item.manifest.is_patch or item.manifest.policy.disable_updates
        if unwatched and not is_available(item):
            interval = min(interval or math.inf, _UNWATCHED_POLL_SECONDS)
        return interval and item.checked_at + interval * random.Random(item.checked_at).uniform(1, 1.1)

    def _recheck_due_items(self) -> None:
        for item in self.items:
            if (due := self._due_at(item)) and (lateness := time.monotonic() - due) >= 0:
                metrics.LATENESS_SECONDS.labels("reconcile-interval").observe(lateness)
                item.forget()

    async def _enforce_deadline(self, entry: Entry, release: Release, step: Step) -> None:
        """`helm.timeoutSeconds` and `helm.atomic`, which concern a release only until it is first ready."""
        seconds, atomic = _deadline(release), release.settings.atomic and FAILED not in entry.notes
        self._was_ready = self._was_ready or entry.noted(HEALTHY) or entry.event == "rollback"
        if not seconds or self._was_ready:
            return None
        if step.gate and not any(map(is_applied, step.items)) and entry.depends_on and not step.error:
            self._began = time.monotonic()  # The clock starts once its dependencies let it begin.
        watched = [item for item in step.items if release.settings.wait_for_jobs or item.key.type != JOB]
        if not step.gate and step.landed and all(map(is_available, watched)):
            self._was_ready = True
            return await self._repo.note(self.name, entry, {HEALTHY: entry.run})
        refused = [
            i for i in step.items if i.failure and i.failure.refused and i.failure.retry_at == math.inf
        ]
        if isinstance(step.error, HookFailed):
            failure = str(step.error)
        elif refused and refused[0].failure:
            failure = f"{refused[0].key}: {refused[0].failure.message}"
        elif time.monotonic() >= self._began + seconds:
            late = ", ".join(str(item.key) for item in watched if not is_available(item))
            failure = f"not ready after {seconds} seconds: {late or step.gate}"
        else:
            step.gate = step.gate or (
                Blocked("waiting to be ready, or else to roll back", hopeful=True) if atomic else None
            )
            return None
        step.error = HookFailed(failure)
        if atomic:
            before = {manifest.key for manifest in entry.previous.manifests} if entry.previous else set()
            found = {
                ADOPTED + i.manifest.key.id: "kept"
                for i in step.items
                if not i.created and i.manifest.key not in before
            }
            await self._repo.note(
                self.name, entry, {FAILED: release.id, FAILURE: f"rolled back, because {failure}", **found}
            )
            await self._repo.reconsider()
            raise Outdated

    async def _prune(self, step: Step) -> Pruning:
        entry = self._repo.ledger.entries.get(self.name)
        if entry is None:
            raise Outdated
        refused = next((item for item in step.items if item.failure and item.failure.refused), None)
        if step.gate and (step.gate.hopeful or not step.error):
            return Pruning(
                pending=dict.fromkeys(entry.tombstones, "it goes once the new objects have landed")
            )
        unsafe = None
        if refused or step.error:
            unsafe = (
                f"{refused.key if refused else 'its bundle'}, which may still need it, could not be updated"
            )
        farewell = entry.previous if FAREWELL in entry.notes else None

        async def before() -> None:
            if farewell:
                await self._hooks.run(entry, farewell, "pre-delete")

        pruning = await Pruner(self._repo, self.name).run(entry, unsafe, before)
        if (
            farewell
            and not (pruning.pending or pruning.errors)
            and (not pruning.held or entry.noted("pre-delete"))
        ):
            await self._hooks.run(entry, farewell, "post-delete")
            await self._repo.amend(self.name, lambda now: now.without_note(FAREWELL))
        return pruning


def _deadline(release: Release) -> int:
    return release.settings.timeout_seconds or (_ATOMIC_SECONDS if release.settings.atomic else 0)
