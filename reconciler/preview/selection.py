"""Narrows a preview to some bundles, so that it shows for each of them just what a full preview would."""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from fnmatch import fnmatchcase

from reconciler.api.errors import UsageError
from reconciler.api.kinds import NAMESPACE
from reconciler.api.release import Manifest
from reconciler.config.inputs import matches
from reconciler.ledger.entries import RENDERING, Desired, Ledger
from reconciler.releases.propagation import propagated_bundle
from reconciler.releases.resolver import Resolver
from reconciler.releases.revision import Revision, Variant
from reconciler.releases.staging import desired_state
from reconciler.render.folders import within


def bundles_in(revisions: Iterable[Revision]) -> set[str]:
    """Returns the name of every bundle, also of one that cannot be read or that no cluster gets."""
    names: set[str] = set()
    for revision in revisions:
        names.update(revision.scan.bundles, revision.scan.failures)
        if revision.propagating:
            names.add(propagated_bundle(revision))
    return names


def refuse_unmatched(patterns: Iterable[str], names: Collection[str]) -> None:
    for pattern in patterns:
        if not any(matches(pattern, name) for name in names):
            raise UsageError(f"--bundle {pattern} matches no bundle; {suggestion(pattern, names, 'bundle')}")


def suggestion(typed: str, names: Collection[str], noun: str) -> str:
    """Returns a remedy for a name that is none of `names`. Users often type only its end, or a folder."""
    if not names:
        return f"there is no {noun} at all"
    text = typed.lower().replace("/", "-").strip("*-.")
    containing = sorted((name for name in names if text in name.lower()), key=lambda name: (len(name), name))
    if close := containing or difflib.get_close_matches(text, names, n=1):
        return f"did you mean {close[0]}?"
    return f"the {noun}s include {', '.join(sorted(names)[:10])}"


def overlap(one: str, other: str) -> bool:
    """Returns whether one of two folders is, or is inside, the other. Both may have wildcards."""
    steps = zip(filter(None, one.split("/")), filter(None, other.split("/")), strict=False)
    return all(a == b or fnmatchcase(a, b) or fnmatchcase(b, a) for a, b in steps)


def bundles_at(paths: Sequence[str], folders: Mapping[str, str]) -> set[str]:
    """Returns the bundles that hold the files below `paths`, given the folder of each bundle."""
    found = set()
    for path in paths:
        near = {name: folder for name, folder in folders.items() if overlap(path, folder)}
        around = max((folder for folder in near.values() if within(folder, path)), key=len, default="")
        found |= {name for name, folder in near.items() if within(around, folder)}
    return found


def may_be_federated(revision: Revision, variant: Variant) -> bool:
    """Returns whether a FederatedNamespace of another bundle may decide where this one's objects go."""
    recipe = variant.recipe
    if variant.shared_release or recipe is None or recipe.style != "raw":
        return variant.shared_release is not None
    return recipe.may_contain(revision.snapshot.tree, "types.kubefed.io")


async def desired_alone(
    chosen: Set[str],
    revision: Revision,
    ledger: Ledger,
    resolver: Resolver,
    scope: str,
    is_served: Callable[[Manifest], bool] = lambda manifest: True,
) -> Desired | None:
    """Renders only the chosen bundles. The others are unknown in the result, and so stay as they are.

    It returns None if the others could alter the result. `is_served` says whether the cluster has a manifest's
    kind already.
    """
    if revision.propagating:
        return None
    placed = {name: each for name, each in revision.placed.items() if name in chosen}
    own = replace(ledger, entries={name: each for name, each in ledger.entries.items() if name in chosen})
    alone = await desired_state(replace(revision, placed=placed), own, resolver, scope)
    if _involves_others(chosen, alone, ledger, is_served):
        return None
    return replace(
        alone, unknown={**alone.unknown, **dict.fromkeys(ledger.entries.keys() - chosen, RENDERING)}
    )


def _involves_others(
    chosen: Set[str], alone: Desired, ledger: Ledger, is_served: Callable[[Manifest], bool]
) -> bool:
    """Returns whether an object may pass between a chosen bundle and another, or may get its CRD from one."""
    wanted = [entry.release for entry in alone.wanted.values() if entry.release]
    declared = {key for release in wanted for key in release.declared}
    for name, entry in ledger.entries.items():
        had = entry.release.declared if entry.release else frozenset()
        if name not in chosen:
            is_gone = name not in alone.cluster_counts
            may_be_renamed = is_gone and not alone.wanted.keys() <= ledger.entries.keys()
            if may_be_renamed or any(key.type != NAMESPACE for key in had & declared):
                return True
        elif name not in alone.unknown:
            new = alone.wanted.get(name)
            if entry.tombstones or not (new and new.release and had <= new.release.declared):
                return True
    manifests = [manifest for release in wanted for manifest in release.manifests]
    defined = {manifest.defines for manifest in manifests}
    return not all(manifest.key.type in defined or is_served(manifest) for manifest in manifests)
