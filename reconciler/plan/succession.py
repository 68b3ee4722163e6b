"""How a bundle's entry changes from one release to the next, and which new bundle is an old one moved."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from reconciler.model.ledger import FAREWELL, Entry, Origin
from reconciler.model.release import make_release

FAILED = "failed"  # A note: the id of the release that `atomic` gave up on.
FAILURE = "failure"  # A note: why it did.
HEALTHY = "healthy"
ADOPTED = "adopted:"  # Notes that start so name objects that a rollback must not delete.
ONCE = "once:"  # Notes that start so belong to an object, and outlive the release.

_FACTS = ("origin", "labels", "depends_on", "clusters", "strategy", "paused")  # They change with no release.
_SIGNS_OF_A_MOVE: tuple[Callable[[Origin], object], ...] = (
    lambda origin: (origin.directory, origin.chart),
    lambda origin: (origin.recipe, posixpath.basename(origin.directory)),
    lambda origin: origin.recipe,
    lambda origin: origin.chart and (origin.chart, posixpath.basename(origin.directory)),
)


def succeed(old: Entry | None, new: Entry, commit: str, now: float, was_healthy: bool | None) -> Entry:
    """`old` itself if nothing differs, so that callers can compare by identity."""
    assert new.release
    if old is None:
        return replace(new, commit=commit, released_at=now)
    if old.release is None and old.previous and not old.noted("pre-delete"):
        # It is back before all of it was removed, so it is not installed a second time.
        old = replace(old.without_note(FAREWELL), release=old.previous, previous=None)
    if FAILED in old.notes and (old.notes[FAILED] == new.release.id or old.origin.input == new.origin.input):
        return old if old.event == "rollback" else _rolled_back(old, new)
    if old.release is new.release:
        facts = {name: getattr(new, name) for name in _FACTS if getattr(new, name) != getattr(old, name)}
        return replace(old, **facts) if facts else old
    if new.event == "rollback" or old.release is None:
        previous, previous_commit = None, ""
    elif (
        was_healthy
        or old.noted(HEALTHY)
        or (was_healthy is None and old.previous is None and new.release.settings.atomic)
    ):
        previous, previous_commit = old.release, old.commit
    elif was_healthy is None and not old.release.settings.atomic:
        previous, previous_commit = None, ""  # An older one may not be the last that was healthy.
    else:
        previous, previous_commit = old.previous, old.previous_commit
    objects = {ONCE + manifest.key.id for manifest in new.release.manifests}
    return replace(
        new,
        commit=new.commit or commit,
        released_at=now,
        serial=old.serial + 1,
        event="upgrade" if old.installed and new.event != "rollback" else new.event,
        previous=previous,
        previous_commit=previous_commit,
        notes={key: value for key, value in old.notes.items() if key.partition("#")[0] in objects},
        tombstones=old.tombstones,
    )


def _rolled_back(old: Entry, new: Entry) -> Entry:
    """The origin stays that of the failed release, so that an unchanged input is not rendered again."""
    assert new.release
    release = old.previous or (
        new.release if old.event == "upgrade" else make_release([], new.release.settings)
    )
    return replace(old, release=release, previous=None, serial=old.serial + 1, event="rollback")


def approximate(count: int) -> int:
    """Rounds up by at most an eighth, so that a large fleet can grow without every ledger being rewritten."""
    step = 1 << max(0, count.bit_length() - 4)
    return -(-count // step) * step


def find_moves(
    vanished: Mapping[str, Origin], appeared: Mapping[str, Origin]
) -> tuple[dict[str, str], frozenset[str]]:
    """New name -> old name where one sign fits exactly one pair, and the charts that may have moved."""
    moves: dict[str, str] = {}
    olds, news = dict(vanished), dict(appeared)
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
