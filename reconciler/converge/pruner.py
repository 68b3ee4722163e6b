"""Works through one bundle's tombstones: which are held, which must wait, and in what order the rest go."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from itertools import groupby

from reconciler.converge import removal
from reconciler.converge.item import Request
from reconciler.converge.observer import Feed
from reconciler.converge.scope import Blocked, RepoScope
from reconciler.converge.tasks import together
from reconciler.kube.errors import describe
from reconciler.model.errors import ReconcilerError
from reconciler.model.kinds import BUILT_IN_GROUPS, CRD, SECRET, Key, wave
from reconciler.model.ledger import HOLD_REASONS, Entry, Tombstone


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

    def __init__(self, repo: RepoScope, bundle: str) -> None:
        self._repo, self._bundle = repo, bundle
        self._outcome = Pruning()
        self._changes: dict[Tombstone, Tombstone | None] = {}

    async def run(self, entry: Entry, unsafe: str | None, before: Callable[[], Awaitable[None]]) -> Pruning:
        """`unsafe` says why only approved removals may happen now. `before` runs the pre-delete hooks."""
        sorted_out = await together(self._triage(stone, unsafe) for stone in entry.tombstones.values())
        due = [pair for pair in sorted_out if pair]
        if any(stone.unopposed or stone.approved_uid for stone, _ in due):
            try:
                await before()
            except Blocked as running:
                self._outcome.pending.update({stone.key: str(running) for stone, _ in due})
                self._outcome.hopeful, due = True, []
            except ReconcilerError as error:
                for stone, feed in due:
                    if stone.unopposed:
                        self._hold(stone, feed, str(error))
                due = [(stone, feed) for stone, feed in due if not stone.unopposed]
        await self._remove_in_order(due)
        if self._changes:
            await self._repo.amend(self._bundle, self._settle)
        return self._outcome

    def _settle(self, entry: Entry) -> Entry:
        stones = (self._changes.get(stone, stone) for stone in entry.tombstones.values())
        return replace(entry, tombstones={stone.key: stone for stone in stones if stone})

    async def _triage(self, stone: Tombstone, unsafe: str | None) -> tuple[Tombstone, Feed] | None:
        """The tombstone with its feed, if it is due."""
        repo = self._repo
        try:
            feed = await removal.feed_for(repo, stone)
        except ReconcilerError as error:
            self._failed(stone, error)
            return None
        if feed is None:
            self._changes[stone] = None
            return None
        key = repo.cluster.link.catalog.identify(stone.key)
        repo.cluster.on_change(key, lambda _: repo.wake(self._bundle), slot=(repo, self._bundle))
        seen = feed.objects.get(key)
        reason = HOLD_REASONS[stone.hold] if stone.hold else unsafe or self._may_have_moved(key)
        if not reason or stone.approved_uid or (seen and seen.terminating):
            return stone, feed
        if seen is None or seen.repo != repo.identity.label:
            await self._remove(stone, feed, may_delete=False)  # There may be nothing left to hold.
        elif stone.keep or (not stone.hold and (repo.desired is None or not repo.desired.complete)):
            self._outcome.pending[stone.key] = reason
        else:
            self._hold(stone, feed, reason)
        return None

    def _may_have_moved(self, key: Key) -> str | None:
        desired = self._repo.desired
        if desired is None:
            return "the repository has not been read yet"
        for name, unknown in desired.unknown.items():
            if unknown.may_contain(key.name):
                if unknown.withheld:
                    return f"it moves to bundle {name}, whose rollout has not reached this cluster"
                trouble = "fails to render" if unknown.error else "is still being rendered"
                return f"it may have moved to bundle {name}, which {trouble}"
        return None

    def _hold(self, stone: Tombstone, feed: Feed, reason: str) -> None:
        if seen := feed.objects.get(self._repo.cluster.link.catalog.identify(stone.key)):
            self._outcome.held.append(Request(action="delete", key=stone.key, reason=reason, uid=seen.uid))

    async def _remove_in_order(self, due: list[tuple[Tombstone, Feed]]) -> None:
        """Each deletion group waits until the one before has gone. Within one, waves run in reverse."""
        operator_leaves = any(stone.key.type == CRD for stone, _ in due)
        blocker: Key | None = None

        def rank(pair: tuple[Tombstone, Feed]) -> tuple[float, int]:
            stone = pair[0]
            container = wave(stone.key) == 0  # Last, or it would take the ordered ones with it.
            return (
                float("inf") if container else float("-inf")
            ) if stone.group is None else stone.group, -wave(stone.key)

        for _, members in groupby(sorted(due, key=rank), rank):
            batch = list(members)
            if blocker:
                self._outcome.pending.update(
                    {stone.key: f"waiting for {blocker} to go" for stone, _ in batch}
                )
                self._outcome.hopeful = not self._outcome.errors
                continue
            await together(self._remove(stone, feed) for stone, feed in batch)
            for stone, _ in batch:
                # An operator must outlive its resources, whose finalizers only it can take off.
                waited_for = stone.group is not None or (
                    operator_leaves and stone.key.group not in BUILT_IN_GROUPS
                )
                if waited_for and stone not in self._changes:
                    blocker = stone.key

    async def _remove(self, stone: Tombstone, feed: Feed, *, may_delete: bool = True) -> None:
        seen = feed.objects.get(self._repo.cluster.link.catalog.identify(stone.key))
        try:
            going = seen and seen.terminating
            result = (
                "terminating"
                if going
                else await removal.remove(self._repo, stone, feed, may_delete=may_delete)
            )
        except ReconcilerError as error:
            self._failed(stone, error)
            return
        if result == "terminating":
            self._outcome.pending[stone.key] = "it is being deleted, and waits for its finalizers"
        elif result != "spared":
            self._changes[stone] = (
                None if result == "done" else replace(stone, approved_uid=None, hold="stray")
            )

    def _failed(self, stone: Tombstone, error: ReconcilerError) -> None:
        self._outcome.retry = True
        if isinstance(error, Blocked):
            self._outcome.pending[stone.key] = str(error)
            self._outcome.hopeful |= error.hopeful
        else:
            self._outcome.errors[stone.key] = describe(error, secret=stone.key.type == SECRET)
