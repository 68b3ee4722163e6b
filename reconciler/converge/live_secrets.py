"""Whether a live object may hold a secret value, which depends on what wrote it and not on what Git has now."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property

from reconciler.api.annotations import BUNDLE_MARK, INTENT_MARK, REPO_LABEL
from reconciler.api.data import Object, dig
from reconciler.api.release import Manifest
from reconciler.api.secrecy import holds_secret
from reconciler.converge import fields
from reconciler.converge.applying import patches
from reconciler.converge.item import intent_of
from reconciler.converge.tenant import Tenant


def may_hold_secret(live: Object, manifests: Collection[Manifest]) -> bool:
    """`manifests` are those that ledgers have for the object. A write that none of them explains is secret."""
    applied = [manifest for manifest in manifests if not manifest.is_patch]
    patching = [manifest for manifest in manifests if manifest.is_patch]
    if holds_secret(live):
        return True
    patched = any(entry.get("manager") == patches.MANAGER for entry in fields.entries(live))
    if patched and (not patching or any(manifest.secret for manifest in patching)):
        return True
    mark = dig(live, "metadata", "annotations", INTENT_MARK)
    if mark is None:
        return False
    label = dig(live, "metadata", "labels", REPO_LABEL)
    bundle = dig(live, "metadata", "annotations", BUNDLE_MARK)
    public = [intent_of(label, bundle, manifest) for manifest in applied if not manifest.secret]
    return mark.partition(".")[0] not in public


class LiveSecrets:
    """Answers for the objects of one cluster, from its ledgers as stored and as previewed."""

    def __init__(self, tenants: Iterable[Tenant]) -> None:
        self._ledgers = [ledger for tenant in tenants for ledger in (tenant.journal.ledger, tenant.ledger)]

    def may_be_in(self, live: Object | None) -> bool:
        if live is None:
            return False
        return may_hold_secret(live, self._manifests.get((live["kind"], live["metadata"]["name"]), set()))

    @cached_property
    def _manifests(self) -> dict[tuple[str, str], set[Manifest]]:
        entries = [entry for ledger in self._ledgers for entry in ledger.entries.values()]
        releases = {release for entry in entries for release in (entry.release, entry.previous) if release}
        found: defaultdict[tuple[str, str], set[Manifest]] = defaultdict(set)
        for release in releases:
            for manifest in (*release.manifests, *release.hooks):
                found[manifest.key.kind, manifest.key.name].add(manifest)
        return found
