"""How a bundle's entry changes from one release to the next, and which new bundle is an old one moved."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Literal

from reconciler.api.kinds import Key
from reconciler.api.ledger import FAREWELL, WAS_SENSITIVE, Entry, Origin
from reconciler.api.release import Release, make_release

FAILED = "failed"  # A note: the id of the release that `atomic` gave up on.
FAILURE = "failure"  # A note: why it did.
HEALTHY = "healthy"
EARLY = "early"  # A note: the chart was rendered before its dependencies were met, and none of it is applied.
RENDER_AGAIN = "render-again"  # A note: now they are. A wanted entry repeats it to say that this is done.
ONCE = "once:"  # Notes that start so belong to an object, and outlive the release.

_FACTS = ("origin", "labels", "depends_on", "clusters", "strategy", "paused")  # They change with no release.
_RENDERED_FROM = ("style", "content", "chart_content", "other_source", "tailored", "answers")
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
        return replace(new, commit=commit, released_at=now, unedited={})
    old = _reinstated(old)
    if FAILED in old.notes and (old.notes[FAILED] == new.release.id or old.origin.input == new.origin.input):
        undone = _rolled_back(old)
        return _with_facts(undone, replace(new, origin=undone.origin))
    if old.release is new.release:
        if old.noted(RENDER_AGAIN) and new.notes.get(RENDER_AGAIN) == old.run:
            old = old.without_note(EARLY).without_note(RENDER_AGAIN)
        return _with_facts(_forgiven(old), new)
    previous, previous_commit, previous_origin = _last_good(old, new, was_healthy)
    objects = {ONCE + manifest.key.id for manifest in new.release.manifests}
    notes = {key: value for key, value in old.notes.items() if key.partition("#")[0] in objects}
    replaced_in_full = (
        was_healthy and not old.tombstones and old.release and not old.release.settings.sensitive
    )
    if old.sensitive and not replaced_in_full and not new.release.settings.sensitive:
        notes[WAS_SENSITIVE] = "true"
    return replace(
        new,
        commit=new.commit or commit,
        released_at=now,
        serial=old.serial + 1,
        event=_next_event(old, new),
        previous=previous,
        previous_commit=previous_commit,
        previous_origin=previous_origin,
        notes=notes,
        tombstones=old.tombstones,
        provenance={},
        unedited={},
    )


def fallback_of(entry: Entry) -> Release | None:
    """Where `atomic` goes back to. A first install goes back to nothing, and an upgrade never does."""
    if entry.release and entry.previous is None and entry.event == "install":
        return make_release([], entry.release.settings)
    return entry.previous


def is_rolled_back(entry: Entry) -> bool:
    """Whether Git still asks for a release that has been undone."""
    return entry.event == "rollback" and (FAILED in entry.notes or not entry.origin.input)


def origin_after_rollback(entry: Entry) -> Origin:
    """The entry's origin, with what its previous release was rendered from. An edit is judged against that.

    The input stays that of the undone release, so that it is not rendered again while it is unchanged.
    """
    previous = entry.previous_origin or Origin()
    return replace(entry.origin, **{name: getattr(previous, name) for name in _RENDERED_FROM})


def added_since_fallback(entry: Entry) -> frozenset[Key]:
    """The objects that a rollback of the entry's release would take away. Empty if there can be none."""
    release = entry.release
    if release is None or (entry.previous is None and not release.settings.atomic):
        return frozenset()
    fallback = fallback_of(entry)
    return _added(release, fallback) if fallback else frozenset()


@lru_cache(maxsize=4)  # It is asked once for each object that a release adopts.
def _added(release: Release, fallback: Release) -> frozenset[Key]:
    return frozenset(release.declared() - fallback.declared())


def _next_event(old: Entry, new: Entry) -> Literal["install", "upgrade", "rollback"]:
    if new.event == "rollback":
        return new.event
    if old.noted(EARLY) and old.release:
        return old.event  # It takes the place of one that never began.
    return "upgrade" if old.installed else new.event


def _reinstated(entry: Entry) -> Entry:
    """A bundle that is back before its removal has got far is not installed a second time."""
    if entry.release or entry.previous is None or entry.noted("pre-delete"):
        return entry
    return replace(entry.without_note(FAREWELL), release=entry.previous, previous=None)


def _with_facts(old: Entry, new: Entry) -> Entry:
    facts = {name: getattr(new, name) for name in _FACTS if getattr(new, name) != getattr(old, name)}
    return replace(old, **facts) if facts else old


def _rolled_back(entry: Entry) -> Entry:
    if entry.event == "rollback":
        return entry
    return replace(
        entry,
        release=fallback_of(entry) or entry.release,
        origin=origin_after_rollback(entry) if entry.previous else entry.origin,
        commit=entry.previous_commit or entry.commit,
        previous=None,
        previous_commit="",
        previous_origin=None,
        abandoned=entry.release if entry.event == "install" and not entry.previous else None,
        serial=entry.serial + 1,
        event="rollback",
        provenance={},
    )


def _forgiven(entry: Entry) -> Entry:
    """Git now asks for the very release that `atomic` went back to."""
    if FAILED not in entry.notes:
        return entry
    notes = {k: v for k, v in entry.notes.items() if k not in (FAILED, FAILURE)}
    return replace(entry, notes=notes)


def _last_good(old: Entry, new: Entry, was_healthy: bool | None) -> tuple[Release | None, str, Origin | None]:
    """The release to go back to from `new`, with its commit and origin.

    `was_healthy` is None if nobody watched `old`.
    """
    none = None, "", None
    present = old.release, old.commit, old.origin
    earlier = old.previous, old.previous_commit, old.previous_origin
    if new.event == "rollback" or old.release is None or new.release is None:
        return none
    if was_healthy or old.noted(HEALTHY) or (old.event == "rollback" and old.installed):
        return present
    # An atomic release notes its own health, so one without the note is known never to have had it.
    if old.previous and (was_healthy is False or old.release.settings.atomic):
        return earlier
    if old.noted(EARLY):
        return earlier
    if new.release.settings.atomic and old.installed:
        return present  # Like Helm, it takes whatever was deployed last.
    return none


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
