"""All that is needed to render a bundle under one set of options, apart from the cluster."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from reconciler.api.errors import ReconcilerError
from reconciler.api.fleet import Helm
from reconciler.api.quota import RepositoryQuota
from reconciler.api.tree import Tree
from reconciler.render.raw import Raw
from reconciler.render.reads import Footprint
from reconciler.render.sops import Keys

if TYPE_CHECKING:
    from reconciler.render.helm.chart import Chart
    from reconciler.render.kustomize.build import Kustomization


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Recipe:
    digest: str  # Of every file and option that can affect the output, wherever the bundle is.
    files: str  # A digest of the files alone.
    footprint: Footprint
    manifests: Raw | None
    chart: "Chart | None"
    kustomization: "Kustomization | None"
    helm: Helm
    keys: Keys = field(repr=False)
    encrypted_manifests: bool
    encrypted_values: bool
    warnings: Sequence[str]
    directory: str
    quota: RepositoryQuota = field(repr=False)

    @property
    def uses_helm(self) -> bool:
        """Whether values and capabilities matter."""
        return self.chart is not None

    @property
    def style(self) -> str:
        return "raw" if self.manifests else "helm" if self.chart else "kustomize"

    @property
    def per_cluster(self) -> bool:
        return self.chart is not None and self.chart.per_cluster

    def current(self, tree: Tree) -> bool:
        """Whether preparing it again from `tree`, with the same options, would give the same."""
        return self.footprint.holds(tree)

    def may_contain(self, tree: Tree, name: str) -> bool:
        """Whether the bundle, which failed to render, could hold an object of that name."""
        if self.manifests is None or self.uses_helm or not self.current(tree):
            return True
        try:
            return self.manifests.mentions(tree.objects, name)
        except ReconcilerError:
            return True
