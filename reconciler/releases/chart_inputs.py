"""Gathers what a chart is given on one cluster: its values, and its view of that cluster."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import orjson

from reconciler.api.config import Cluster
from reconciler.api.data import Object
from reconciler.api.errors import InputError, InputErrors
from reconciler.api.fleet import Helm
from reconciler.api.kinds import MOUNTED, Key
from reconciler.api.release import Settings
from reconciler.api.secrecy import with_decoys
from reconciler.api.tree import Tree
from reconciler.releases.cache import ReleaseCache
from reconciler.releases.cluster_view import GuardedView
from reconciler.releases.revision import Variant
from reconciler.releases.values_from import Layer, Source, ValuesReader, laid_over
from reconciler.render.job import Context
from reconciler.render.release import finish
from reconciler.runtime.workers import to_worker_thread


@dataclass(frozen=True, slots=True, kw_only=True)
class ChartInputs:
    """Holds a chart's values on one cluster, and what follows from them. The default is for a bundle with no chart."""

    values: Object = field(default_factory=dict, repr=False)
    layers: Sequence[Layer] = field(default=(), repr=False)  # `valuesFrom` has laid these over the others.
    view: GuardedView | None = None  # This is None offline.
    unstable: frozenset[str] = (
        frozenset()
    )  # The chart calls these, which are random, read the clock or look up.
    counts_revisions: bool = False  # The chart reads `.Release.Revision`.

    async def decoy_values(self, variant: Variant, cluster: Cluster) -> Object:
        """Returns the values with a decoy in place of each that comes from a Secret or an encrypted file."""
        if not (variant.recipe and variant.recipe.uses_helm):
            return {}
        secret = variant.bundle.secret_values
        helm = variant.options.helm
        values = with_decoys(helm.values, lambda pointer, value: (pointer, value) in secret)
        filled = await _filled_in(helm.model_copy(update={"values": values}), variant, cluster)
        return laid_over(filled, self.layers, decoys=True)


async def chart_inputs(
    releases: ReleaseCache,
    tree: Tree,
    variant: Variant,
    cluster: Cluster,
    *,
    settings: Settings,
    release_name: str,
    view: GuardedView | None,
    added: Sequence[Object],
    deployed: frozenset[Key],
) -> ChartInputs:
    """Returns the inputs of a variant whose recipe has a chart. `deployed` are the objects of its last release."""
    from reconciler.render.helm import actions
    from reconciler.render.helm.values import unstable_in

    recipe = variant.recipe
    assert recipe
    assert recipe.chart
    values = await _filled_in(variant.options.helm, variant, cluster)

    async def own_sources() -> dict[Key, Source]:
        if not (recipe.kustomization or recipe.manifests):
            return {}
        context = Context(
            release_name=release_name, namespace=settings.namespace, values=values, cluster=view
        )
        # A kustomization may patch the chart's objects, and then it cannot be built without them.
        for attempt in (replace(context, leaves_out_chart=True), context):
            with contextlib.suppress(InputError, InputErrors):
                rendered = await releases.rendered(tree, recipe, attempt, shared=False)
                sources = [each for each in rendered.objects if Key.of(each.value).type in MOUNTED]
                release, _ = await to_worker_thread(
                    finish, replace(rendered, objects=sources, chart_crds=()), (), settings, ""
                )
                return {m.key: Source(m.parse(), m.secret) for m in release.manifests}
        return {}

    reader = ValuesReader(view, added, deployed, own_sources)
    layers = await reader.layers(variant.options.helm, settings.namespace)
    if reader.left_out:
        releases.warn(
            f"{variant.bundle.options_path}: helm.valuesFrom is left out, because no cluster is contacted"
        )
    final = await asyncio.to_thread(laid_over, values, layers) if layers else values
    return ChartInputs(
        values=final,
        layers=layers,
        view=view,
        unstable=recipe.chart.unstable | unstable_in(final),
        counts_revisions=recipe.chart.counts_revisions or actions.reads_revision(orjson.dumps(final)),
    )


async def _filled_in(helm: Helm, variant: Variant, cluster: Cluster) -> Object:
    from reconciler.render.helm.values import cluster_values, varies

    if not varies(helm):
        return helm.values
    return await to_worker_thread(cluster_values, helm, cluster, path=variant.bundle.options_path)
