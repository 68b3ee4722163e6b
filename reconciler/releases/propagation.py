"""Implements `propagateDeps`: the ConfigMaps and Secrets that a workload names follow it from other bundles.

They form a bundle of their own, so that one copy serves all workloads and leaves with the last.
"""

from collections.abc import Iterable, Set

from reconciler.api.errors import ReconcilerError
from reconciler.api.fleet import release_name
from reconciler.api.kinds import Key
from reconciler.api.release import Manifest, Release, Settings, make_release
from reconciler.apply.order import needed_by
from reconciler.interpret.interpreters import Interpreters
from reconciler.ledger.entries import Desired, Entry, Ledger, Reason, Unknown
from reconciler.releases.overrides import HOSTING_DEPLOYER
from reconciler.releases.resolver import Resolver
from reconciler.releases.revision import Revision
from reconciler.releases.rights import check_writes
from reconciler.runtime.workers import to_worker_thread

_FOLLOWING_KINDS = {("", "ConfigMap"), ("", "Secret")}


def propagated_bundle(revision: Revision) -> str:
    return release_name(f"{revision.access.repo.name}-propagated")


async def propagated(
    desired: Desired, revision: Revision, ledger: Ledger, resolver: Resolver
) -> Entry | Unknown | None:
    """Returns what the cluster should have of the propagated bundle, or None if it should have nothing."""
    variants = {
        name: variant
        for name in sorted(revision.propagating)
        if (variant := revision.variant(name, resolver.cluster.ref)) and variant.options.propagate_deps
    }
    is_present = propagated_bundle(revision) in ledger.entries
    if not (variants or is_present):
        return None
    releases = {name: entry.release for name, entry in desired.wanted.items() if entry.release}
    askers = [name for name in variants if name in releases]
    missing = await to_worker_thread(
        _missing, [releases[n] for n in askers], releases.values(), resolver.interpreters
    )
    unknown = next(
        (desired.unknown[n] for n in (*variants, *revision.scan.failures) if n in desired.unknown), None
    )
    found: dict[Key, Manifest] = {}
    if missing:
        elsewhere = revision.placed.keys() - releases.keys() - desired.unknown.keys()
        found, failure = await _find(missing, elsewhere, revision, resolver)
        unknown = failure or unknown
    if unknown:
        return unknown if is_present else None
    if not found:
        return None
    first = askers[0]  # The copies are written with this bundle's rights.
    settings = Settings(
        sensitive=any(m.secret and m.key.kind != "Secret" for m in found.values()),
        create_namespace=False,
        service_account=releases[first].settings.service_account,
    )
    release = make_release([manifest.parse() for manifest in found.values()], settings)
    offer = resolver.offer(variants[first])
    try:
        if offer and resolver.kube:
            await check_writes(release, offer, resolver.kube)
    except ReconcilerError as error:
        return Unknown(Reason.RENDER_FAILED, str(error))
    return Entry(release=release, labels={HOSTING_DEPLOYER: offer.key} if offer else {})


def _missing(
    workloads: Iterable[Release], present: Iterable[Release], interpreters: Interpreters
) -> set[Key]:
    """Returns the ConfigMaps and Secrets that the workloads name and no `present` release declares."""
    needed = {key for release in workloads for m in release.manifests for key in needed_by(m, interpreters)}
    declared = {manifest.key for release in present for manifest in release.manifests}
    return {key for key in needed if key.type in _FOLLOWING_KINDS} - declared


async def _find(
    missing: Set[Key], bundles: Iterable[str], revision: Revision, resolver: Resolver
) -> tuple[dict[Key, Manifest], Unknown | None]:
    """Looks for the `missing` objects by rendering bundles that the cluster does not get.

    It returns the manifests that it found, and the failure of a bundle that may hold more.
    """
    found: dict[Key, Manifest] = {}
    failure = None
    for name in sorted(bundles):
        variant = revision.base_variant(name)
        try:
            release = (await resolver.entry(revision, variant, None)).release
        except ReconcilerError as error:
            recipe = variant.recipe
            if recipe is None or any(recipe.may_contain(revision.snapshot.tree, key.name) for key in missing):
                failure = Unknown(
                    Reason.RENDER_FAILED, f"bundle {name} may hold a dependency, but fails: {error}"
                )
            continue
        if release and variant.recipe and not variant.recipe.per_cluster:
            found = {m.key: m for m in release.manifests if m.key in missing and not m.is_patch} | found
    return found, failure
