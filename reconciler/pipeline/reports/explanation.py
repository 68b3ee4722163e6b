"""Why a bundle is or is not on a cluster, what it is waiting for, and what has drifted."""

import difflib
import heapq
from collections.abc import Collection, Iterator, Sequence

from reconciler.api.config import Ref
from reconciler.api.data import Object
from reconciler.api.errors import ReconcilerError
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.member import Member
from reconciler.pipeline.reports.targets import Target, targets_of
from reconciler.pipeline.repository import Repository
from reconciler.pipeline.revision import Revision
from reconciler.plan import reasons
from reconciler.plan.placement.seats import repelling

_MOST_CLUSTERS = 10


def explain(engine: Engine, bundle: str, cluster: str) -> Object:
    """With no `cluster`, a few: first those that are not ready, and last those that do not get it."""
    known = {repository: _bundles(engine, repository) for repository in engine.repositories.values()}
    holders = [repository for repository, names in known.items() if bundle in names]
    if not holders:
        raise _no_bundle(bundle, known.keys(), {name for names in known.values() for name in names})
    refs = [ref for ref in engine.config.clusters if cluster in ("", ref[1], "/".join(ref))]
    if not refs:
        raise ReconcilerError(f"there is no cluster named {cluster}; see `reconciler status`")
    return {"explanations": [_explain(engine, repository, bundle, refs) for repository in holders]}


def _bundles(engine: Engine, repository: Repository) -> set[str]:
    """Also those that have left Git, but not yet a cluster."""
    revision, label = repository.revision, repository.identity.label
    deliveries = (
        member.deliveries[label] for member in engine.members.values() if label in member.deliveries
    )
    in_git = {*revision.scan.bundles, *revision.scan.failures} if revision else set[str]()
    return in_git.union(*(delivery.tenant.ledger.entries for delivery in deliveries))


def _no_bundle(bundle: str, repositories: Collection[Repository], names: set[str]) -> ReconcilerError:
    close = sorted(name for name in names if bundle in name) or difflib.get_close_matches(bundle, names)
    remedy = f"did you mean {' or '.join(close[:3])}?" if close else "see `reconciler status`"
    unread = [f"\nrepository {r.identity.name}: {problem}" for r in repositories for problem in r.problems()]
    return ReconcilerError(f"there is no bundle named {bundle}; {remedy}{''.join(unread)}")


def _explain(engine: Engine, repository: Repository, bundle: str, refs: Sequence[Ref]) -> Object:
    revision, label = repository.revision, repository.identity.label
    placed = (
        frozenset[Ref]().union(*(each for _, each in revision.placed.get(bundle, ())))
        if revision
        else frozenset()
    )

    def interest(ref: Ref) -> tuple[int, str]:
        delivery = engine.members[ref].deliveries.get(label) if ref in engine.members else None
        if delivery is None or (run := delivery.tenant.runs.get(bundle)) is None:
            return 0 if ref in placed else 2, ref[1]
        offer = delivery.tenant.desired
        calm = run.report.state == "Ready" and ref in placed and not (offer and bundle in offer.unknown)
        return int(calm and not run.report.held), ref[1]

    shown = heapq.nsmallest(_MOST_CLUSTERS, refs, key=interest)
    return {
        "repo": repository.identity.name,
        "bundle": bundle,
        "commit": revision.snapshot.commit if revision else "",
        "clusters": [_on_cluster(engine, repository, bundle, ref) for ref in shown],
        "more": len(refs) - len(shown),
    }


def _on_cluster(engine: Engine, repository: Repository, bundle: str, ref: Ref) -> Object:
    revision, member = repository.revision, engine.members.get(ref)
    variant = dict(revision.variants_on(ref)).get(bundle) if revision else None
    target = next((t for t in targets_of(repository, member) if t.bundle == bundle), None) if member else None
    return {
        "cluster": ref[1],
        "chosen": variant is not None,
        "reasons": list(_reasons(engine, repository, revision, bundle, ref)) if revision else [],
        "values": reasons.provenance(
            variant.bundle, variant.customizations, variant.options, variant.access.repo
        )
        if variant
        else [],
        "state": target.state if target else "",
        "waitingFor": list(dict.fromkeys(_waits(repository, target, unserved=bool(variant and not member)))),
        "drift": _drift(member, repository, bundle) if member else [],
    }


def _reasons(
    engine: Engine, repository: Repository, revision: Revision, name: str, ref: Ref
) -> Iterator[str]:
    repo, workspace = revision.access.repo, revision.workspace
    if failure := revision.scan.failures.get(name):
        yield f"the bundle cannot be read, so it stays as it is: {failure.error}"
    elif (bundle := revision.scan.bundles.get(name)) is None:
        yield "the bundle has left Git"
    elif ref not in workspace.clusters:
        yield f"the cluster is in workspace {ref[0]}, and GitRepo {repo.name} in {repo.workspace}"
    else:
        yield from reasons.targeting(bundle, repo, workspace, ref)
        if taint := repelling(workspace.clusters[ref], bundle.spec.tolerations, incumbent=False):
            yield f"the bundle does not tolerate the cluster's taint {taint.key}"
        yield from _placement(engine, repository, revision, name, ref)


def _placement(
    engine: Engine, repository: Repository, revision: Revision, name: str, ref: Ref
) -> Iterator[str]:
    for topic, question in revision.questions.items():
        if name not in question.bundles or topic.stage == "spared":
            continue
        answer, deliberation = (
            revision.answers.get(topic),
            engine.placers[repository].deliberations.get(topic),
        )
        objections = deliberation.verdict.reasons if deliberation else {}
        if trouble := repository.troubles.get(topic):
            yield trouble
        if answer is None:
            yield f"{topic} is not decided yet"
        elif any(seat.cluster == ref for seat in answer.chosen):
            yield f"{topic} chose it"
        elif any(seat.cluster == ref for seat in question.allowed):
            why = "; ".join(reason for seat, reason in objections.items() if seat.cluster == ref)
            yield f"{topic} did not choose it" + (why and f": {why}")


def _waits(repository: Repository, target: Target | None, *, unserved: bool) -> Iterator[str]:
    if repository.error:
        yield f"the repository cannot be read: {repository.error}"
    if unserved:
        yield "this process does not serve the cluster"
    if target is None:
        return
    report = target.report
    yield from (
        f"approval to {r.action} {r.key}, because {r.reason} (id {target.request_id(r)})" for r in report.held
    )
    objects = {**report.modified, **report.non_ready, **report.removing}
    yield from (f"{key}: {message}" for key, message in objects.items())
    # The message lists the first few objects, besides what holds back the bundle as a whole.
    listed = (*map(str, objects), *(str(request.key) for request in report.held), "and ")
    yield from (
        line
        for line in target.message.splitlines()
        if not (objects or report.held) or not line.startswith(listed)
    )
    if target.state in ("Pending", "WaitApplied") and not target.message:
        yield "its objects are being applied" if target.member.connected else "a connection to the cluster"


def _drift(member: Member, repository: Repository, bundle: str) -> list[Object]:
    return [
        {"time": d.at, "object": str(d.key), "manager": d.manager, "fields": list(d.fields), "cause": d.cause}
        for d in member.site.drifts
        if (d.repo, d.bundle) == (repository.identity.name, bundle)
    ]
