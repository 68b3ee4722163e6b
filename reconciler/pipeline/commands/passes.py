"""The commands that go through the pipeline once."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from reconciler.api.config import Cluster
from reconciler.api.errors import ReconcilerError
from reconciler.api.ledger import Desired, Ledger
from reconciler.converge.diff import Difference, differences
from reconciler.kube.errors import is_outage
from reconciler.pipeline.commands import approvals, operations
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.reports.targets import Target, targets
from reconciler.pipeline.repository import Repository
from reconciler.pipeline.resolving.propagation import with_dependencies
from reconciler.pipeline.resolving.wishes import Wishes
from reconciler.runtime.backoff import Backoff
from reconciler.runtime.tasks import CRASHED, together


async def sync(engine: Engine, *, wait: bool, approve: bool, seconds: float) -> bool:
    """False if time ran out."""
    try:
        async with asyncio.timeout(seconds):
            await _settle(engine)
            if approve and await approvals.approve(engine, approvals.meant_by_sync(engine)):
                await _settle(engine)
            if approve and await operations.approve_partitions(
                engine, [w["id"] for w, _, _ in operations.awaiting_approval(engine)]
            ):
                await _settle(engine)
            if wait:
                for member in engine.members.values():
                    member.site.observer.start_watching()
                await _wait_until_ready(engine)
    except TimeoutError:
        return False
    await engine.releases.collect()
    return True


async def _wait_until_ready(engine: Engine) -> None:
    """Also waits out every outage, which without `--wait` ends a pass after a few attempts."""
    backoff = Backoff()
    while True:
        await engine.activity.until(lambda: not _moving(engine) and not any(map(_awaited, targets(engine))))
        retries = list(_retries_after_outages(engine))
        if not retries:
            return
        await asyncio.sleep(backoff.next_delay())
        for retry in retries:
            retry()


def _retries_after_outages(engine: Engine) -> Iterator[Callable[[], None]]:
    for repository in engine.repositories.values():
        if repository.error and is_outage(repository.error):
            yield partial(engine.poll, repository)
    for member in engine.members.values():
        if member.error and is_outage(member.error):
            yield member.check
    for delivery in engine.deliveries():
        if delivery.error and is_outage(delivery.error):
            yield delivery.wake
        if delivery.wishes.troubled_by_outage:
            yield delivery.recheck
        for name, run in delivery.tenant.runs.items():
            if run.report.outage:
                yield partial(delivery.tenant.wake, name)


async def _settle(engine: Engine) -> None:
    """Also gives a chart another go once other bundles have landed, as they may bring its values or APIs."""
    failures = None
    while True:
        await engine.activity.until(lambda: not _moving(engine))
        troubled = [d for d in engine.deliveries() if d.wishes.awaits_cluster]
        if not troubled or failures == (failures := sum(d.wishes.awaits_cluster for d in troubled)):
            break
        for delivery in troubled:
            delivery.recheck()
    for delivery in engine.deliveries():
        with contextlib.suppress(ReconcilerError):
            await delivery.tenant.hold_strays()
    await engine.activity.until(lambda: not _moving(engine))


def _moving(engine: Engine) -> bool:
    return any(campaign.moving for campaign in engine.rollouts.campaigns()) or any(
        delivery.retrying
        or (delivery.tenant.running and any(run.report.hopeful for run in delivery.tenant.runs.values()))
        for delivery in engine.deliveries()
    )


def _awaited(target: Target) -> bool:
    report = target.report
    return target.state == "NotReady" and not report.degraded


def problems(engine: Engine) -> Iterator[str]:
    """Failures of whole repositories and clusters."""
    yield from (f"internal error in {name}; see the log" for name in sorted(CRASHED))
    for repository in engine.repositories.values():
        yield from (f"repository {repository.identity.name}: {problem}" for problem in repository.problems())
    for member in engine.members.values():
        if error := member.error or next((d.error for d in member.deliveries.values() if d.error), None):
            yield f"cluster {member.cluster.name}: {error}"


def render_failures(engine: Engine) -> Iterator[str]:
    offers = filter(None, (delivery.tenant.desired for delivery in engine.deliveries()))
    yield from dict.fromkeys(
        f"bundle {name}: {u.error}" for offer in offers for name, u in offer.unknown.items()
    )


def failures(engine: Engine, *, wait: bool, in_time: bool) -> Iterator[str]:
    """Why a sync did not succeed. A held removal is not a failure."""
    yield from problems(engine)
    bad = ("ErrApplied", "WaitApplied", "Pending", *(["NotReady"] if wait else []))
    alike: dict[tuple[str, str], list[str]] = {}
    for target in targets(engine):
        started = target.member.connected and target.delivery.tenant.desired is not None
        if started and target.state in bad:
            alike.setdefault((target.bundle, target.message or target.state), []).append(
                target.member.cluster.name
            )
    for (bundle, message), clusters in alike.items():
        yield f"bundle {bundle} on {clusters[0] if len(clusters) == 1 else f'{len(clusters)} clusters'}: {message}"
    for campaign in engine.rollouts.campaigns():
        if campaign.stuck:
            yield f"the rollout of bundle {campaign.bundle} has stopped: {campaign.stuck}"
    for event in engine.history.since_start("rolled back"):
        yield f"bundle {event['bundle']} was rolled back {event['message']}"
    if not in_time:
        yield "time ran out before everything had finished; raise --timeout to wait longer"


async def diff(engine: Engine) -> dict[str, list[Difference]]:
    """By cluster."""
    await engine.activity.until(lambda: True)
    deliveries = [delivery for delivery in engine.deliveries() if delivery.tenant.desired]
    found: dict[str, list[Difference]] = {}
    for delivery, some in zip(
        deliveries, await together(differences(d.tenant) for d in deliveries), strict=True
    ):
        found.setdefault(delivery.resolver.cluster.name, []).extend(some)
    return found


async def offline(
    engine: Engine, repository: Repository, cluster: Cluster, ledger: Ledger | None = None
) -> Desired | None:
    """What a repository wants on a cluster, as far as that can be known without asking it."""
    await engine.activity.until(lambda: True)
    revision, resolver, ledger = repository.revision, engine.resolver(cluster), ledger or Ledger()
    if revision is None:
        return None
    desired = await Wishes(engine.tasks, lambda: None, lambda _: None).desired(revision, ledger, resolver, "")
    return await with_dependencies(desired, revision, ledger, resolver, engine.interpreters)
