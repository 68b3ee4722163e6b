"""The objects of a release whose replicas can be divided, and the same objects with one cluster's share."""

from collections.abc import Iterator
from typing import NamedTuple

from reconciler.api.data import Object, dig
from reconciler.api.errors import TransientError
from reconciler.api.kinds import JOB
from reconciler.api.release import Manifest, Release
from reconciler.interpret.interpreters import Interpreters
from reconciler.plan.placement.seats import Shares

COMPLETIONS = "/completions"


class Workload(NamedTuple):
    id: str
    replicas: int
    requirements: Object | None
    completions: int  # Of a Job, or each cluster would do all of its work.


def workloads(release: Release, interpreters: Interpreters) -> Iterator[Workload]:
    for manifest in release.manifests:
        if not manifest.is_patch and interpreters.has(manifest.api_version, manifest.key.kind, "revise"):
            obj = manifest.parse()
            replicas, requirements = interpreters.replicas(obj)
            completions = dig(obj, "spec", "completions") if manifest.key.type == JOB else 0
            if replicas > 0:
                yield Workload(_id(manifest, release), replicas, requirements, int(completions or 0))


def check_totals(release: Release, shares: Shares, interpreters: Interpreters) -> None:
    for workload in workloads(release, interpreters):
        if (divided := sum(shares.get(workload.id, {}).values())) != workload.replicas:
            raise TransientError(
                f"{workload.id} has {workload.replicas} replicas here, but {divided} have been divided; "
                "if this lasts, give it the same name and count on every cluster"
            )


def with_share(
    manifest: Manifest, release: Release, shares: Shares, seat: str, interpreters: Interpreters
) -> Object:
    obj, id = manifest.parse(), _id(manifest, release)
    if id not in shares or manifest.is_patch or manifest.hook:
        return obj
    if id + COMPLETIONS in shares:
        obj["spec"]["completions"] = shares[id + COMPLETIONS].get(seat, 0)
    return interpreters.revise(obj, shares[id].get(seat, 0))


def _id(manifest: Manifest, release: Release) -> str:
    """Without the bundle's own namespace, which may differ between clusters."""
    key = manifest.key
    return str(key._replace(namespace="") if key.namespace == release.settings.namespace else key)
