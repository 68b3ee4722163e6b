"""Recognises a bundle that has been renamed or moved: by its files if they give a sure sign, or else by its objects."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from reconciler.api.kinds import NAMESPACE
from reconciler.ledger.entries import Desired, Entry, Origin


def moves_by_content(entries: Mapping[str, Entry], desired: Desired) -> dict[str, str]:
    """Maps new names to old ones. A bundle that was split is followed by the part that has most of its objects."""
    present = {*desired.wanted, *desired.unknown, *desired.cluster_counts, *desired.moves.values()}
    former = {
        manifest.key: name
        for name in entries.keys() - present
        if (release := entries[name].release)
        for manifest in release.manifests
        if manifest.key.type != NAMESPACE and not manifest.policy.chart_crd
    }
    if not former:
        return {}
    shared = Counter(
        (name, former[manifest.key])
        for name in sorted(desired.wanted.keys() - entries.keys() - desired.moves.keys())
        if (release := desired.wanted[name].release)
        for manifest in release.manifests
        if manifest.key in former
    )
    moves: dict[str, str] = {}
    for (new, old), _ in shared.most_common():
        if new not in moves and old not in moves.values():
            moves[new] = old
    return moves


_SIGNS_OF_A_MOVE: tuple[Callable[[Origin], object], ...] = (
    lambda origin: (origin.directory, origin.chart),
    lambda origin: (origin.recipe, posixpath.basename(origin.directory)),
    lambda origin: origin.recipe,
    lambda origin: origin.chart and (origin.chart, posixpath.basename(origin.directory)),
)


def find_moves(
    vanished: Mapping[str, Origin], appeared: Mapping[str, Origin]
) -> tuple[dict[str, str], frozenset[str]]:
    """Maps new names to old ones where a sign fits exactly one pair, and names the charts that may have moved."""
    moves: dict[str, str] = {}
    olds = dict(vanished)
    news = dict(appeared)
    for sign in _SIGNS_OF_A_MOVE:
        candidates: defaultdict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, origins in enumerate((olds, news)):
            for name, origin in origins.items():
                candidates[sign(origin)][side].append(name)
        for value, (old_names, new_names) in candidates.items():
            if value and len(old_names) == len(new_names) == 1:
                moves[new_names[0]] = old_names[0]
                del olds[old_names[0]], news[new_names[0]]
    new_charts = {origin.chart for origin in news.values()} - {""}
    return moves, frozenset(name for name, origin in olds.items() if origin.chart in new_charts)
