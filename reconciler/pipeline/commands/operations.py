"""What operators can decide about rollouts: pause, resume, approve a partition, roll back."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pydantic import ConfigDict

from reconciler.api.config import Ref
from reconciler.api.data import Object, digest
from reconciler.api.decisions import Subject
from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.pipeline.decisions import PAUSE, RELEASE, cluster_name
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.reports.rows import ClusterRows
from reconciler.pipeline.rollout.campaign import APPROVAL, IN_FLIGHT, Campaign
from reconciler.plan.board import ABSENT, Standing

log = logging.getLogger(__name__)

_LEDGER_SECONDS = 5


@dataclass(frozen=True, slots=True, kw_only=True)
class Selection:
    """Names or patterns. None of a sort means all."""

    bundle: str = ""
    repos: tuple[str, ...] = ()
    clusters: tuple[str, ...] = ()

    __pydantic_config__ = ConfigDict(extra="forbid")  # A misspelt key must not widen it to everything.


@dataclass(frozen=True, slots=True, kw_only=True)
class Approval:
    ids: frozenset[str]
    clusters: frozenset[str] = frozenset()  # Names. None means the whole of each partition.

    __pydantic_config__ = ConfigDict(extra="forbid")


async def set_paused(engine: Engine, selection: Selection, paused: bool) -> list[str]:
    """Says what was paused or resumed."""
    clusters = _clusters(engine, selection)
    done = []
    for label, bundle in _bundles(engine, selection):
        for cluster in [*map(cluster_name, clusters)] or [""]:
            engine.decisions.set(Subject(PAUSE, label, bundle, cluster), paused)
        for doubt in () if paused else engine.decisions.about(IN_FLIGHT):
            if label in ("", doubt.repo) and (not bundle or doubt.bundle in ("", bundle)):
                engine.decisions.set(doubt, None)
        name = engine.repositories[label].identity.name if label else ""
        where = f"on {', '.join(cluster[1] for cluster in clusters)}" if clusters else "everywhere"
        engine.history.add("paused" if paused else "resumed", name, bundle, message=where)
        done.append(f"{bundle or name or 'everything'} {where}")
    engine.rollouts.reconsider()
    await make_durable(engine)
    return done


async def roll_back(engine: Engine, selection: Selection) -> list[str]:
    """Says what was rolled back: every bundle that a pattern names, or none."""
    chosen, done = set(_clusters(engine, selection)), []
    if not selection.bundle:
        raise ReconcilerError("name the bundle to roll back")
    found = {
        each: {c: s for c, s in _standings(engine, *each).items() if not chosen or c in chosen}
        for each in _bundles(engine, selection)
    }
    if not any(found.values()):
        raise ReconcilerError(
            f"bundle {selection.bundle} is not on any such cluster; see `reconciler status`"
        )
    found = {each: standings for each, standings in found.items() if standings}
    for (_, bundle), standings in found.items():
        if not any(standing.current and standing.undoable for standing in standings.values()):
            raise ReconcilerError(
                f"bundle {bundle} has no earlier healthy release to go back to; revert it in Git"
            )
    for (label, bundle), standings in found.items():
        undone = engine.rollouts.roll_back(label, bundle, standings, "by an operator")
        done.append(f"{bundle} on {len(undone)} cluster{'s' * (len(undone) != 1)}")
    await make_durable(engine)
    return done


def awaiting_approval(engine: Engine) -> Iterator[tuple[Object, Campaign, list[Ref]]]:
    """Each partition that waits for approval. Its id covers exactly the releases that are staged now."""
    for campaign in engine.rollouts.campaigns():
        for stage, clusters in campaign.last.unapproved.items():
            standings = campaign.board.standings
            inputs = [(cluster, standings.get(cluster, Standing()).input) for cluster in clusters]
            repository = engine.repositories.get(campaign.repo)
            description = {
                "id": digest(campaign.repo, campaign.bundle, inputs)[:10],
                "repo": repository.identity.name if repository else "",
                "bundle": campaign.bundle,
                "partition": stage,
                "commit": repository.revision.snapshot.commit if repository and repository.revision else "",
                "clusters": [name for _, name in clusters],
                "leaving": [ref[1] for ref in clusters if standings.get(ref, Standing()).staged == ABSENT],
            }
            yield description, campaign, clusters


async def approve_partitions(engine: Engine, ids: Collection[str], only: Collection[str] = ()) -> list[str]:
    """`only` has the names of clusters, if the rest of their partitions are to keep waiting."""
    chosen = [
        (description, campaign, meant)
        for description, campaign, clusters in awaiting_approval(engine)
        if description["id"] in ids and (meant := [ref for ref in clusters if not only or ref[1] in only])
    ]
    for description, campaign, clusters in chosen:
        for cluster in clusters:
            engine.decisions.set(campaign.subject(APPROVAL, cluster), campaign.board.standings[cluster].input)
        message = f"partition {description['partition']}"
        message += f", on {', '.join(name for _, name in clusters)}" if only else ""
        engine.history.add(
            "approved", description["repo"], campaign.bundle, commit=description["commit"], message=message
        )
    if chosen:
        await make_durable(engine)
    return [description["id"] for description, _, _ in chosen]


async def approve_elsewhere(
    engine: Engine, clusters: Iterable[ClusterRows], ids: Container[str]
) -> list[str]:
    """Held actions on clusters that other processes serve. Those find the approval in the record."""
    chosen = [(cluster.ref, id) for cluster in clusters for id in held_ids(cluster) if id in ids]
    for cluster, id in chosen:
        engine.decisions.set(Subject(RELEASE, cluster=cluster_name(cluster), detail=id), time.time())
    if chosen:
        await make_durable(engine)
    return [id for _, id in chosen]


def held_ids(cluster: ClusterRows) -> set[str]:
    return {held.id for sheet in cluster.sheets for row in sheet.rows for held in row.held}


def _standings(engine: Engine, label: str, bundle: str) -> dict[Ref, Standing]:
    revision = engine.repositories[label].revision
    standings = {
        c: Standing()
        for _, clusters in (revision.placed.get(bundle, ()) if revision else ())
        for c in clusters
    }
    if campaign := engine.rollouts.campaign(label, bundle):
        return standings | campaign.board.standings
    standings |= engine.rollouts.elsewhere(label, bundle)
    deliveries = (
        (ref, engine.members[ref].deliveries.get(label)) for ref in standings.keys() & engine.members.keys()
    )
    return standings | {ref: delivery.admission.standing(bundle) for ref, delivery in deliveries if delivery}


def _clusters(engine: Engine, selection: Selection) -> list[Ref]:
    found = []
    for pattern in selection.clusters:
        matches = [
            ref
            for ref in engine.config.clusters
            if fnmatchcase(ref[1], pattern) or pattern == cluster_name(ref)
        ]
        if not matches:
            raise ReconcilerError(f"there is no cluster named {pattern}; see `reconciler status`")
        found += matches
    return found


def _bundles(engine: Engine, selection: Selection) -> list[tuple[str, str]]:
    """(repository label, bundle), where an empty one means all."""
    if not (selection.bundle or selection.repos):
        return [("", "")]
    found = []
    for label, repository in engine.repositories.items():
        if selection.repos and not any(
            name == label or fnmatchcase(repository.identity.name, name) for name in selection.repos
        ):
            continue
        names = (
            {*repository.revision.placed, *repository.revision.scan.failures}
            if repository.revision
            else set()
        )
        names.update(*(d.tenant.ledger.entries for d in engine.deliveries() if d.repository is repository))
        chosen = (
            [name for name in sorted(names) if fnmatchcase(name, selection.bundle)]
            if selection.bundle
            else [""]
        )
        found += [(label, name) for name in chosen]
    if not found:
        raise ReconcilerError(
            f"there is no {'bundle' if selection.bundle else 'repository'} of that name; see `reconciler status`"
        )
    return found


async def make_durable(engine: Engine) -> None:
    """In the record, and in the ledger of every cluster that answers soon."""
    try:
        await engine.decisions.save()
    except ReconcilerError as error:
        if not engine.role.serves_all:
            raise TransientError(
                f"{error}; the decision may not have reached every cluster, so repeat it"
            ) from None
        log.warning("%s; the decision is kept in memory and in the ledgers", error)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_LEDGER_SECONDS):
            await asyncio.gather(*(d.record_decisions() for d in engine.deliveries()), return_exceptions=True)
