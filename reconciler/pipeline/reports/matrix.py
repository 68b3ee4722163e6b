"""The whole fleet at one character for each target, for the web page."""

from collections.abc import Mapping, Sequence
from itertools import islice

from reconciler.api.data import Object
from reconciler.api.decisions import Subject
from reconciler.pipeline.decisions import PAUSE
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.reports import status
from reconciler.pipeline.reports.rows import ClusterRows, Sheet, paced
from reconciler.pipeline.reports.tally import Tally

LETTERS = {
    "Ready": "R",
    "NotReady": "N",
    "Pending": "P",
    "OutOfSync": "O",
    "Modified": "M",
    "WaitApplied": "W",
    "ErrApplied": "E",
}
_NO_TARGET = "."
_MOST_HELD = 200


async def matrix(engine: Engine, clusters: Sequence[ClusterRows]) -> Object:
    tally, held = Tally(engine), list[tuple[ClusterRows, Sheet]]()
    bundles: dict[str, set[str]] = {}
    owners: dict[str, Sheet] = {}
    async for cluster in paced(clusters):
        tally.add(cluster)
        for sheet in cluster.sheets:
            owners[sheet.label] = sheet
            bundles.setdefault(sheet.label, set()).update([row.bundle for row in sheet.rows])
            if any(row.held for row in sheet.rows):
                held.append((cluster, sheet))
    columns = {label: sorted(names) for label, names in sorted(bundles.items())}
    return {
        "bundles": [
            {"id": label, "repo": owners[label].repo, "workspace": owners[label].workspace, "name": name}
            for label, names in columns.items()
            for name in names
        ],
        "clusters": [
            status.describe_cluster(cluster) | {"cells": _cells(cluster, columns)}
            async for cluster in paced(clusters)
        ],
        "rollouts": [rollout async for rollout in paced(tally.rollouts()) if not rollout["finished"]],
        "approvals": status.approvals(engine),
        **_held(held),
        "pauses": _pauses(engine),
        "repos": status.repos(engine),
    }


def _cells(cluster: ClusterRows, columns: Mapping[str, Sequence[str]]) -> str:
    letters = {
        sheet.label: {row.bundle: LETTERS[row.state] for row in sheet.rows} for sheet in cluster.sheets
    }
    return "".join(
        "".join([letters[label].get(name, _NO_TARGET) for name in names])
        if label in letters
        else _NO_TARGET * len(names)
        for label, names in columns.items()
    )


def _held(sheets: Sequence[tuple[ClusterRows, Sheet]]) -> Object:
    entries = (
        cluster.place(sheet) | {"bundle": row.bundle} | held.described()
        for cluster, sheet in sheets
        for row in sheet.rows
        for held in row.held
    )
    count = sum(len(row.held) for _, sheet in sheets for row in sheet.rows)
    return {"held": list(islice(entries, _MOST_HELD)), "heldCount": count}


def _pauses(engine: Engine) -> list[Object]:
    """Operators' pauses, without those that a later, wider decision has overridden."""
    return [
        {
            "id": subject.repo,
            "repo": engine.repositories[subject.repo].identity.name if subject.repo else "",
            "bundle": subject.bundle,
            "cluster": subject.cluster,
        }
        for subject in engine.decisions.about(PAUSE)
        if (not subject.repo or subject.repo in engine.repositories) and _stands(engine, subject)
    ]


def _stands(engine: Engine, subject: Subject) -> bool:
    workspace, _, name = subject.cluster.partition("/")
    covering = engine.decisions.binding(subject.repo, (workspace, name), {subject.bundle})
    latest = max((made for each, made in covering.items() if each.kind == PAUSE), key=lambda made: made.at)
    return bool(latest.value)
