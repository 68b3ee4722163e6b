"""What one repository wants on one cluster: every variant resolved, each at its own pace."""

import asyncio
import logging
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from functools import partial

from reconciler.api.errors import InputError, InputErrors, ReconcilerError, TransientError
from reconciler.api.kinds import Key
from reconciler.api.ledger import Desired, Entry, Ledger, Unknown
from reconciler.pipeline.resolving.renames import find_renames
from reconciler.pipeline.resolving.resolver import Resolver
from reconciler.pipeline.resolving.rights import Awaited
from reconciler.pipeline.resolving.staying import only_diffed, staying
from reconciler.pipeline.resolving.tailoring import BORROWS
from reconciler.pipeline.revision import Revision, Variant
from reconciler.plan.placement.federation import NotFederated
from reconciler.plan.succession import approximate
from reconciler.runtime.tasks import Tasks, take_turn

log = logging.getLogger(__name__)

_AT_A_TIME = 50  # Bundles started in one turn of the event loop.


@dataclass(slots=True, eq=False)
class _Wish:
    variant: Variant
    outcome: Entry | ReconcilerError | None = None
    task: asyncio.Task[None] | None = None


class Wishes:
    def __init__(self, tasks: Tasks, resolved: Callable[[], None], activity: Callable[[int], None]) -> None:
        """`resolved` is called when a bundle that outlasted the patience has finished."""
        self._tasks, self._resolved, self._activity = tasks, resolved, activity
        self._wishes: dict[str, _Wish] = {}
        self._dependants: dict[str, set[str]] = {}  # By the name that they wait for, or "" for a selector.
        self._waiting = False
        self._scan: object = None

    def variant(self, name: str) -> Variant | None:
        return self._wishes[name].variant if name in self._wishes else None

    def outcome(self, variant: Variant) -> Entry | ReconcilerError | None:
        wish = self._wishes.get(variant.bundle.name)
        return wish.outcome if wish and wish.variant is variant else None

    def dependants(self, bundle: str) -> set[str]:
        """The bundles that may depend on this one."""
        return self._dependants.get(bundle, set()) | self._dependants.get("", set())

    def forget(
        self,
        which: Callable[[Variant, Entry | ReconcilerError | None], object] = lambda *_: True,
        among: Set[str] | None = None,
    ) -> None:
        wishes = self._wishes if among is None else {n: self._wishes[n] for n in among if n in self._wishes}
        for name in [name for name, wish in wishes.items() if which(wish.variant, wish.outcome)]:
            wish = self._wishes.pop(name)
            for dependency in wish.variant.bundle.spec.depends_on:
                self._dependants[dependency.name].discard(name)
            if wish.task:
                wish.task.cancel()

    def forget_outages(self) -> None:
        self.forget(lambda _, outcome: _is_outage(outcome))

    @property
    def troubled(self) -> bool:
        return any(_is_outage(wish.outcome) for wish in self._wishes.values())

    @property
    def troubled_by_outage(self) -> bool:
        """Unlike `troubled`, it leaves out failures that waiting is not likely to end."""
        return any(isinstance(wish.outcome, TransientError) for wish in self._wishes.values())

    @property
    def awaits_cluster(self) -> int:
        """How many bundles lack something that another bundle may yet put on the cluster."""
        return sum(
            isinstance(w.outcome, Awaited)
            or (_is_outage(w.outcome) and bool(w.variant.options.helm.values_from))
            for w in self._wishes.values()
        )

    async def desired(
        self,
        revision: Revision,
        ledger: Ledger,
        resolver: Resolver,
        scope: str,
        patience: float | None = None,
    ) -> Desired:
        """Bundles that take longer than `patience` are unknown for now, so that they delay no other."""
        variants = dict(revision.variants_on(resolver.cluster.ref))
        self.forget(lambda variant, _: variants.get(variant.bundle.name) is not variant)
        if self._scan is not revision.scanned:
            self._scan = revision.scanned
            self.forget(lambda _, outcome: _borrows(outcome))
        unknown = staying(revision, resolver.cluster.ref, ledger, variants) | _scan_failures(revision, ledger)
        moves, doubtful, counts = await find_renames(revision, variants, ledger, resolver, unknown)
        unedited: dict[Key, str] = {}
        for name in ledger.entries.keys() - counts.keys() - unknown.keys() - set(moves.values()):
            if ledger.entries[name].release:
                unedited |= await resolver.releases.leftovers.of_departed(revision, ledger.entries[name])
        started = []
        self._waiting = True
        for count, name in enumerate(variants.keys() - self._wishes.keys()):
            if count % _AT_A_TIME == 0:
                await take_turn()
            wish = self._wishes[name] = _Wish(variants[name])
            for dependency in wish.variant.bundle.spec.depends_on:
                self._dependants.setdefault(dependency.name, set()).add(name)
            old = ledger.entries.get(moves.get(name, name))
            wish.task = self._tasks.start(self._resolve(wish, revision, resolver, old), f"render {name}")
            self._activity(1)
            wish.task.add_done_callback(lambda _: self._activity(-1))
            started.append(wish.task)
        if started:
            await self._wait(started, patience)
        else:  # Late results come close together, and had better share a write.
            late = [wish.task for wish in self._wishes.values() if wish.task]
            await self._wait(late, patience and patience / 4)

        wanted = {}
        for name, variant in variants.items():
            wish = self._wishes.get(name) or _Wish(variant)
            if (
                isinstance(wish.outcome, Entry)
                and resolver.writes
                and variant.bundle.spec.discovery == "enabled"
            ):
                unknown[name] = only_diffed(wish.outcome)
            elif isinstance(wish.outcome, Entry):
                if wish.outcome.clusters != (count := approximate(revision.cluster_counts[name])):
                    wish.outcome = replace(wish.outcome, clusters=count)
                wanted[name] = wish.outcome
            else:
                unknown[name] = _unknown(revision, variant, wish.outcome)
        return Desired(
            commit=revision.snapshot.commit,
            committed_at=revision.snapshot.committed_at,
            scope=scope,
            lineage=revision.snapshot.lineage,
            unedited=unedited,
            wanted=wanted,
            unknown=unknown,
            cluster_counts=counts,
            moves=moves,
            doubtful_moves=doubtful,
            scan_failed=bool(revision.scan.errors),
        )

    async def _wait(self, tasks: list[asyncio.Task[None]], patience: float | None) -> None:
        try:
            if tasks:
                await asyncio.wait(tasks, timeout=patience)
        finally:
            self._waiting = False

    async def _resolve(self, wish: _Wish, revision: Revision, resolver: Resolver, old: Entry | None) -> None:
        try:
            wish.outcome = await resolver.cleared(revision, wish.variant, old)
        except ReconcilerError as error:
            wish.outcome = error
        except Exception:
            log.exception("internal error while rendering bundle %s", wish.variant.bundle.name)
            wish.outcome = ReconcilerError("internal error while rendering; see the log")
        wish.task = None
        if self._scan is not revision.scanned and _borrows(wish.outcome):
            self.forget(among={wish.variant.bundle.name})
            return self._resolved()
        if not self._waiting:
            self._resolved()


def _borrows(outcome: object) -> bool:
    """Whether it depends on a FederatedNamespace that another bundle holds, or may come to."""
    return isinstance(outcome, NotFederated) or (
        isinstance(outcome, Entry) and outcome.origin.input.endswith(BORROWS)
    )


def _is_outage(outcome: object) -> bool:
    return isinstance(outcome, ReconcilerError) and not isinstance(outcome, InputError | InputErrors)


def _unknown(revision: Revision, variant: Variant, error: object) -> Unknown:
    message = str(error) if error else None
    if variant.recipe is None:
        return Unknown(error=message)
    return Unknown(error=message, may_contain=partial(variant.recipe.may_contain, revision.snapshot.tree))


def _scan_failures(revision: Revision, ledger: Ledger) -> dict[str, Unknown]:
    """A bundle whose options cannot be read may have had another name than its path gives."""
    failures = revision.scan.failures
    if not failures:
        return {}
    gone = {
        e.origin.directory: name
        for name, e in ledger.entries.items()
        if e.release and name not in revision.placed
    }
    return {
        name if name in ledger.entries else gone.get(failure.directory, name): Unknown(
            error=str(failure.error)
        )
        for name, failure in failures.items()
    }
