"""`propagateDeps`: the ConfigMaps and Secrets that a workload names follow it from other bundles."""

from collections.abc import Iterable
from dataclasses import replace

from reconciler.api.errors import ReconcilerError
from reconciler.api.fleet import release_name
from reconciler.api.kinds import Key
from reconciler.api.ledger import Desired, Entry, Ledger, Unknown
from reconciler.api.release import Manifest, Release, Settings, make_release
from reconciler.converge.bundles.order import needed_by
from reconciler.interpret.interpreters import Interpreters
from reconciler.pipeline.resolving.resolver import Resolver
from reconciler.pipeline.resolving.rights import check_writes
from reconciler.pipeline.resolving.tailoring import HOSTING_DEPLOYER
from reconciler.pipeline.revision import Revision
from reconciler.runtime.workers import to_worker_thread

_FOLLOWING_KINDS = {("", "ConfigMap"), ("", "Secret")}


async def with_dependencies(
    desired: Desired, revision: Revision, ledger: Ledger, resolver: Resolver, interpreters: Interpreters
) -> Desired:
    """They form a bundle of their own, so one copy serves all workloads and leaves with the last."""
    names = [
        name for name, variant in revision.variants_on(resolver.cluster.ref) if variant.options.propagate_deps
    ]
    bundle = release_name(f"{revision.access.repo.name}-propagated")
    if not names and bundle not in ledger.entries:
        return desired
    releases = {name: entry.release for name, entry in desired.wanted.items() if entry.release}
    missing = await to_worker_thread(
        _missing, [releases[n] for n in names if n in releases], releases.values(), interpreters
    )
    unknown = next(
        (desired.unknown[name] for name in (*names, *revision.scan.failures) if name in desired.unknown), None
    )
    found: dict[Key, Manifest] = {}
    for name in sorted(revision.placed.keys() - releases.keys() - desired.unknown.keys()) if missing else ():
        variant = revision.base_variant(name)
        try:
            offered = await resolver.entry(revision, variant, None)
        except ReconcilerError as error:
            if variant.recipe is None or any(
                variant.recipe.may_contain(revision.snapshot.tree, k.name) for k in missing
            ):
                unknown = Unknown(error=f"bundle {name} may hold a dependency, but fails: {error}")
            continue
        if offered.release and variant.recipe and not variant.recipe.per_cluster:
            found = _offers(offered.release, missing) | found
    if unknown:
        return (
            replace(desired, unknown={**desired.unknown, bundle: unknown})
            if bundle in ledger.entries
            else desired
        )
    if not found:
        return desired
    asker = min(name for name in names if name in releases)  # They are written with its rights.
    settings = Settings(
        sensitive=any(m.secret and m.key.kind != "Secret" for m in found.values()),
        create_namespace=False,
        service_account=releases[asker].settings.service_account,
    )
    release = make_release([manifest.parse() for manifest in found.values()], settings)
    labels = {}
    if offer := resolver.offer(dict(revision.variants_on(resolver.cluster.ref))[asker]):
        labels[HOSTING_DEPLOYER] = offer.key
        try:
            if resolver.link:
                await check_writes(release, offer, resolver.link)
        except ReconcilerError as error:
            return replace(desired, unknown={**desired.unknown, bundle: Unknown(error=str(error))})
    return replace(desired, wanted={**desired.wanted, bundle: Entry(release=release, labels=labels)})


def _missing(
    workloads: Iterable[Release], present: Iterable[Release], interpreters: Interpreters
) -> set[Key]:
    needed = {key for release in workloads for m in release.manifests for key in needed_by(m, interpreters)}
    return {key for key in needed if key.type in _FOLLOWING_KINDS} - {
        m.key for r in present for m in r.manifests
    }


def _offers(release: Release, missing: set[Key]) -> dict[Key, Manifest]:
    return {m.key: m for m in release.manifests if m.key in missing and not m.is_patch}
