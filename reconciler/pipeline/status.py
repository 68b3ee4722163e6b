"""The state of every target, as plain data for the API, the metrics and the command line."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from reconciler.converge.item import Request
from reconciler.converge.report import Report, listing
from reconciler.model.config import Ref
from reconciler.model.data import Object, digest
from reconciler.model.fleet import State
from reconciler.model.kinds import Key
from reconciler.pipeline.delivery import Delivery
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.member import Member
from reconciler.pipeline.operations import awaiting_approval
from reconciler.pipeline.placement_status import describe_placements
from reconciler.pipeline.repository import Repository
from reconciler.plan.summary import summarise

_LISTED_OBJECTS = 100
_NOTHING = Report(hopeful=False)


@dataclass(frozen=True, slots=True)
class Target:
    repository: Repository
    member: Member
    bundle: str
    state: State
    commit: str
    message: str
    report: Report = _NOTHING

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
        if name in unknown and unknown[name].withheld:
            reason = delivery.admission.withheld(name, unknown[name].withheld)
            if state in ("Ready", "Modified") or entry is None:
                state, message = "OutOfSync", reason
            else:
                message = f"{message}\n{reason}".strip()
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
        if outage and state != "ErrApplied":
            message = f"offline, and shown as last seen: {outage}" if offline else str(outage)
        yield Target(repository, member, name, state, at, message, report)


def _removals(report: Report) -> str:
    held = {request.key: f"held until approved, because {request.reason}" for request in report.held}
    return listing({**held, **report.removing})


def describe(engine: Engine, config_error: str = "") -> Object:
    found = list(targets(engine))
    return {
        "targets": [describe_target(target) for target in found],
        "summaries": _summaries(engine, found),
        "rollouts": _rollouts(engine, found),
        "approvals": [description for description, _, _ in awaiting_approval(engine)],
        "placements": describe_placements(engine),
        "repos": [_describe_repo(repository) for repository in engine.repositories.values()],
        "clusters": [
            {
                "name": member.cluster.name,
                "workspace": member.cluster.workspace,
                "labels": member.cluster.metadata.labels,
                "reachable": member.connected and member.error is None,
                "error": str(member.error or ""),
            }
            for member in engine.members.values()
        ],
        "configError": config_error,
    }


def _summaries(engine: Engine, found: list[Target]) -> Object:
    by: dict[str, defaultdict[str, list[str]]] = {
        name: defaultdict(list) for name in ("repos", "bundles", "clusters", "groups")
    }
    on_cluster: defaultdict[Ref, list[str]] = defaultdict(list)
    for target in found:
        by["repos"][target.repository.identity.name].append(target.state)
        by["bundles"][target.bundle].append(target.state)
        on_cluster[target.member.cluster.ref].append(target.state)
    for (_, name), states in on_cluster.items():
        by["clusters"][name] += states
    groups = {
        (name, ref)
        for repo in engine.repositories.values()
        for name, refs in repo.workspace.groups()
        for ref in refs
    }
    for name, ref in groups:
        by["groups"][name] += on_cluster.get(ref, ())
    return {level: {name: summarise(states) for name, states in named.items()} for level, named in by.items()}


def _rollouts(engine: Engine, found: list[Target]) -> list[Object]:
    campaigns = engine.rollouts.campaigns()
    states = (
        {(t.repository.identity.label, t.bundle, t.member.cluster.ref): t.state for t in found}
        if campaigns
        else {}
    )
    return [
        {
            "repo": engine.repositories[campaign.repo].identity.name,
            "bundle": campaign.bundle,
            "finished": not campaign.board.behind,
            "message": campaign.overdue or "; ".join(campaign.last.closed if campaign.board.pending else ()),
            "partitions": [
                {
                    "name": stage.name,
                    "count": len(stage.members),
                    "maxUnavailable": stage.budget,
                    "unavailable": len(stage.members & campaign.board.down),
                    "upToDate": len(stage.members - campaign.board.behind),
                    "reached": number < campaign.last.reached,
                    "summary": summarise(
                        states.get((campaign.repo, campaign.bundle, c), "Pending") for c in stage.members
                    ),
                }
                for number, stage in enumerate(campaign.layout.stages)
            ],
        }
        for campaign in campaigns
        if campaign.layout and campaign.repo in engine.repositories
    ]


def _describe_repo(repository: Repository) -> Object:
    identity, revision = repository.identity, repository.revision
    return {
        "name": identity.name,
        "workspace": identity.workspace,
        "id": identity.label,
        "url": identity.url,
        "commit": revision.snapshot.commit if revision else "",
        "error": "\n".join(repository.problems()),
        "warnings": list(revision.scan.warnings) if revision else [],
    }


def describe_target(target: Target) -> Object:
    report = target.report
    leaving = {request.key: request.reason for request in report.held if request.action == "delete"}
    return {
        "repo": target.repository.identity.name,
        "workspace": target.repository.identity.workspace,
        "bundle": target.bundle,
        "cluster": target.member.cluster.name,
        "state": target.state,
        "commit": target.commit,
        "message": target.message,
        "offline": target.member.cluster.ref in target.member.rollouts.offline,
        "modified": _objects({**report.modified, **report.removing, **leaving}),
        "nonReady": _objects(report.non_ready),
        "held": [
            {
                "id": target.request_id(request),
                "action": request.action,
                **_object(request.key, request.reason),
            }
            for request in report.held
        ],
    }


def _objects(messages: Mapping[Key, str]) -> list[Object]:
    return [_object(key, message) for key, message in islice(messages.items(), _LISTED_OBJECTS)]


def _object(key: Key, message: str) -> Object:
    return key._asdict() | {"message": message}
