"""The next ledger: each bundle's release, and a tombstone for every object that no bundle declares any more."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import replace
from functools import cache

from reconciler.api.kinds import MOUNTED, NAMESPACE, Key
from reconciler.api.ledger import FAREWELL, Desired, Entry, Ledger, Origin, Tombstone
from reconciler.api.release import Manifest
from reconciler.api.tree import Lineage
from reconciler.plan import holds
from reconciler.plan.succession import added_since_fallback, succeed

Entries = Mapping[str, Entry]
Identify = Callable[[Key], Key]
Needs = Callable[[Manifest], Iterable[Key]]

POST_DELETE_FAILED = "post-delete:failed"  # A note: why the hook failed.
FAILED_AT = "post-delete:failed-at"  # A note: the ledger's commit at that time.


def advance(
    ledger: Ledger,
    desired: Desired,
    *,
    identify: Identify = lambda key: key,
    was_healthy: Callable[[str], bool | None] = lambda bundle: None,
    needs: Needs = lambda manifest: (),
    now: float = 0,
) -> Ledger:
    """`identify` drops the namespace of a kind that the cluster knows to have none.

    `needs` gives the objects that a manifest names, such as the ConfigMaps that its Pods mount.
    """
    before = _follow_moves(ledger.entries, desired.moves)
    if not holds.same_source(ledger, desired):
        before = {name: _from_other_source(entry) for name, entry in before.items()}
    entries = {
        name: succeed(before.get(name), new, desired.commit, now, was_healthy(desired.moves.get(name, name)))
        for name, new in desired.wanted.items()
    }
    for name in before.keys() - entries.keys():
        entries[name] = before[name] if name in desired.unknown else _departed(before[name], desired)
    entries |= _with_provenance(before, entries, identify)
    entries |= _buried(before, entries, desired, identify, needs)

    known_in_full = all(unknown.error and not unknown.withheld for unknown in desired.unknown.values())
    if removed := _unweighed(entries):
        removed += _removed_later(entries, desired)
        hold = not desired.uninstall and holds.too_many(removed, _size_before(ledger))
        entries = {name: _weighed(entry, hold=hold, final=known_in_full) for name, entry in entries.items()}
    return replace(
        ledger,
        entries={name: entry for name, entry in entries.items() if not entry.finished},
        commit=desired.commit,
        scope=desired.scope,
        lineage=Lineage(desired.lineage.origin, desired.lineage.branch or ledger.lineage.branch),
        size=_size(entries) if known_in_full else ledger.size,
        decisions=ledger.decisions if desired.decisions is None else desired.decisions,
        offer=desired,
    )


def _follow_moves(entries: Entries, moves: Mapping[str, str]) -> Entries:
    renamed = {old: new for new, old in moves.items() if old in entries and new not in entries}
    return {renamed.get(name, name): entry for name, entry in entries.items()} if renamed else entries


def _from_other_source(entry: Entry) -> Entry:
    """The mark lasts until the bundle is rendered from the new source, and a rollback brings it back."""
    previous = replace(entry.previous_origin or Origin(), other_source=True) if entry.previous else None
    return replace(entry, origin=replace(entry.origin, other_source=True), previous_origin=previous)


def _departed(entry: Entry, desired: Desired) -> Entry:
    if entry.release is None:
        # The bundle has left Git, so no commit can mend a failed hook. The failure shows until the next one.
        outdated = desired.uninstall or entry.notes.get(FAILED_AT, desired.commit) != desired.commit
        if POST_DELETE_FAILED in entry.notes and outdated:
            return entry.without_note(FAREWELL).without_note(POST_DELETE_FAILED)
        return entry
    events = {event for manifest in entry.release.hooks if manifest.hook for event in manifest.hook.events}
    farewell = {FAREWELL: "due"} if events & {"pre-delete", "post-delete"} else {}
    return replace(
        entry, release=None, previous=entry.release, notes={**entry.notes, **farewell}, provenance={}
    )


def _with_provenance(before: Entries, after: Entries, identify: Identify) -> Entries:
    """The entries whose new release is handed objects that the ledger tracked already."""

    @cache
    def tracked() -> set[Key]:
        buried = {identify(key) for entry in before.values() for key in entry.tombstones}
        return _claimed(before, identify)[0] | buried

    changed = {}
    for name, entry in after.items():
        if name in before and before[name].release is entry.release:
            continue
        if handed := [key for key in added_since_fallback(entry) if identify(key) in tracked()]:
            earlier = before[name].provenance if name in before else {}
            provenance = {key: earlier.get(key, "handed") for key in sorted(handed)}
            changed[name] = replace(entry, provenance=provenance)
    return changed


def _buried(before: Entries, after: Entries, desired: Desired, identify: Identify, needs: Needs) -> Entries:
    """The entries whose tombstones may change, with those that they have now."""
    names = [name for name, old in before.items() if old.tombstones or old.release is not after[name].release]
    claimed_by_all = cache(lambda: _claimed(after, identify))
    users = cache(lambda: _users(before, after, needs))
    buried = {}
    for name in names:
        old, new = before[name], after[name]
        change = holds.Change(name, old, new, desired)
        stones = [holds.reconsidered(stone, new) for stone in old.tombstones.values()]
        if old.release is not new.release:
            stones += [_with_users(stone, users) for stone in holds.tombstones(change)]
        # What is declared again, here or elsewhere, is thereby handed over.
        declared, borrowed = _claimed({name: new}, identify)
        if any(identify(stone.key) not in declared for stone in stones):
            declared, borrowed = claimed_by_all()
        leaving = {
            stone.key: _spared(stone) if identify(stone.key) in borrowed else stone
            for stone in stones
            if identify(stone.key) not in declared
        }
        if new.release is None and FAREWELL in new.notes and _lives_on(change, stones, leaving):
            new = new.without_note(FAREWELL)  # Delete hooks would tear down what stays.
        buried[name] = _with_tombstones(new, leaving)
    return buried


def _lives_on(change: holds.Change, stones: list[Tombstone], leaving: Mapping[Key, Tombstone]) -> bool:
    """Whether the objects of a bundle that has left are not about to go."""
    if not stones:  # It has only hooks, so there is nothing that could be held in their place.
        return holds.doubt(change) is not None
    # Bundles share a Namespace, so it is no sign that this one lives on.
    handed_over = any(stone.key not in leaving and stone.key.type != NAMESPACE for stone in stones)
    return handed_over or all(stone.keep for stone in leaving.values())


def _with_users(stone: Tombstone, users: Callable[[], Mapping[Key, list[Key]]]) -> Tombstone:
    if stone.keep or stone.key.type not in MOUNTED:
        return stone
    return replace(stone, used_by=tuple(users().get(stone.key, ())))


def _users(before: Entries, after: Entries, needs: Needs) -> dict[Key, list[Key]]:
    """For each object, those that named it in the releases that are being replaced."""
    users = defaultdict(list)
    for name, old in before.items():
        if old.release is None or old.release is after[name].release:
            continue
        for manifest in old.release.manifests:
            for needed in needs(manifest):
                users[needed].append(manifest.key)
    return users


def _claimed(entries: Entries, identify: Identify) -> tuple[set[Key], set[Key]]:
    """Objects that some bundle declares, and those that one only patches or uses as a hook."""
    releases = [entry.release for entry in entries.values() if entry.release]
    declared = {identify(key) for release in releases for key in release.declared()}
    patched = {identify(m.key) for release in releases for m in release.manifests if m.is_patch}
    return declared, patched | {identify(hook.key) for release in releases for hook in release.hooks}


def _spared(stone: Tombstone) -> Tombstone:
    return replace(stone, keep=True, hold=None, detail="", weighed=True)


def _with_tombstones(entry: Entry, stones: Mapping[Key, Tombstone]) -> Entry:
    """`entry` itself if nothing differs, so that callers can compare by identity."""
    return entry if stones == entry.tombstones else replace(entry, tombstones=stones)


def _weighed(entry: Entry, *, hold: bool, final: bool) -> Entry:
    """A change whose bundles arrive one by one is weighed again with each, and as a whole."""

    def weigh(stone: Tombstone) -> Tombstone:
        if stone.weighed:
            return stone
        return replace(stone, hold="many" if hold and stone.unopposed else stone.hold, weighed=final)

    return _with_tombstones(entry, {key: weigh(stone) for key, stone in entry.tombstones.items()})


def _unweighed(entries: Entries) -> int:
    return sum(not stone.weighed for entry in entries.values() for stone in entry.tombstones.values())


def _removed_later(entries: Entries, desired: Desired) -> int:
    """What the same change will take from bundles whose rollout has not reached the cluster."""
    withheld = [entries[name] for name, u in desired.unknown.items() if u.withheld and name in entries]
    if not withheld:
        return 0
    staying = {key for unknown in desired.unknown.values() for key in unknown.staged}
    staying.update(key for entry in desired.wanted.values() for key in _objects(entry))
    return sum(key not in staying for entry in withheld for key in _objects(entry))


def _objects(entry: Entry) -> Set[Key]:
    return entry.release.declared() if entry.release else set()


def _size(entries: Entries) -> int:
    return sum(len(_objects(entry)) for entry in entries.values())


def _size_before(ledger: Ledger) -> int:
    """A change whose bundles arrive one by one must not dilute its removals with its additions."""
    present = _size(ledger.entries) + _unweighed(ledger.entries)
    return min(ledger.size, present) if ledger.size else present
