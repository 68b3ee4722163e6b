"""Implements `render`, which gives one cluster's manifests without contacting it."""

from collections.abc import Iterator
from dataclasses import replace

from reconciler.api.data import Object
from reconciler.api.errors import UsageError
from reconciler.api.kinds import wave
from reconciler.api.release import Manifest
from reconciler.config.inputs import Inputs
from reconciler.controllers.manager import offline
from reconciler.ledger.entries import Ledger
from reconciler.preview.clone import named_as_deployed
from reconciler.preview.scopes import Scopes
from reconciler.preview.selection import bundles_in, desired_alone, refuse_unmatched
from reconciler.preview.working_copies import WorkingCopies
from reconciler.releases.revision import Variant
from reconciler.releases.staging import desired_state


async def run_render(inputs: Inputs, *, fetch: bool) -> tuple[Iterator[Object], list[str]]:
    """Returns the objects of every chosen bundle that renders, and the errors of all others."""
    if inputs.config and not fetch:
        copies = WorkingCopies(inputs.config)
        inputs = replace(inputs, opener=copies.open, amend=copies.choose_branch)
    async with offline(named_as_deployed(inputs)) as (stores, _):
        cluster, *others = stores.config.chosen.values()
        if others:
            names = ", ".join(each.name for each in [cluster, *others][:10])
            raise UsageError(
                f"there are {len(others) + 1} clusters; choose one with --cluster, such as {names}"
            )
        await stores.activity.until_idle()
        revisions = {label: repo.revision for label, repo in stores.repos.items() if repo.revision}
        if len(revisions) == len(stores.repos):
            refuse_unmatched(inputs.bundles, bundles_in(revisions.values()))
        resolver = stores.resolver(cluster)
        manifests: list[Manifest] = []
        errors = []
        for revision in filter(None, map(revisions.get, stores.config.repos_for(cluster.ref))):
            chosen = set(filter(inputs.chooses, bundles_in([revision])))
            alone = await desired_alone(chosen, revision, Ledger(), resolver, "")
            desired = alone or await desired_state(revision, Ledger(), resolver, "")
            for name in sorted(chosen):
                if name in desired.unknown:
                    errors.append(f"bundle {name}: {desired.unknown[name].message}")
                elif name in desired.wanted and (release := desired.wanted[name].release):
                    manifests += [*sorted(release.manifests, key=lambda m: wave(m.key)), *release.hooks]
                    errors += _incompleteness(revision.variant(name, cluster.ref))
        scopes = Scopes([(revision, {cluster.ref: resolver}) for revision in revisions.values()])
        scopes.learn(manifests)
        await scopes.look_up(manifest.key for manifest in manifests)
        return (_object(manifest, scopes) for manifest in manifests), [*stores.problems(), *errors]


def _incompleteness(variant: Variant | None) -> list[str]:
    """Reports objects that are printed for reading, but must not be applied."""
    declaration = variant and variant.bundle.declaration
    if not (variant and declaration and declaration.is_incomplete):
        return []
    return [f"bundle {variant.bundle.name} is unknown in part: {'; '.join(declaration.blind_spots)}"]


def _object(manifest: Manifest, scopes: Scopes) -> Object:
    obj = manifest.parse()
    if not scopes.identify(manifest.key).namespace:
        obj["metadata"].pop("namespace", None)
    return obj
