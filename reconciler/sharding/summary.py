"""What the process that serves a cluster tells the others about it."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from reconciler.api.data import Object
from reconciler.pipeline.member import Member
from reconciler.pipeline.reports.rows import ClusterRows, Row, Sheet
from reconciler.pipeline.rollout.admission import ITS_TURN
from reconciler.plan.board import Standing
from reconciler.sharding.papers import MOST_PACKED_BYTES, Paper, pack

_BRIEF_MESSAGE, _BRIEF_HELD = 200, 100


class Part(NamedTuple):
    """One repository on the cluster."""

    token: str  # Of the revision that it has judged.
    standings: dict[str, Standing]
    staged: tuple[str, ...]
    departing: dict[str, Object]  # The last strategy of each bundle that has left Git.


class Summary(NamedTuple):
    rows: ClusterRows
    parts: dict[str, Part]
    declined: tuple[str, ...] = ()  # Grants that it will never use.


_FORM = TypeAdapter(Summary)


def parts_of(member: Member, before: Summary | None) -> dict[str, Part]:
    """What cannot be read now stays as it was last seen."""
    parts = dict(before.parts) if before else {}
    for label, delivery in member.deliveries.items():
        if (admission := delivery.admission).token:
            standings = admission.standings()
            departing = {
                name: each.model_dump(exclude_unset=True) for name, each in admission.departing.items()
            }
            parts[label] = Part(
                admission.token, standings, tuple(filter(admission.coordinates, standings)), departing
            )
    return {label: parts[label] for label in sorted(parts.keys() & member.repositories.keys())}


def write(summary: Summary) -> bytes:
    if len(packed := pack(_FORM.dump_json(summary))) <= MOST_PACKED_BYTES:
        return packed
    return pack(_FORM.dump_json(summary._replace(rows=_edited(summary.rows, _brief))))


def read(paper: Paper) -> Summary | None:
    with contextlib.suppress(ValidationError):
        return _FORM.validate_json(paper.content)
    return None


def without_reasons(rows: ClusterRows, reason: Callable[[str, str], str]) -> ClusterRows:
    """Why a cluster waits changes with each move of another, and every reader can work it out."""

    def edit(sheet: Sheet, row: Row) -> Row:
        said = reason(sheet.label, row.bundle) if row.message else ""
        return row._replace(message=row.message.replace(said, ITS_TURN)) if said else row

    return _edited(rows, edit)


def with_reasons(rows: ClusterRows, reason: Callable[[str, str], str]) -> ClusterRows:
    def edit(sheet: Sheet, row: Row) -> Row:
        if not row.message.endswith(ITS_TURN):
            return row
        return row._replace(message=row.message.removesuffix(ITS_TURN) + reason(sheet.label, row.bundle))

    return _edited(rows, edit)


def _brief(sheet: Sheet, row: Row) -> Row:
    return row._replace(
        message=row.message[:_BRIEF_MESSAGE], modified=(), non_ready=(), held=row.held[:_BRIEF_HELD]
    )


def _edited(rows: ClusterRows, edit: Callable[[Sheet, Row], Row]) -> ClusterRows:
    sheets = (sheet._replace(rows=tuple(edit(sheet, row) for row in sheet.rows)) for sheet in rows.sheets)
    return rows._replace(sheets=tuple(sheets))
