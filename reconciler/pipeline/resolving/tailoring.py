"""Fits a release that many clusters share to one of them: KubeFed's objects, replicas, a Deployer's marks."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from reconciler.api.config import Cluster, Configuration
from reconciler.api.data import dig, digest
from reconciler.api.kinds import CLUSTER_SCOPED, CRD, Key
from reconciler.api.placement import (
    FEDERATED_NAMESPACE,
    FEDERATED_PREFIX,
    HYBRID,
    Federated,
    Placement,
    is_federated,
)
from reconciler.api.release import Release, make_release
from reconciler.api.schema import parse
from reconciler.api.yaml_reader import Document
from reconciler.interpret.interpreters import Interpreters
from reconciler.pipeline.resolving.federated_namespaces import Declared
from reconciler.pipeline.resolving.workloads import check_totals, with_share
from reconciler.plan.placement.deployers import Offer
from reconciler.plan.placement.federation import NotFederated, unwrap
from reconciler.plan.placement.seats import Shares
from reconciler.render.job import Rendered
from reconciler.render.release import finish
from reconciler.runtime.workers import to_worker_thread

HOSTING_DEPLOYER, DEPLOYER_TYPE = f"{HYBRID}/hosting-deployer", f"{HYBRID}/deployer-type"
BORROWS = "+"  # Ends an input that depends on other bundles.
_CLUSTER_SCOPED = {kind for _, kind in CLUSTER_SCOPED}


@dataclass(frozen=True, slots=True, kw_only=True)
class Tailor:
    cluster: Cluster
    config: Configuration
    interpreters: Interpreters
    offer: Offer | None
    shares: Shares | None
    seat: str
    source: str  # The file to blame.
    search: Callable[[], Awaitable[Declared]]

    async def recognises(self, input: str, shared: str) -> bool:
        """Whether a ledger's release with this input can be tailored `again`, instead of being rendered anew."""
        if input.endswith(BORROWS):
            return input == self._input(shared, federated=True, elsewhere=(await self.search()).placements)
        return any(input == self._input(shared, federated=federated) for federated in (False, True))

    async def first(self, release: Release, shared: str) -> tuple[Release, str]:
        """The release for this cluster, and its input."""
        federated = [m.key for m in release.manifests if is_federated(*m.key.type)]
        elsewhere = await self._borrow(federated)
        input = self._input(shared, federated=bool(federated), elsewhere=elsewhere)
        if federated:
            release = await to_worker_thread(self._unwrapped, release, elsewhere or {})
        if self.shares:
            await to_worker_thread(check_totals, release, self.shares, self.interpreters)
        return await self.again(release), input

    async def _borrow(self, federated: Sequence[Key]) -> Mapping[str, Placement] | None:
        own = {key.name for key in federated if key.kind == FEDERATED_NAMESPACE}
        needed = {
            key.namespace
            for key in federated
            if key.kind.removeprefix(FEDERATED_PREFIX) not in _CLUSTER_SCOPED
        } - own
        if not needed:
            return None
        found = await self.search()
        if found.unread and (missing := needed - found.placements.keys()):
            raise NotFederated(
                f"the {FEDERATED_NAMESPACE} of {min(missing)} may be in bundle {found.unread[0]}, which fails"
            )
        return found.placements

    def _input(
        self, shared: str, *, federated: bool, elsewhere: Mapping[str, Placement] | None = None
    ) -> str:
        """Only the totals of shares count: a chart must not draw new passwords because its replicas moved."""
        if not (federated or self.offer or self.shares):
            return shared
        place = [self.cluster.name, self.cluster.metadata.labels] if federated else None
        totals = {workload: sum(counts.values()) for workload, counts in (self.shares or {}).items()}
        borrowed = {name: placement.model_dump() for name, placement in (elsewhere or {}).items()}
        input = digest(shared, place, self.offer and self.offer.confined_to, totals, borrowed)
        return input if elsewhere is None else input + BORROWS

    async def again(self, release: Release) -> Release:
        return await to_worker_thread(self._marked, release) if self.offer or self.shares else release

    def _marked(self, release: Release) -> Release:
        manifests, settings = (*release.manifests, *release.hooks), release.settings
        objects = [with_share(m, release, self.shares or {}, self.seat, self.interpreters) for m in manifests]
        if self.offer:
            marks = {HOSTING_DEPLOYER: self.offer.key, DEPLOYER_TYPE: self.offer.spec.type}
            for metadata in (obj["metadata"] for obj in objects):
                metadata["annotations"] = metadata.get("annotations", {}) | marks
            if self.offer.confined_to:  # Set only now, so that a stray object is refused rather than moved.
                settings = settings.model_copy(update={"namespace_forced": True})
        return make_release(objects, settings)

    def _unwrapped(self, release: Release, elsewhere: Mapping[str, Placement]) -> Release:
        manifests = (*release.manifests, *release.hooks)
        documents = [(is_federated(*m.key.type), Document(m.parse(), self.source, 0)) for m in manifests]
        wrapped = [parse(Federated, document, []) for federated, document in documents if federated]
        plain = [document for federated, document in documents if not federated]
        definitions = [d.value for d in plain if d.value["kind"] == CRD[1]]
        definitions += [each.spec.template for each in wrapped if each.kind == FEDERATED_PREFIX + CRD[1]]
        cluster_scoped = _CLUSTER_SCOPED | {
            dig(crd, "spec", "names", "kind") for crd in definitions if dig(crd, "spec", "scope") == "Cluster"
        }
        own = [
            Document(obj, self.source, 0) for obj in unwrap(wrapped, self.cluster, cluster_scoped, elsewhere)
        ]
        settings = release.settings
        # Being left out is not rendering nothing, unless every cluster is, which looks like a typo.
        if not own and any(
            each.spec.placement.selects(cluster.name, cluster.metadata.labels)
            for cluster in self.config.clusters.values()
            for each in wrapped
            if each.kind != FEDERATED_NAMESPACE or len(wrapped) == 1
        ):
            settings = settings.model_copy(update={"allow_empty": True})
        return finish(Rendered(objects=[*plain, *own]), (), settings, self.source)[0]
