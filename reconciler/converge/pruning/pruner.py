"""Works through one bundle's tombstones: which are held, which must wait, and in what order the rest go."""

import math
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

from reconciler.api.errors import ReconcilerError
from reconciler.api.kinds import MOUNTED, SECRET, Key, wave
from reconciler.api.ledger import BEGUN, FAREWELL, Entry, Tombstone
from reconciler.converge.item import Item, Request
from reconciler.converge.ledger.store import Superseded
from reconciler.converge.observer import Feed, Seen, Unlistable
from reconciler.converge.pruning import addresses, removal
from reconciler.converge.pruning.doubts import Doubts
from reconciler.converge.pruning.in_use import InUse, Use
from reconciler.converge.pruning.objections import Objection
from reconciler.converge.scope import Blocked, RepoScope
from reconciler.kube.errors import describe
from reconciler.plan.succession import is_rolled_back
from reconciler.runtime.tasks import together

_UNSEEN = "unseen"  # In place of a UID, so that the approval can delete nothing.


@dataclass(slots=True)
class Pruning:
    """Where each tombstone stands after a pass."""

    held: list[Request] = field(default_factory=list)
    pending: dict[Key, str] = field(default_factory=dict)
    errors: dict[Key, str] = field(default_factory=dict)
    hopeful: bool = False
    retry: bool = False


class Pruner:
    """One pass."""

    def __init__(self, repo: RepoScope, bundle: str, entry: Entry) -> None:
        self._repo, self._bundle, self._entry = repo, bundle, entry
        self._remover = removal.Remover(repo, self._wake_on)
        self._doubts, self._outcome = Doubts(repo), Pruning()
        self._in_use = InUse(repo, bundle, entry)
        self._feeds: dict[Key, Feed] = {}
        self._watched: set[Key] = set()
        self._changes: dict[Tombstone, Tombstone | None] = {}

    async def run(self, unsafe: str | None, pre_delete: Callable[[], Awaitable[None]] | None) -> Pruning:
        """`unsafe` says why only approved removals may happen now. `pre_delete` runs the bundle's hooks."""
        stones = list(self._entry.tombstones.values())
        verdicts = await together(self._is_due(stone, unsafe) for stone in stones)
        due = {stone for stone, is_due in zip(stones, verdicts, strict=True) if is_due}
        if pre_delete and not all(stone.keep for stone in due):
            due = await self._after_hooks(due, pre_delete)
        await self._remove_in_order(stones, due)
        if self._changes:
            await self._repo.amend(self._bundle, self._settle)
            self._retry_refused(unsafe)
        return self._outcome

    def _refused(self) -> list[Item]:
        return [item for item in self._repo.index.items.values() if item.failure and item.failure.refused]

    def _retry_refused(self, unsafe: str | None) -> None:
        """What has gone may have held the port, host name or quota for which another object was refused."""
        gone = {stone.key.type for stone, left in self._changes.items() if left is None}
        if (gone and unsafe) or addresses.SERVICE in gone:
            for item in self._refused():
                if item.failure and item.failure.retry_at < math.inf:
                    item.failure = None
                    self._repo.wake(item.bundle)

    def _settle(self, entry: Entry) -> Entry:
        stones = (self._changes.get(stone, stone) for stone in entry.tombstones.values())
        return replace(entry, tombstones={stone.key: stone for stone in stones if stone})

    async def _is_due(self, stone: Tombstone, unsafe: str | None) -> bool:
        """If it is not, the outcome says why."""
        if stone.hold == "handed" and self._entry.release and is_rolled_back(self._entry):
            return False  # It is still in Git, so there is nothing to approve.
        try:
            feed = await removal.feed_for(self._repo, stone)
        except Unlistable as error:
            self._out_of_sight(stone, error)
            return False
        except ReconcilerError as error:
            self._failed(stone, error)
            return False
        if feed is None:
            self._changes[stone] = None
            return False
        self._feeds[stone.key] = feed
        seen = self._seen(stone)
        self._watch(stone, seen)
        if moving := self._doubts.known_move(stone.key):
            self._outcome.pending[stone.key] = moving  # No approval is meant for this.
            return False
        if seen and seen.repo == self._repo.identity.label and removal.invite_claimants(self._repo, stone):
            self._wait_while(Use("it moves to another repository", unwatched=True), [stone])
            return False
        if unsafe and stone.key.type == addresses.SERVICE:
            refused = [item for item in self._refused() if item.bundle == self._bundle]
            if await addresses.makes_way(self._repo, feed.resource.path_of(stone.key), refused):
                unsafe = None
        delay, doubt = self._doubts.delay, unsafe or self._doubts.possible_move(stone.key)
        if stone.approved_uid or not (stone.hold or delay or doubt):
            return True
        if not self._is_live_and_ours(seen):
            await self._remove(stone, may_delete=False)  # There may be nothing left to hold.
        elif stone.keep or (delay and not stone.hold):
            self._outcome.pending[stone.key] = str(delay or doubt)
        else:
            self._hold(stone, ", and ".join(filter(None, (stone.reason, doubt))))
        return False

    def _out_of_sight(self, stone: Tombstone, error: Unlistable) -> None:
        """It may never have been applied, for want of the same right. Only an operator can tell."""
        if stone.approved_uid == _UNSEEN:
            self._changes[stone] = None
        else:
            reason = f"it cannot be looked for: {error}, or approve to stop tracking it"
            self._outcome.held.append(Request(action="delete", key=stone.key, reason=reason, uid=_UNSEEN))
            self._outcome.retry = True

    def _seen(self, stone: Tombstone) -> Seen | None:
        return self._feeds[stone.key].objects.get(self._repo.cluster.link.catalog.identify(stone.key))

    def _is_live_and_ours(self, seen: Seen | None) -> bool:
        return seen is not None and not seen.terminating and seen.repo == self._repo.identity.label

    def _watch(self, stone: Tombstone, seen: Seen | None) -> None:
        """Our own reads show the object too. Waking on those would retry a refused deletion without pause."""

        def shown(_: object) -> None:
            if self._seen(stone) == seen:
                self._watch(stone, seen)
            else:
                self._repo.wake(self._bundle)

        key = self._repo.cluster.link.catalog.identify(stone.key)
        self._watched.add(key)
        self._repo.cluster.on_change(key, shown, slot=(self._repo, self._bundle))

    def _wake_on(self, key: Key) -> None:
        """For another bundle's object, which a Namespace or CRD of this one waits for."""
        if key not in self._watched:
            repo, bundle = self._repo, self._bundle
            repo.cluster.on_change(key, lambda _: repo.wake(bundle), slot=(repo, bundle))

    def _hold(self, stone: Tombstone, reason: str) -> None:
        if seen := self._seen(stone):
            self._outcome.held.append(Request(action="delete", key=stone.key, reason=reason, uid=seen.uid))

    async def _use_of(self, stone: Tombstone) -> Use | None:
        if stone.keep or not self._is_live_and_ours(self._seen(stone)):
            return None
        return await self._in_use.use_of(stone)

    async def _remove_unless_in_use(self, stone: Tombstone) -> None:
        try:
            use = await self._use_of(stone)
        except ReconcilerError as error:
            return self._failed(stone, error)
        if use:
            return self._wait_while(use, [stone])
        return await self._remove(stone)

    def _wait_while(self, use: Use, stones: Collection[Tombstone]) -> None:
        cluster = self._repo.cluster
        cluster.wake_on_any_ledger(self._repo, self._bundle)
        self._outcome.retry |= use.unwatched
        if use.user:
            self._wake_on(user := cluster.link.catalog.identify(use.user))
            seen = (feed.objects.get(user) for feed in cluster.observer.feeds.values())
            self._outcome.hopeful |= any(each.terminating for each in seen if each)
        for stone in stones:
            if use.lasting:
                self._hold(stone, use.reason)
            else:
                self._outcome.pending[stone.key] = use.reason

    async def _decide_on_hooks(self, due: set[Tombstone]) -> Literal["run", "skip", "wait"]:
        """Delete hooks run only if the release's objects are really about to go."""
        fates = set()
        for stone in due:
            try:
                fates.add(
                    "kept" if stone.keep else await self._remover.foresee(stone, self._feeds[stone.key])
                )
            except Objection as objection:
                self._object_to(stone, objection)
        if "moves" in fates:
            return "skip"
        # A volume may well outlast its release, so only other holds count.
        undecided = [
            stone
            for stone in self._entry.tombstones.values()
            if (left := self._changes.get(stone, stone)) and left not in due
            if not left.keep and left.hold != "data"
        ]
        going = [stone for stone in due if stone not in self._changes]
        if undecided:
            self._wait_for_hooks(undecided[0], going)
            return "wait"
        approved = all(stone.approved_uid or stone.keep for stone in going)
        if use := self._in_use.use_of_bundle(approved=approved) or self._in_use.use_as_operator():
            self._wait_while(use, going)
            return "wait"
        for stone in (stone for stone in going if stone.key.type in MOUNTED):
            if (use := await self._use_of(stone)) and use.lasting:
                self._wait_while(use, [stone])
                self._wait_for_hooks(stone, [other for other in going if other is not stone])
                return "wait"
        return "run" if "goes" in fates else "skip"

    def _wait_for_hooks(self, undecided: Tombstone, waiting: Collection[Tombstone]) -> None:
        self._wait_while(Use(f"its bundle's delete hooks come first, and wait for {undecided.key}"), waiting)

    async def _after_hooks(self, due: set[Tombstone], hooks: Callable[[], Awaitable[None]]) -> set[Tombstone]:
        """What is still due once they have had their turn."""
        entry = self._entry
        if entry.notes[FAREWELL] != BEGUN:
            decision = await self._decide_on_hooks(due)
            if decision == "wait":
                return set()
            if decision == "skip":
                await self._repo.amend(self._bundle, lambda now: now.without_note(FAREWELL))
                return due - self._changes.keys()
            await self._repo.note(self._bundle, entry, {FAREWELL: BEGUN})
        try:
            await hooks()
        except Superseded:
            raise
        except Blocked as running:
            self._outcome.pending.update({stone.key: str(running) for stone in due})
            self._outcome.hopeful = True
            return set()
        except ReconcilerError as error:
            for stone in (stone for stone in due if stone.unopposed):
                self._hold(stone, str(error))
            return {stone for stone in due if not stone.unopposed}
        return due

    async def _remove_in_order(self, stones: Collection[Tombstone], due: set[Tombstone]) -> None:
        """Each deletion group waits until the one before has gone. Within one, waves run in reverse."""
        blocker: Tombstone | None = None
        for _, members in groupby(sorted(stones, key=_rank), _rank):
            batch = list(members)
            if blocker:
                self._wait_for(blocker, due.intersection(batch))
                continue
            await together(self._remove_unless_in_use(stone) for stone in batch if stone in due)
            for stone in (stone for stone in batch if self._changes.get(stone, stone) and not stone.keep):
                if stone.group is not None:
                    blocker = stone

    def _wait_for(self, blocker: Tombstone, waiting: Collection[Tombstone]) -> None:
        seen = self._seen(blocker) if blocker.key in self._feeds else None
        for stone in waiting:
            self._outcome.pending[stone.key] = f"waiting for {blocker.key} to go"
            self._outcome.hopeful |= seen is not None and seen.terminating

    async def _remove(self, stone: Tombstone, *, may_delete: bool = True) -> None:
        seen, result = self._seen(stone), "terminating"
        try:
            if not (seen and seen.terminating):
                result = await self._remover.remove(stone, self._feeds[stone.key], may_delete=may_delete)
        except Superseded:
            raise
        except Objection as objection:
            return self._object_to(stone, objection)
        except removal.Claimed as claim:
            if not stone.claimed:  # An approval that was given for another reason does not cover this one.
                self._changes[stone] = replace(stone, claimed=True, approved_uid=None)
            return self._wait_while(Use(str(claim), lasting=True), [stone])
        except ReconcilerError as error:
            return self._failed(stone, error)
        if result == "terminating":
            self._outcome.pending[stone.key] = "it is being deleted, and waits for its finalizers"
        elif result == "done":
            self._changes[stone] = None

    def _object_to(self, stone: Tombstone, objection: Objection) -> None:
        self._changes[stone] = replace(stone, hold="live", detail=str(objection), approved_uid=None)
        self._hold(stone, str(objection))

    def _failed(self, stone: Tombstone, error: ReconcilerError) -> None:
        self._outcome.retry = True
        if isinstance(error, Blocked):
            self._outcome.pending[stone.key] = str(error)
            self._outcome.hopeful |= error.hopeful
        else:
            secret = stone.key.type == SECRET or self._entry.sensitive
            self._outcome.errors[stone.key] = describe(error, secret=secret)


def _rank(stone: Tombstone) -> tuple[float, int]:
    # With no group, a Namespace or CRD goes last, or it would take the ordered objects with it.
    ungrouped = math.inf if wave(stone.key) == 0 else -math.inf
    return ungrouped if stone.group is None else stone.group, -wave(stone.key)
