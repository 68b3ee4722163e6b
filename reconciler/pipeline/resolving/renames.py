"""Which bundles that have vanished from Git are still there under another name."""

import contextlib
import posixpath
from collections.abc import Collection, Mapping
from typing import NamedTuple

from reconciler.api.errors import ReconcilerError
from reconciler.api.ledger import Ledger, Origin
from reconciler.pipeline.resolving.resolver import Resolver
from reconciler.pipeline.revision import Revision, Variant
from reconciler.plan.succession import find_moves


class Renames(NamedTuple):
    moves: Mapping[str, str]  # New name -> old name, for those that stay on this cluster.
    doubtful: frozenset[str]
    cluster_counts: Mapping[str, int]  # Also under the old name of one that leaves this cluster.


async def find_renames(
    revision: Revision,
    variants: Mapping[str, Variant],
    ledger: Ledger,
    resolver: Resolver,
    unknown: Collection[str],
) -> Renames:
    entries, counts = ledger.entries, revision.cluster_counts
    gone = (entries.keys() - revision.placed.keys()).difference(unknown)
    vanished = {name: entries[name].origin for name in gone if entries[name].origin.recipe}
    if not vanished:
        return Renames({}, frozenset(), counts)
    arrived = {name: variants[name] for name in variants.keys() - entries.keys()}
    moves, doubtful = find_moves(vanished, await _origins(revision, arrived, resolver))

    # One commit may both rename a bundle and mistype its selector.
    leaving = {name: vanished[name] for name in vanished.keys() - moves.values() if entries[name].release}
    by_folder = {_folder(origin.directory): name for name, origin in leaving.items()}
    folders = {
        name: _folder(revision.scan.bundles[name].directory)
        for name in revision.placed.keys() - variants.keys() - entries.keys()
    }
    suspects = {
        n: revision.base_variant(n)
        for n, folder in folders.items()
        if leaving and (not counts[n] or folder in by_folder)
    }
    former = {
        name: by_folder[folders[name]] for name in suspects if not counts[name] and folders[name] in by_folder
    }
    former |= find_moves(leaving, await _origins(revision, suspects, resolver))[0]
    return Renames(moves, doubtful, {**counts, **{old: _reach(revision, new) for new, old in former.items()}})


def _reach(revision: Revision, name: str) -> int:
    """On how many clusters a bundle is, counting the copies that Deployers have of it."""
    copies = revision.copies(name) if name in revision.seatings else ()
    return max(revision.cluster_counts[name], sum(len(clusters) for _, clusters in copies))


def _folder(directory: str) -> str:
    return posixpath.basename(directory)


async def _origins(
    revision: Revision, variants: Mapping[str, Variant], resolver: Resolver
) -> dict[str, Origin]:
    origins = {}
    for name, variant in variants.items():
        with contextlib.suppress(ReconcilerError):
            origins[name] = await resolver.origin(revision.snapshot.tree, variant)
    return origins
