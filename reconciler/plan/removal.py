"""The next ledger: which objects get a tombstone, and which of those are held."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from reconciler.model.kinds import CRD, HOLDS_DATA, NAMESPACE, Key
from reconciler.model.ledger import FAREWELL, Desired, Entry, Hold, Ledger, Tombstone
from reconciler.model.release import Manifest, Settings
from reconciler.plan.succession import ADOPTED, succeed

MANY = 10


def advance(
    ledger: Ledger,
    desired: Desired,
    *,
    identify: Callable[[Key], Key] = lambda key: key,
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

    changed = [
        name for name, old in before.items() if old.tombstones or old.release is not entries[name].release
    ]
    owned, patched = _claimed(entries, identify) if changed else (set(), set())
    for name in changed:
        old, new = before[name], entries[name]
        hold = _bundle_hold(name, old, new, ledger, desired)
        stones = {key: _reconsidered(stone, new) for key, stone in old.tombstones.items()}
        if old.release is not new.release:
            stones |= {stone.key: stone for stone in _tombstones(old, new, hold, desired.commit)}
        entries[name] = _with_tombstones(new, stones, owned, patched, identify)

    removing = _unopposed(entries)
    if removing:
        removing += _staged_removals(entries, desired)
    if not desired.uninstall and removing > MANY and 2 * removing > _base_size(ledger):
        entries = {name: _held(entry) for name, entry in entries.items()}
    entries = {name: e for name, e in entries.items() if not e.finished}
    withheld = any(unknown.withheld for unknown in desired.unknown.values())
    settled = desired.complete and not withheld and not _unopposed(entries)
    return Ledger(
        entries=entries,
        commit=desired.commit,
        # A bundle that is unknown now must still meet the change of scope when it becomes known.
        scope=ledger.scope if ledger.scope and desired.unknown.keys() & before.keys() else desired.scope,
        size=_size(entries) if settled else ledger.size,
        decisions=ledger.decisions if desired.decisions is None else desired.decisions,
    )


def _follow_moves(entries: Mapping[str, Entry], moves: Mapping[str, str]) -> Mapping[str, Entry]:
    renamed = {old: new for new, old in moves.items() if old in entries and new not in entries}
    return {renamed.get(name, name): entry for name, entry in entries.items()} if renamed else entries


def _departed(entry: Entry) -> Entry:
    if entry.release is None:
        return entry
    hooks = [event for manifest in entry.release.hooks if manifest.hook for event in manifest.hook.events]
    farewell = {FAREWELL: "due"} if "pre-delete" in hooks or "post-delete" in hooks else {}
    return replace(entry, release=None, previous=entry.release, notes={**entry.notes, **farewell})


def _claimed(entries: Mapping[str, Entry], identify: Callable[[Key], Key]) -> tuple[set[Key], set[Key]]:
    """Objects that some bundle declares, and those that one only patches or uses as a hook."""
    releases = [entry.release for entry in entries.values() if entry.release]
    owned = {identify(m.key) for release in releases for m in release.manifests if not m.is_patch}
    patched = {identify(m.key) for release in releases for m in release.manifests if m.is_patch}
    return owned, patched | {identify(hook.key) for release in releases for hook in release.hooks}


def _bundle_hold(name: str, old: Entry, new: Entry, ledger: Ledger, desired: Desired) -> Hold | None:
    """Why nothing that this change takes from the bundle may go unasked."""
    if desired.uninstall or (new.event == "rollback" and new.release):
        return None
    if ledger.scope != desired.scope:
        return "scope"
    if new.release:
        empty = len(new.release.manifests) <= new.release.settings.added_objects
        return "empty" if empty and not new.release.settings.allow_empty else None
    if name in desired.cluster_counts:
        return "clusters" if 2 * desired.cluster_counts[name] < old.clusters else None
    if not desired.cluster_counts and not desired.unknown:
        return "no-bundles"
    if desired.scan_failed:
        return "scan"
    return "move" if name in desired.doubtful_moves else None


def _tombstones(old: Entry, new: Entry, hold: Hold | None, commit: str) -> Iterator[Tombstone]:
    if old.release is None:
        return
    settings = (new.release or old.release).settings
    for manifest in old.release.manifests:
        if manifest.is_patch:
            continue
        keep = manifest.policy.keep or (new.release is None and settings.keep_resources)
        keep = keep or ADOPTED + manifest.key.id in old.notes
        yield Tombstone(
            key=manifest.key,
            api_version=manifest.api_version,
            commit=commit,
            keep=keep,
            hold=None if keep else hold or _object_hold(manifest, old.release.settings, settings),
            group=manifest.policy.deletion_group,
            service_account=settings.service_account,
        )


def _object_hold(manifest: Manifest, *settings: Settings) -> Hold | None:
    if manifest.policy.allow_deletion is not None:
        return None if manifest.policy.allow_deletion else "asked"
    opted_in = any(_opts_in(each, manifest.key) for each in settings)
    return "data" if manifest.key.type in HOLDS_DATA and not opted_in else None


def _opts_in(settings: Settings, key: Key) -> bool:
    if key.type == NAMESPACE:
        return settings.delete_namespace and key.name == settings.namespace
    return key.type == CRD and settings.delete_crds


def _reconsidered(stone: Tombstone, entry: Entry) -> Tombstone:
    """An opt-in that reaches Git later releases what it would have let through."""
    if entry.release is None or stone.hold not in ("data", "empty"):
        return stone
    settings = entry.release.settings
    if stone.hold == "empty" and settings.allow_empty:
        stone = replace(stone, hold="data" if stone.key.type in HOLDS_DATA else None)
    return replace(stone, hold=None) if stone.hold == "data" and _opts_in(settings, stone.key) else stone


def _with_tombstones(
    entry: Entry,
    stones: Mapping[Key, Tombstone],
    owned: set[Key],
    patched: set[Key],
    identify: Callable[[Key], Key],
) -> Entry:
    """Leaves out what is declared again or elsewhere, which is thereby handed over."""
    remaining = {
        key: replace(stone, keep=True, hold=None) if identify(key) in patched else stone
        for key, stone in stones.items()
        if identify(key) not in owned
    }
    handed_over = len(remaining) < len(stones) or (stones and all(s.keep for s in remaining.values()))
    if entry.release is None and handed_over and FAREWELL in entry.notes:
        entry = entry.without_note(FAREWELL)  # Delete hooks would tear down what lives on.
    return entry if remaining == entry.tombstones else replace(entry, tombstones=remaining)


def _held(entry: Entry) -> Entry:
    if not any(stone.unopposed for stone in entry.tombstones.values()):
        return entry
    stones = {key: replace(s, hold="many") if s.unopposed else s for key, s in entry.tombstones.items()}
    return replace(entry, tombstones=stones)


def _unopposed(entries: Mapping[str, Entry]) -> int:
    return sum(stone.unopposed for entry in entries.values() for stone in entry.tombstones.values())


def _staged_removals(entries: Mapping[str, Entry], desired: Desired) -> int:
    """What the same change takes at other times, because bundles roll out each at its own pace."""
    staying = {key for unknown in desired.unknown.values() for key in unknown.staged}
    staying |= {m.key for entry in desired.wanted.values() if entry.release for m in entry.release.manifests}
    withheld = (
        entries[name].release for name, u in desired.unknown.items() if u.withheld and name in entries
    )
    later = sum(m.key not in staying for release in withheld if release for m in release.manifests)
    stones = (stone for entry in entries.values() for stone in entry.tombstones.values())
    return later + sum(stone.hold == "many" and stone.commit == desired.commit for stone in stones)


def _size(entries: Mapping[str, Entry]) -> int:
    return sum(len(entry.release.manifests) for entry in entries.values() if entry.release)


def _base_size(ledger: Ledger) -> int:
    """A commit whose bundles arrive one by one must not dilute its removals with its additions."""
    present = _size(ledger.entries) + _unopposed(ledger.entries)
    return min(ledger.size, present) if ledger.size else present
