"""Recognises a renamed bundle by its objects, where its files give no sure sign."""

from collections import Counter
from collections.abc import Mapping

from reconciler.api.kinds import NAMESPACE
from reconciler.api.ledger import Desired, Entry


def moves_by_content(entries: Mapping[str, Entry], desired: Desired) -> dict[str, str]:
    """New name -> old name. A bundle that was split is followed by the part that has most of its objects."""
    present = {*desired.wanted, *desired.unknown, *desired.cluster_counts, *desired.moves.values()}
    former = {
        manifest.key: name
        for name in entries.keys() - present
        if (release := entries[name].release)
        for manifest in release.manifests
        if manifest.key.type != NAMESPACE
    }
    shared = Counter(
        (name, former[manifest.key])
        for name in (sorted(desired.wanted.keys() - entries.keys() - desired.moves.keys()) if former else ())
        if (release := desired.wanted[name].release)
        for manifest in release.manifests
        if manifest.key in former
    )
    moves: dict[str, str] = {}
    for (new, old), _ in shared.most_common():
        if new not in moves and old not in moves.values():
            moves[new] = old
    return moves
