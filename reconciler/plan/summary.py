"""Counts of states, and the one that stands for them all."""

from collections import Counter
from collections.abc import Iterable

from reconciler.api.data import Object
from reconciler.api.fleet import State

_RANKS = ("Ready", "NotReady", "Pending", "OutOfSync", "Modified", "WaitApplied", "ErrApplied")


def summarise(states: Iterable[str]) -> Object:
    """With Fleet's counters and ranking, but over every target rather than the first ten."""
    counts = Counter(states)
    counters = {state[0].lower() + state[1:]: count for state, count in counts.items()}
    return {
        "state": max(counts, key=_RANKS.index, default="Ready"),
        "desiredReady": counts.total(),
        **counters,
    }


def target_state(own: State, *, held_back: bool) -> State:
    """Trouble with the release that a cluster has outranks its waiting for the next."""
    return "OutOfSync" if held_back and own in ("Ready", "Modified", "Pending") else own
