"""Removes what a repository deployed, going by the ledgers alone, so it works after the GitRepo has gone."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from reconciler.api.errors import ReconcilerError, UsageError
from reconciler.api.kinds import Key
from reconciler.api.ledger import Desired, Identity
from reconciler.converge.bundles.report import listing
from reconciler.converge.ledger.codec import UNREADABLE
from reconciler.converge.ledger.store import NAME_PREFIX, list_versions, read_head
from reconciler.converge.tenant import Tenant
from reconciler.kube.discovery import SECRETS
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.member import Member
from reconciler.runtime.tasks import together
from reconciler.sources import urls


@dataclass(slots=True)
class Installation:
    tenants: list[Tenant] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


async def find(engine: Engine, what: str) -> Installation:
    """`what` is a repository's id, name, URL or folder."""
    installation, members = Installation(), list(engine.members.values())
    present = await together(_identities(member, installation) for member in members)
    everything = {identity for identities in present for identity in identities}
    url = urls.normalise(what if urls.is_url(what) else str(Path(what).absolute()))
    matches = {
        identity for identity in everything if what in (identity.label, identity.name) or identity.url == url
    }
    if len(matches) != 1 and (matches or not installation.errors):
        choices = ", ".join(
            f"{i.label} ({i.url})" for i in sorted(matches or everything, key=lambda i: i.label)
        )
        problem = f"{len(matches)} installed repositories match {urls.redact(what)}"
        raise UsageError(
            f"{problem}; name one of {choices}" if choices else "no repository is installed there"
        )
    for member, identities in zip(members, present, strict=True):
        for identity in matches.intersection(identities):
            await member.site.open([identity])
            installation.tenants.append(member.site.tenants[identity.label])
    return installation


async def _identities(member: Member, installation: Installation) -> list[Identity]:
    link, found = member.site.link, []
    try:
        if member.refusal:
            raise member.refusal
        for name in await list_versions(link.client, link.ledger_namespace):
            if name.startswith(NAME_PREFIX) and "." not in name:
                head = await link.client.send("GET", SECRETS.path(link.ledger_namespace, name))
                with contextlib.suppress(*UNREADABLE):
                    found.append(read_head(head).repo)
    except ReconcilerError as error:
        installation.errors.append(f"cluster {member.cluster.name}: {error}")
    return found


async def remove(engine: Engine, installation: Installation, *, approve: bool, seconds: float) -> None:
    def finished() -> bool:
        return not any(run.report.hopeful for tenant in installation.tenants for run in tenant.runs.values())

    for tenant in installation.tenants:
        await tenant.offer(
            Desired(commit=tenant.ledger.commit, scope=tenant.ledger.scope, wanted={}, uninstall=True)
        )
        tenant.start()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await engine.activity.until(finished)
            held = [
                (t, run)
                for t in installation.tenants
                for run in t.runs.values()
                if approve and run.report.held
            ]
            await together(tenant.approve(run.name, run.report.held) for tenant, run in held)
            await engine.activity.until(finished)
    installation.errors += [
        f"{tenant.cluster.name}: {run.report.message or listing(run.report.removing)}"
        for tenant in installation.tenants
        for run in tenant.runs.values()
        if run.report.state == "ErrApplied" or run.report.hopeful
    ]
    for tenant in installation.tenants:  # A failed post-delete hook has been reported, and can be forgotten.
        await tenant.reconsider()


def remaining(installation: Installation) -> Iterator[tuple[str, Key, str]]:
    """Each object that `remove` has left, with its cluster and the reason."""
    for tenant in installation.tenants:
        for report in (run.report for run in tenant.runs.values()):
            held = {request.key: f"held, because {request.reason}; pass --approve" for request in report.held}
            yield from (
                (tenant.cluster.name, key, why) for key, why in (held | dict(report.removing)).items()
            )
