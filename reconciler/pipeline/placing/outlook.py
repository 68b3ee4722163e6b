"""What placement needs to know of the clusters. With shards, this is what the leader must be told."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Mapping, Set
from typing import Literal

from reconciler.api.config import Ref
from reconciler.api.errors import ReconcilerError
from reconciler.api.placement import Failover
from reconciler.pipeline.member import Member
from reconciler.pipeline.placing.capacity import Capacity, read_capacity
from reconciler.pipeline.resolving.resolver import Resolver
from reconciler.pipeline.revision import Revision, Variant
from reconciler.runtime.tasks import together

Progress = Literal["ready", "moving", "stuck"]

_CAPACITY_SECONDS = 30  # For which a reading is reused, and the longest that one may take.


class Unknowable(ReconcilerError):
    """This run does not contact what the answer depends on."""


class Outlook:
    def __init__(self, members: Mapping[Ref, Member], offline: Set[Ref]) -> None:
        self._members, self._offline = members, offline
        self._capacities: dict[Ref, tuple[float, Capacity]] = {}
        self._offline_since: dict[Ref, float] = {}

    def offline(self) -> set[Ref]:
        """Also starts the clock of those that have just gone."""
        since, now = self._offline_since, time.monotonic()
        self._offline_since = {ref: since.get(ref, now) for ref in self._offline}
        return set(self._offline_since)

    def has_failed(self, failover: Failover | None, cluster: Ref, incumbent: bool) -> bool:
        if failover is None or (since := self._offline_since.get(cluster)) is None:
            return False
        return not incumbent or time.monotonic() - since >= failover.after

    def connecting(self, clusters: Collection[Ref]) -> bool:
        return any(not (m.connected or m.error) for ref, m in self._members.items() if ref in clusters)

    def present(self, repo: str, cluster: Ref) -> set[str] | None:
        """The bundles in its ledger. None while that has not been read."""
        delivery = self._members[cluster].deliveries.get(repo) if cluster in self._members else None
        return {name for name, e in delivery.tenant.ledger.entries.items() if e.release} if delivery else None

    def resolver(self, repo: str, cluster: Ref) -> Resolver | None:
        """One that can read the cluster, if there is one."""
        member = self._members.get(cluster)
        return (
            member.deliveries[repo].resolver
            if member and not member.error and repo in member.deliveries
            else None
        )

    def progress(self, repo: str, revision: Revision, bundles: Collection[str]) -> Progress:
        """Of the copies that the revision wants."""
        found = {
            self._progress(repo, cluster, variant)
            for name in bundles
            for variant, clusters in revision.copies(name)
            for cluster in clusters
        }
        return "ready" if found == {"ready"} else "stuck" if "stuck" in found or not found else "moving"

    def _progress(self, repo: str, cluster: Ref, variant: Variant) -> Progress:
        member, name = self._members.get(cluster), variant.bundle.name
        if member is None or member.error:
            return "stuck"
        if (delivery := member.deliveries.get(repo)) is None or (
            wish := delivery.wishes.outcome(variant)
        ) is None:
            return "stuck" if delivery and delivery.error else "moving"
        desired, run = delivery.tenant.desired, delivery.tenant.runs.get(name)
        unknown = desired.unknown.get(name) if desired else None
        if (
            isinstance(wish, ReconcilerError)
            or delivery.error
            or (unknown and (unknown.error or unknown.withheld))
        ):
            return "stuck"
        if run is None or wish.release is None or run.report.release != wish.release.id:
            return "moving"
        return "ready" if run.report.ready else "moving" if run.report.hopeful else "stuck"

    async def capacities(self, clusters: Collection[Ref]) -> dict[Ref, Capacity]:
        """Leaves out those that cannot be read. Raises if none can."""
        if any(ref not in self._members for ref in clusters):
            raise Unknowable("it depends on the capacity of clusters that are not contacted")
        errors = await together(self._read(ref) for ref in clusters)
        known = {
            ref: self._capacities[ref][1] for ref, error in zip(clusters, errors, strict=True) if not error
        }
        if errors and not known:
            raise ReconcilerError(f"the nodes and Pods of no cluster can be read: {errors[0]}")
        return known

    async def _read(self, cluster: Ref) -> str:
        member = self._members[cluster]
        if member.error:
            return str(member.error)
        if (
            cluster in self._capacities
            and time.monotonic() - self._capacities[cluster][0] < _CAPACITY_SECONDS
        ):
            return ""
        with contextlib.suppress(TimeoutError):
            try:
                async with asyncio.timeout(_CAPACITY_SECONDS):
                    self._capacities[cluster] = time.monotonic(), await read_capacity(member.site.link.client)
            except ReconcilerError as error:
                return str(error)
            return ""
        return "it took too long"
