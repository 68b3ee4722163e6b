"""Decisions that Git does not hold, such as a pause. Of two about one subject, the later stands."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from reconciler.api.data import Json


class Subject(NamedTuple):
    """What a decision is about. An empty part means all."""

    kind: str
    repo: str = ""  # Its identity's label.
    bundle: str = ""
    cluster: str = ""  # As `workspace/name`.
    detail: str = ""


class Decision(NamedTuple):
    value: Json
    at: float


Facts = Mapping[Subject, Decision]


def stored(facts: Facts) -> list[Json]:
    return [[list(subject), *decision] for subject, decision in sorted(facts.items())]


def restored(rows: Iterable[Json]) -> dict[Subject, Decision]:
    return {Subject(*subject): Decision(value, float(at)) for subject, value, at in rows}
