"""The state of each bundle on each cluster of this process."""

from collections.abc import Iterator
from typing import NamedTuple

from reconciler.api.data import digest
from reconciler.api.fleet import State
from reconciler.api.ledger import Entry
from reconciler.converge.bundles.report import Report, listing
from reconciler.converge.item import Request
from reconciler.pipeline.delivery import Delivery
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.member import Member
from reconciler.pipeline.repository import Repository
from reconciler.pipeline.resolving.installed import unpinned_note
from reconciler.pipeline.revision import Variant
from reconciler.plan.summary import target_state

_NOTHING = Report(hopeful=False)


class Target(NamedTuple):
    repository: Repository
    member: Member
    bundle: str
    state: State
    commit: str
    message: str
    report: Report = _NOTHING
    released: str = ""  # As in Row.

    @property
    def delivery(self) -> Delivery:
        return self.member.deliveries[self.repository.identity.label]

    def request_id(self, request: Request) -> str:
        """Names one action on one object, so that an approval cannot spread to anything else."""
        place = (self.repository.identity.label, self.member.cluster.ref, self.bundle)
        return digest(place, request.action, request.key.id, request.uid)[:10]


def targets(engine: Engine) -> Iterator[Target]:
    for member in engine.members.values():
        for repository in member.repositories.values():
            yield from targets_of(repository, member)


def targets_of(repository: Repository, member: Member) -> Iterator[Target]:
    revision, delivery = repository.revision, member.deliveries.get(repository.identity.label)
    placed = dict(revision.variants_on(member.cluster.ref)) if revision else {}
    commit, outage = revision.snapshot.commit if revision else "", member.error
    if delivery is None:
        for name in placed:
            yield Target(
                repository, member, name, "ErrApplied" if outage else "Pending", "", str(outage or "")
            )
        return
    tenant, offline = delivery.tenant, outage is not None and member.offline
    desired, entries = tenant.desired, tenant.ledger.entries
    unknown = desired.unknown if desired else {}
    behind = revision is not None and (desired is None or desired.commit != commit)
    for name in sorted({*placed, *entries, *unknown}):
        entry = entries.get(name)
        report = tenant.runs[name].report if entry else _NOTHING
        state, message = report.state, report.message
        at = entry.commit if entry else ""
        released = at if desired else ""
        if name in unknown and unknown[name].withheld:
            reason = delivery.admission.withheld(name, unknown[name].withheld)
            state = target_state(state if entry else "Pending", held_back=True)
            message = reason if state == "OutOfSync" else f"{message}\n{reason}".strip()
        elif name in unknown:
            state, message = (
                ("ErrApplied", str(unknown[name].error)) if unknown[name].error else ("Pending", "rendering")
            )
        elif delivery.error:
            state, message = "ErrApplied", str(delivery.error)
        elif entry is None:
            state = "Pending"
        else:
            at = desired.commit if desired else tenant.ledger.commit
            if state == "Ready" and (
                report.held or report.removing or entry.tombstones or entry.release is None
            ):
                state, message = "Modified", _removals(report)
            elif behind and desired is None and state == "Ready" and at != commit:
                state = "WaitApplied"
        if note := _note(entry, placed.get(name)):
            message = f"{message}\n{note}".strip()
        if outage and state != "ErrApplied":
            message = f"offline, and shown as last seen: {outage}" if offline else str(outage)
        yield Target(repository, member, name, state, at, message, report, released)


def _note(entry: Entry | None, variant: Variant | None) -> str:
    if entry and variant and entry.origin.unpinned and not variant.options.helm.release_name:
        return unpinned_note(entry.origin.release_name, variant.bundle)
    return ""


def _removals(report: Report) -> str:
    held = {request.key: f"held until approved, because {request.reason}" for request in report.held}
    return listing({**held, **report.removing})
