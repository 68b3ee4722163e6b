"""Says what `diff` may show of a live object, which may hold secret values that Git no longer has."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property

from reconciler.api.annotations import BUNDLE_MARK, INTENT_MARK, REPO_LABEL
from reconciler.api.data import Object, dig
from reconciler.api.release import Manifest, secrecy_of
from reconciler.api.secrecy import Secrecy, holds_secret
from reconciler.apply import patches
from reconciler.apply.objects import intent_of
from reconciler.kube import fields
from reconciler.ledger.entries import Ledger


def _is_explained(live: Object, manifests: Collection[Manifest]) -> bool:
    """Returns whether these manifests account for each of our writes to a live object.

    A write that none of them explains may have come from a secret.
    """
    patching = [manifest for manifest in manifests if manifest.is_patch]
    patched = any(entry.get("manager") == patches.MANAGER for entry in fields.entries(live))
    if patched and (not patching or any(manifest.secret for manifest in patching)):
        return False
    mark = dig(live, "metadata", "annotations", INTENT_MARK)
    if mark is None:
        return True
    label = dig(live, "metadata", "labels", REPO_LABEL)
    bundle = dig(live, "metadata", "annotations", BUNDLE_MARK)
    return mark.partition(".")[0] in [intent_of(label, bundle, m) for m in manifests if not m.is_patch]


class LiveSecrets:
    """Says what may be shown of a live object, which depends on what wrote it and not only on Git."""

    def __init__(self, ledgers: Collection[Ledger]) -> None:
        self._ledgers = ledgers

    def may_be_in(self, live: Object | None) -> bool:
        if live is None:
            return False
        manifests = self._manifests_for(live)
        return holds_secret(live) or any(m.secret for m in manifests) or not _is_explained(live, manifests)

    def secrecy(self, live: Object | None, wanted: Manifest) -> Secrecy:
        """Returns what may be shown of a live object, and of what the `wanted` manifest would make of it."""
        if not (wanted.secret or self.may_be_in(live)):
            return Secrecy()
        known = self._manifests_for(live) if live else set()
        secrecy = secrecy_of(*(manifest for manifest in (*known, wanted) if not manifest.is_patch))
        if wanted.is_patch and wanted.secret:
            secrecy.hide_unknown()
        elif wanted.is_patch:
            secrecy.add_public_values(wanted.parse())
        if live and (holds_secret(live) or not _is_explained(live, known)):
            secrecy.hide_unknown()
        return secrecy

    def _manifests_for(self, live: Object) -> set[Manifest]:
        return self._manifests.get((live["kind"], live["metadata"]["name"]), set())

    @cached_property
    def _manifests(self) -> dict[tuple[str, str], set[Manifest]]:
        entries = [entry for ledger in self._ledgers for entry in ledger.entries.values()]
        releases = {release for entry in entries for release in (entry.release, entry.previous) if release}
        found: defaultdict[tuple[str, str], set[Manifest]] = defaultdict(set)
        for release in releases:
            for manifest in (*release.manifests, *release.hooks):
                found[manifest.key.kind, manifest.key.name].add(manifest)
        return found
