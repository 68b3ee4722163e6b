"""Fits a release that many clusters share to one of them: KubeFed's objects, replicas, a Deployer's marks."""

from dataclasses import dataclass

from reconciler.interpret.interpreters import Interpreters
from reconciler.model.config import Cluster, Configuration
from reconciler.model.data import dig, digest
from reconciler.model.federation import PREFIX, Federated, is_federated
from reconciler.model.kinds import CLUSTER_SCOPED, CRD
from reconciler.model.placement import HYBRID
from reconciler.model.release import Release, make_release
from reconciler.model.schema import parse
from reconciler.model.yaml_reader import Document
from reconciler.pipeline.workloads import check_totals, with_share
from reconciler.plan.placement.deployers import Offer
from reconciler.plan.placement.federation import unwrap
from reconciler.plan.placement.seats import Shares
from reconciler.render.job import Rendered
from reconciler.render.release import finish

HOSTING_DEPLOYER, DEPLOYER_TYPE = f"{HYBRID}/hosting-deployer", f"{HYBRID}/deployer-type"


@dataclass(frozen=True, slots=True, kw_only=True)
class Tailor:
    cluster: Cluster
    config: Configuration
    interpreters: Interpreters
    offer: Offer | None
    shares: Shares | None
    seat: str
    source: str  # The file to blame.

    def input(self, shared: str, *, federated: bool) -> str:
        """The digest under which a ledger's release can be tailored again instead of being rendered anew.

        Shares are no part of it: a chart must not draw new passwords because it was scaled.
        """
        if not (federated or self.offer or self.shares):
            return shared
        place = [self.cluster.name, self.cluster.metadata.labels] if federated else None
        return digest(shared, place, self.offer and self.offer.confined_to, bool(self.shares))

    def recognises(self, input: str, shared: str) -> bool:
        return any(input == self.input(shared, federated=federated) for federated in (False, True))

    def first(self, release: Release) -> Release:
        if has_federated(release):
            release = self._unwrapped(release)
        if self.shares:
            check_totals(release, self.shares, self.interpreters)
        return self.again(release)

    def again(self, release: Release) -> Release:
        if not (self.offer or self.shares):
            return release
        manifests, settings = (*release.manifests, *release.hooks), release.settings
        objects = [with_share(m, release, self.shares or {}, self.seat, self.interpreters) for m in manifests]
        if self.offer:
            marks = {HOSTING_DEPLOYER: self.offer.key, DEPLOYER_TYPE: self.offer.spec.type}
            for metadata in (obj["metadata"] for obj in objects):
                metadata["annotations"] = metadata.get("annotations", {}) | marks
            if self.offer.confined_to:  # Set only now, so that a stray object is refused rather than moved.
                settings = settings.model_copy(update={"namespace_forced": True})
        return make_release(objects, settings)

    def _unwrapped(self, release: Release) -> Release:
        manifests = (*release.manifests, *release.hooks)
        documents = [(is_federated(*m.key.type), Document(m.parse(), self.source, 0)) for m in manifests]
        wrapped = [parse(Federated, document, []) for federated, document in documents if federated]
        plain = [document for federated, document in documents if not federated]
        definitions = [d.value for d in plain if d.value["kind"] == CRD[1]]
        definitions += [each.spec.template for each in wrapped if each.kind == PREFIX + CRD[1]]
        cluster_scoped = {kind for _, kind in CLUSTER_SCOPED} | {
            dig(crd, "spec", "names", "kind") for crd in definitions if dig(crd, "spec", "scope") == "Cluster"
        }
        own = [Document(obj, self.source, 0) for obj in unwrap(wrapped, self.cluster, cluster_scoped)]
        settings = release.settings
        # Being left out is not rendering nothing, unless every cluster is, which looks like a typo.
        if not own and any(
            each.spec.placement.selects(cluster.name, cluster.metadata.labels)
            for cluster in self.config.clusters.values()
            for each in wrapped
            if each.kind != f"{PREFIX}Namespace" or len(wrapped) == 1
        ):
            settings = settings.model_copy(update={"allow_empty": True})
        return finish(Rendered(objects=[*plain, *own]), (), settings, self.source)[0]


def has_federated(release: Release) -> bool:
    return any(is_federated(*manifest.key.type) for manifest in release.manifests)
