"""Carries out what operators decide: pause, resume, approve, and roll back."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection, Container, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial

from pydantic import ConfigDict

from reconciler.api.config import Ref
from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.apply.objects import ApprovalRequest
from reconciler.deploy.recording import approve
from reconciler.ledger.decisions import APPROVAL, HELD_APPROVAL, IN_FLIGHT, PAUSE, Subject, cluster_name
from reconciler.ledger.entries import Ledger
from reconciler.rollout.targets import TargetStatus
from reconciler.runtime import clock
from reconciler.runtime.tasks import together
from reconciler.state.deployments import RepoSync
from reconciler.state.stores import Repository, Stores
from reconciler.status.cache import request_id
from reconciler.status.explanation import bundles_of
from reconciler.status.report import awaiting_approval
from reconciler.status.rows import ClusterRows

log = logging.getLogger(__name__)

Chosen = Callable[[RepoSync, str, ApprovalRequest], bool]  # It takes the request's bundle too.

_LEDGER_SECONDS = 5


@dataclass(frozen=True, slots=True, kw_only=True)
class Selection:
    """Selects bundles, repositories and clusters by name or pattern. An empty field selects all."""

    bundle: str = ""
    repos: tuple[str, ...] = ()
    clusters: tuple[str, ...] = ()

    __pydantic_config__ = ConfigDict(extra="forbid")  # A misspelt key must not widen it to everything.


@dataclass(frozen=True, slots=True, kw_only=True)
class Approval:
    """Names the held actions and waiting partitions that an operator approves."""

    ids: frozenset[str]
    clusters: frozenset[str] = frozenset()  # If no cluster is named, the whole of each partition is approved.

    __pydantic_config__ = ConfigDict(extra="forbid")


async def set_paused(stores: Stores, selection: Selection, paused: bool) -> list[str]:
    """Pauses or resumes the selection. Returns what was paused or resumed."""
    decisions = stores.decisions
    clusters = _clusters(stores, selection)
    where = f"on {', '.join(cluster[1] for cluster in clusters)}" if clusters else "everywhere"
    done = []
    for label, bundle in _bundles(stores, selection):
        for cluster in [*map(cluster_name, clusters)] or [""]:
            decisions.set(Subject(PAUSE, label, bundle, cluster), paused)
        if not paused:  # Resuming also frees the slots that offline clusters keep.
            for slot in decisions.about(IN_FLIGHT):
                if label in ("", slot.repo) and (not bundle or slot.bundle in ("", bundle)):
                    decisions.set(slot, None)
        name = stores.repos[label].identity.name if label else ""
        stores.history.add("paused" if paused else "resumed", name, bundle, message=where)
        done.append(f"{bundle or name or 'everything'} {where}")
    for rollout in stores.rollouts.all():
        stores.rollouts.lay_out_again(rollout)
    await _make_durable(stores)
    return done


async def roll_back(stores: Stores, selection: Selection) -> list[str]:
    """Rolls back every bundle that a pattern names, or none. Returns what was rolled back."""
    chosen = set(_clusters(stores, selection))
    if not selection.bundle:
        raise ReconcilerError("name the bundle to roll back")
    found = {}
    for label, bundle in _bundles(stores, selection):
        everywhere = _targets(stores, stores.repos[label], bundle)
        if targets := {ref: target for ref, target in everywhere.items() if not chosen or ref in chosen}:
            found[label, bundle] = targets
    if not found:
        raise ReconcilerError(
            f"bundle {selection.bundle} is not on any such cluster; see `reconciler status`"
        )
    for (_, bundle), targets in found.items():
        if not any(target.current and target.undoable for target in targets.values()):
            raise ReconcilerError(
                f"bundle {bundle} has no earlier healthy release to go back to; revert it in Git"
            )
    done = []
    for (label, bundle), targets in found.items():
        count = stores.roll_back(stores.repos[label], bundle, targets, "by an operator")
        done.append(f"{bundle} on {count} cluster{'' if count == 1 else 's'}")
    await _make_durable(stores)
    return done


async def approve_held(stores: Stores, chosen: Chosen) -> list[str]:
    """Lets through exactly the held actions that are chosen, on this process's clusters. Returns their ids."""
    found = [
        (sync, name, requests)
        for sync in stores.all_syncs()
        for name, deployment in sync.deployments.items()
        if (requests := [request for request in deployment.status.held if chosen(sync, name, request)])
    ]
    await together(
        approve(stores.clusters[sync.cluster], sync, name, requests) for sync, name, requests in found
    )
    return [request_id(sync, name, request) for sync, name, requests in found for request in requests]


def with_ids(ids: Container[str]) -> Chosen:
    return lambda sync, bundle, request: request_id(sync, bundle, request) in ids


async def approve_elsewhere(
    stores: Stores, clusters: Iterable[ClusterRows], ids: Container[str]
) -> list[str]:
    """Approves held actions on clusters that other processes serve. Those find the approval in the record."""
    chosen = [(cluster.ref, id) for cluster in clusters for id in cluster.held_ids() if id in ids]
    for cluster, id in chosen:
        stores.decisions.set(
            Subject(HELD_APPROVAL, cluster=cluster_name(cluster), detail=id), clock.timestamp()
        )
    if chosen:
        await _make_durable(stores)
    return [id for _, id in chosen]


async def approve_partitions(stores: Stores, ids: Collection[str], only: Collection[str] = ()) -> list[str]:
    """Approves the waiting partitions that have these ids, and returns the ids that it found.

    `only` has the names of clusters, if the rest of their partitions are to keep waiting.
    """
    approved = []
    for rollout, waiting, described in list(awaiting_approval(stores)):
        clusters = [ref for ref in waiting if not only or ref[1] in only or cluster_name(ref) in only]
        if described["id"] not in ids or not clusters:
            continue
        for cluster in clusters:
            stores.decisions.set(rollout.subject(APPROVAL, cluster), rollout.status.targets[cluster].input)
        message = f"partition {described['partition']}"
        if only:
            message += f", on {', '.join(name for _, name in clusters)}"
        stores.history.add(
            "approved", described["repo"], rollout.bundle, commit=described["commit"], message=message
        )
        approved.append(described["id"])
    if approved:
        await _make_durable(stores)
    return approved


def _targets(stores: Stores, repo: Repository, bundle: str) -> dict[Ref, TargetStatus]:
    placed = repo.revision.clusters_of(bundle) if repo.revision else ()
    if rollout := stores.rollouts.get(repo.label, bundle):
        return dict.fromkeys(placed, TargetStatus()) | rollout.status.targets
    return {ref: stores.target(repo, bundle, ref) or TargetStatus() for ref in placed}


def _clusters(stores: Stores, selection: Selection) -> list[Ref]:
    found = []
    for pattern in selection.clusters:
        declared = stores.config.documents.clusters
        matches = [ref for ref in declared if fnmatchcase(ref[1], pattern) or pattern == cluster_name(ref)]
        if not matches:
            raise ReconcilerError(f"there is no cluster named {pattern}; see `reconciler status`")
        found += matches
    return found


def _bundles(stores: Stores, selection: Selection) -> list[tuple[str, str]]:
    """Returns pairs of a repository's label and a bundle, in which an empty part means all."""
    if not (selection.bundle or selection.repos):
        return [("", "")]
    found = []
    for label, repo in stores.repos.items():
        if selection.repos and not any(
            name == label or fnmatchcase(repo.identity.name, name) for name in selection.repos
        ):
            continue
        if selection.bundle:
            found += [
                (label, name) for name in sorted(bundles_of(repo)) if fnmatchcase(name, selection.bundle)
            ]
        else:
            found.append((label, ""))
    if not found:
        what = "bundle" if selection.bundle else "repository"
        raise ReconcilerError(f"there is no {what} of that name; see `reconciler status`")
    return found


async def _make_durable(stores: Stores) -> None:
    """Writes the decisions to the record, and to the ledger of every cluster that answers soon."""

    def with_decisions(sync: RepoSync, ledger: Ledger) -> Ledger:
        return replace(ledger, decisions=stores.decisions.binding(sync.label, sync.cluster, ledger.entries))

    try:
        await stores.decisions.save()
    except ReconcilerError as error:
        if not stores.role.serves_all:
            raise TransientError(
                f"{error}; the decision may not have reached every cluster, so repeat it"
            ) from None
        log.warning("%s; the decision is kept in memory and in the ledgers", error)
    # The LedgerController would do this too, but only while the source can be read.
    writes = [
        sync.journal.change(partial(with_decisions, sync))
        for sync in stores.all_syncs()
        if not sync.lock.refusal
    ]
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_LEDGER_SECONDS):
            await asyncio.gather(*writes, return_exceptions=True)
