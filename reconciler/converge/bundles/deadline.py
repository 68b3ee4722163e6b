"""`helm.timeoutSeconds` and `helm.atomic`, which concern a release only until it is first ready."""

import math
import time

from reconciler.api.ledger import Entry
from reconciler.api.release import Release
from reconciler.converge.bundles.hooks import ReleaseFailed
from reconciler.converge.bundles.report import is_applied, is_available
from reconciler.converge.bundles.step import Outdated, Step
from reconciler.converge.item import Item
from reconciler.converge.scope import Blocked, RepoScope
from reconciler.plan.succession import FAILED, FAILURE, HEALTHY, fallback_of

_ATOMIC_SECONDS = 300  # Helm's default.


class Deadline:
    """One release's. As under Helm, each hook and each wait for readiness gets the whole time."""

    def __init__(self, repo: RepoScope, bundle: str, entry: Entry, release: Release) -> None:
        self._repo, self._bundle, self._release = repo, bundle, release
        self._seconds = release.settings.timeout_seconds or release.settings.atomic * _ATOMIC_SECONDS
        self._over = not self._seconds or entry.noted(HEALTHY) or entry.event == "rollback"
        self._progress = -1
        self._ends_at = math.inf
        self._judged_at = -math.inf

    @property
    def due_at(self) -> float:
        """It stays due until a step has seen it pass, since it may pass in the middle of one."""
        return math.inf if self._over or self._judged_at >= self._ends_at else self._ends_at

    async def enforce(self, entry: Entry, step: Step) -> None:
        """Leaves its verdict in the step. Raises Outdated once it has begun a rollback."""
        self._judged_at = time.monotonic()
        if self._over:
            return
        if step.awaits_dependency:
            self._progress, self._ends_at = -1, math.inf
            return
        late = [item for item in step.awaited(self._release) if not is_available(item)]
        if not (step.gate or late) and step.landed:
            await self._repo.note(self._bundle, entry, {HEALTHY: entry.run})
            self._over = True
            return
        if (progress := sum(map(is_applied, step.items)) + step.hooks_done) > self._progress:
            self._progress, self._ends_at = progress, time.monotonic() + self._seconds
        atomic = self._release.settings.atomic and FAILED not in entry.notes
        if failure := self._failure(step, late):
            step.error, step.gate = ReleaseFailed(failure), step.gate and Blocked(failure)
            if atomic:
                await self._roll_back(entry, failure)
        elif atomic:  # Either way it ends by itself, so `sync` stays for it.
            step.gate = Blocked(str(step.gate or "waiting to be ready, or else to roll back"), hopeful=True)

    def _failure(self, step: Step, late: list[Item]) -> str | None:
        if isinstance(step.error, ReleaseFailed):
            return str(step.error)
        for item in step.items:
            if item.failure and item.failure.refused and item.failure.retry_at == math.inf:
                return f"{item.key}: {item.failure.message}"
        if self._judged_at < self._ends_at:
            return None
        culprits = ", ".join(str(item.key) for item in late if is_applied(item) or item.failure)
        return f"not ready after {self._seconds} seconds: {culprits or step.gate}"

    async def _roll_back(self, entry: Entry, failure: str) -> None:
        outcome = "rolled back" if fallback_of(entry) else "failed with no earlier release to go back to"
        notes = {FAILED: self._release.id, FAILURE: f"{outcome}, because {failure}"}
        await self._repo.note(self._bundle, entry, notes)
        await self._repo.reconsider()
        raise Outdated
