"""The next ledger: each bundle's release, and a tombstone for every object that no bundle declares any more."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache

from reconciler.model.kinds import Key
from reconciler.model.ledger import FAREWELL, Desired, Entry, Ledger, Tombstone
from reconciler.plan import holds
from reconciler.plan.succession import succeed

Entries = Mapping[str, Entry]
Identify = Callable[[Key], Key]


def advance(
    ledger: Ledger,
    desired: Desired,
    *,
    identify: Identify = lambda key: key,
    was_healthy: Callable[[str], bool | None] = lambda bundle: None,
    now: float = 0,
) -> Ledger:
    """`identify` drops the namespace of a kind that the cluster knows to have none."""
    before = _follow_moves(ledger.entries, desired.moves)
    entries = {
        name: succeed(before.get(name), new, desired.commit, now, was_healthy(desired.moves.get(name, name)))
        for name, new in desired.wanted.items()
    }
    for name in before.keys() - entries.keys():
        entries[name] = before[name] if name in desired.unknown else _departed(before[name])
    entries |= _buried(before, entries, ledger, desired, identify)

    known_in_full = all(unknown.error and not unknown.withheld for unknown in desired.unknown.values())
    if removed := _unweighed(entries):
        removed += _removed_later(entries, desired)
        hold = not desired.uninstall and holds.too_many(removed, _size_before(ledger))
        entries = {name: _weighed(entry, hold=hold, final=known_in_full) for name, entry in entries.items()}
    # While a bundle has yet to meet a change of scope, the ledger matches neither the old scope nor the new.
    between_scopes = ledger.scope != desired.scope and not desired.unknown.keys().isdisjoint(before)
    return Ledger(
        entries={name: entry for name, entry in entries.items() if not entry.finished},
        commit=desired.commit,
        scope="" if between_scopes else desired.scope,
        size=_size(entries) if known_in_full else ledger.size,
        decisions=ledger.decisions if desired.decisions is None else desired.decisions,
        offer=desired,
    )


def _follow_moves(entries: Entries, moves: Mapping[str, str]) -> Entries:
    renamed = {old: new for new, old in moves.items() if old in entries and new not in entries}
    return {renamed.get(name, name): entry for name, entry in entries.items()} if renamed else entries


def _departed(entry: Entry) -> Entry:
    if entry.release is None:
        return entry
    events = {event for manifest in entry.release.hooks if manifest.hook for event in manifest.hook.events}
    farewell = {FAREWELL: "due"} if events & {"pre-delete", "post-delete"} else {}
    return replace(entry, release=None, previous=entry.release, notes={**entry.notes, **farewell})


def _buried(before: Entries, after: Entries, ledger: Ledger, desired: Desired, identify: Identify) -> Entries:
    """The entries whose tombstones may change, with those that they have now."""
    names = [name for name, old in before.items() if old.tombstones or old.release is not after[name].release]
    claimed_by_all = cache(lambda: _claimed(after, identify))
    buried = {}
    for name in names:
        old, new = before[name], after[name]
        stones = [holds.reconsidered(stone, new) for stone in old.tombstones.values()]
        if old.release is not new.release:
            hold = holds.bundle_hold(name, old, new, ledger, desired)
            stones += holds.tombstones(old, new, hold, desired.commit)
        # What is declared again, here or elsewhere, is thereby handed over.
        declared, borrowed = _claimed({name: new}, identify)
        if any(identify(stone.key) not in declared for stone in stones):
            declared, borrowed = claimed_by_all()
        leaving = {
            stone.key: _spared(stone) if identify(stone.key) in borrowed else stone
            for stone in stones
            if identify(stone.key) not in declared
        }
        lives_on = len(leaving) < len(stones) or (stones and all(stone.keep for stone in leaving.values()))
        if new.release is None and lives_on and FAREWELL in new.notes:
            new = new.without_note(FAREWELL)  # Delete hooks would tear down what stays.
        buried[name] = _with_tombstones(new, leaving)
    return buried


def _claimed(entries: Entries, identify: Identify) -> tuple[set[Key], set[Key]]:
    """Objects that some bundle declares, and those that one only patches or uses as a hook."""
    releases = [entry.release for entry in entries.values() if entry.release]
    declared = {identify(m.key) for release in releases for m in release.manifests if not m.is_patch}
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


def _objects(entry: Entry) -> Iterator[Key]:
    return (m.key for m in (entry.release.manifests if entry.release else ()) if not m.is_patch)


def _size(entries: Entries) -> int:
    return sum(1 for entry in entries.values() for _ in _objects(entry))


def _size_before(ledger: Ledger) -> int:
    """A change whose bundles arrive one by one must not dilute its removals with its additions."""
    present = _size(ledger.entries) + _unweighed(ledger.entries)
    return min(ledger.size, present) if ledger.size else present
