"""The guards: what becomes of each object that a change takes from a bundle (docs/deletion.md)."""

from collections.abc import Iterator
from dataclasses import replace

from reconciler.model.kinds import CRD, HOLDS_DATA, NAMESPACE, Key
from reconciler.model.ledger import Desired, Entry, Hold, Ledger, Tombstone
from reconciler.model.release import Manifest, Release, Settings
from reconciler.plan.succession import ADOPTED

MANY = 10
# These doubt the size of a change. The others doubt that the object has left Git at all.
_WAIVABLE: tuple[Hold, ...] = ("empty", "no-bundles", "clusters")


def too_many(removed: int, objects: int) -> bool:
    return removed > MANY and 2 * removed > objects


def bundle_hold(name: str, old: Entry, new: Entry, ledger: Ledger, desired: Desired) -> Hold | None:
    """Why nothing that this change takes from the bundle may go unasked."""
    if desired.uninstall or (new.event == "rollback" and new.release):
        return None
    if ledger.scope != desired.scope:
        return "scope"
    if new.release:
        return "empty" if _is_empty(new.release) and not new.release.settings.allow_empty else None
    if name in desired.cluster_counts:
        return "clusters" if 2 * desired.cluster_counts[name] < old.clusters else None
    if desired.scan_failed:
        return "scan"
    if not any(desired.cluster_counts.values()) and not desired.unknown:
        return "no-bundles"
    return "move" if name in desired.doubtful_moves else None


def tombstones(old: Entry, new: Entry, hold: Hold | None, commit: str) -> Iterator[Tombstone]:
    """One for every object of the old release. Those that are still declared are left out later."""
    if old.release is None:
        return
    settings = (new.release or old.release).settings  # An opt-in that has been withdrawn counts no more.
    emptied_on_purpose = new.release is not None and settings.allow_empty and _is_empty(new.release)
    for manifest in (manifest for manifest in old.release.manifests if not manifest.is_patch):
        keep = _is_kept(manifest, old.release, new.release) or ADOPTED + manifest.key.id in old.notes
        yield Tombstone(
            key=manifest.key,
            api_version=manifest.api_version,
            commit=commit,
            keep=keep,
            hold=None if keep else _object_hold(manifest, settings, hold),
            weighed=keep or emptied_on_purpose or _is_disposable(manifest),
            group=manifest.policy.deletion_group,
            service_account=settings.service_account,
        )


def reconsidered(stone: Tombstone, entry: Entry) -> Tombstone:
    """An opt-in that reaches Git later releases what it would have let through."""
    if entry.release is None:
        return stone
    settings = entry.release.settings
    if stone.hold == "empty" and settings.allow_empty:
        stone = replace(stone, hold="data" if stone.key.type in HOLDS_DATA else None)
    if stone.hold == "data" and _opts_in(settings, stone.key):
        stone = replace(stone, hold=None)
    return stone


def _is_empty(release: Release) -> bool:
    return len(release.manifests) <= release.settings.added_objects


def _is_kept(manifest: Manifest, old: Release, new: Release | None) -> bool:
    if manifest.policy.keep:
        return True
    if new is None:
        return old.settings.keep_resources
    # Taking `deleteNamespace` out of Git also takes out the Namespace that the option declared.
    opted_out = _opts_in(old.settings, manifest.key) and not new.settings.delete_namespace
    return manifest.key.type == NAMESPACE and opted_out


def _is_disposable(manifest: Manifest) -> bool:
    """On a kind that holds data the annotation lifts only that guard, so a typo still cannot cost the data."""
    return manifest.policy.allow_deletion is True and manifest.key.type not in HOLDS_DATA


def _object_hold(manifest: Manifest, settings: Settings, of_bundle: Hold | None) -> Hold | None:
    if manifest.policy.allow_deletion is False:
        return "asked"
    if of_bundle and not (of_bundle in _WAIVABLE and _is_disposable(manifest)):
        return of_bundle
    opted_in = manifest.policy.allow_deletion or _opts_in(settings, manifest.key)
    return "data" if manifest.key.type in HOLDS_DATA and not opted_in else None


def _opts_in(settings: Settings, key: Key) -> bool:
    if key.type == NAMESPACE:
        return settings.delete_namespace and key.name == settings.namespace
    return key.type == CRD and settings.delete_crds
