"""One bundle on one cluster. A step does all that can be done now and returns; events bring the next."""

import math
import time
from functools import partial

from reconciler.api.errors import ReconcilerError
from reconciler.api.ledger import BEGUN, FAREWELL, Entry
from reconciler.api.release import Release
from reconciler.converge.bundles import rechecks
from reconciler.converge.bundles.deadline import Deadline
from reconciler.converge.bundles.hooks import Hooks, ReleaseFailed
from reconciler.converge.bundles.report import Report, compose
from reconciler.converge.bundles.step import Outdated, Step
from reconciler.converge.item import Item
from reconciler.converge.ledger.store import Superseded
from reconciler.converge.pruning.pruner import Pruner, Pruning
from reconciler.converge.scope import Blocked, Refused, RepoScope
from reconciler.kube.errors import is_outage
from reconciler.plan.removal import FAILED_AT, POST_DELETE_FAILED
from reconciler.plan.succession import FAILURE
from reconciler.runtime.backoff import Backoff

_PATIENCE = 3  # Outages in a row that are still reported as a wait.


class BundleRun:
    def __init__(self, repo: RepoScope, name: str) -> None:
        self._repo, self.name = repo, name
        self._hooks = Hooks(repo, name)
        self._backoff = Backoff()
        self._run = ""
        self._deadline: Deadline | None = None
        self.report = Report()
        self.was_healthy: bool | None = None  # At any time on this release; None before its first step.
        self.items: list[Item] = []
        self.next_step_at = math.inf

    async def step(self, entry: Entry, gate: Blocked | None) -> Report:
        """Raises Outdated or Superseded, after which another step follows."""
        if entry.run != self._run:
            self._run = entry.run
            self._deadline = Deadline(self._repo, self.name, entry, entry.release) if entry.release else None
        rechecks.forget_due(self.items)
        step, pruning = Step(self._repo, self.name, entry, self._hooks, gate), Pruning()
        try:
            if self.report.outage:
                # Another process may have removed an object meanwhile, which a retry would create untracked.
                await self._repo.check_ledger()
            if entry.release and self._deadline:
                await step.deploy(entry.release)
                await self._deadline.enforce(entry, step)
            if entry.tombstones or entry.release is None:
                pruning = await self._prune(step)
        except Superseded:
            raise
        except Blocked as running:
            step.gate = running
        except ReconcilerError as error:
            step.error = error
        self.items = step.items
        report = self._report(entry, step, pruning)
        self.next_step_at = self._schedule(step, pruning)
        return report

    def _report(self, entry: Entry, step: Step, pruning: Pruning) -> Report:
        passing = step.error is not None and is_outage(step.error) and self._backoff.attempts < _PATIENCE
        error, gate = (None, Blocked(str(step.error), hopeful=True)) if passing else (step.error, step.gate)
        error = error or (gate if isinstance(gate, Refused) else None)
        return compose(
            entry.release.id if entry.release else "",
            step.items,
            step.contested,
            pruning,
            error=(entry.release and entry.notes.get(FAILURE)) or (str(error) if error else None),
            waiting=str(gate) if gate else None,
            stuck=gate is not None and not gate.hopeful,
            outage=str(step.error) if step.error and is_outage(step.error) else "",
        )

    def _schedule(self, step: Step, pruning: Pruning) -> float:
        times = [item.failure.retry_at for item in step.items if item.failure]
        times += map(rechecks.due_at, step.items)
        if self._deadline:
            times.append(self._deadline.due_at)
        if pruning.retry or (step.error and not isinstance(step.error, ReleaseFailed)):
            times.append(time.monotonic() + self._backoff.next_delay())
        else:
            self._backoff.reset()
        # What a gate holds back is tried again when the gate opens, not by the clock.
        return min((at for at in times if not step.gate or at > step.began_at), default=math.inf)

    async def _prune(self, step: Step) -> Pruning:
        entry = self._repo.ledger.entries.get(self.name)
        if entry is None:
            raise Outdated
        if step.gate and (step.gate.hopeful or not step.error):
            reason = "it goes once the new objects have landed"
            return Pruning(pending=dict.fromkeys(entry.tombstones, reason))
        departed = entry.previous if FAREWELL in entry.notes else None
        pre_delete = partial(self._hooks.run, entry, departed, "pre-delete") if departed else None
        pruning = await Pruner(self._repo, self.name, entry).run(_why_pruning_is_unsafe(step), pre_delete)
        entry = self._repo.ledger.entries.get(self.name)
        if departed and entry and FAREWELL in entry.notes and not (pruning.pending or pruning.errors):
            step.error = await self._run_post_delete(entry, departed, pruning)
        return pruning

    async def _run_post_delete(
        self, entry: Entry, release: Release, pruning: Pruning
    ) -> ReleaseFailed | None:
        if pruning.held and not entry.noted("pre-delete"):
            return None
        # Objects that ceased to be ours in any other way live on, and a hook would tear down what they use.
        were_deleted = entry.notes[FAREWELL] == BEGUN or entry.noted("pre-delete") or not release.declared()
        try:
            if were_deleted:
                await self._hooks.run(entry, release, "post-delete")
        except ReleaseFailed as failure:
            failed_at = entry.notes.get(FAILED_AT, self._repo.ledger.commit)
            await self._repo.note(self.name, entry, {POST_DELETE_FAILED: str(failure), FAILED_AT: failed_at})
            return ReleaseFailed(f"the bundle is removed, but {failure}")
        await self._repo.amend(self.name, lambda now: now.without_note(FAREWELL))
        return None


def _why_pruning_is_unsafe(step: Step) -> str | None:
    refused = next((item.key for item in step.items if item.failure and item.failure.refused), None)
    if refused or step.error:
        return f"{refused or 'its bundle'}, which may still need it, could not be updated"
    return None
