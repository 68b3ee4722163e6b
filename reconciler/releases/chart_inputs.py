"""Gathers what a chart is given on one cluster: its values, and its view of that cluster."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import orjson

from reconciler.api.config import Cluster
from reconciler.api.data import Object
from reconciler.api.errors import InputError, InputErrors
from reconciler.api.fleet import Helm
from reconciler.api.kinds import Key
from reconciler.api.release import Settings
from reconciler.api.secrecy import with_decoys
from reconciler.api.tree import Tree
from reconciler.ledger.entries import Entry
from reconciler.releases.cache import ReleaseCache
from reconciler.releases.cluster_view import GuardedView
from reconciler.releases.revision import Variant
from reconciler.releases.values_from import Layer, Source, ValuesReader, laid_over
from reconciler.render.job import Context
from reconciler.render.release import finish
from reconciler.render.renderer import Recipe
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
        values = await asyncio.to_thread(with_decoys, helm.values, lambda *leaf: leaf in secret)
        filled = await _filled_in(helm.model_copy(update={"values": values}), variant, cluster)
        return await asyncio.to_thread(laid_over, filled, self.layers, decoys=True)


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
    old: Entry | None,
) -> ChartInputs:
    """Returns the inputs of a variant whose recipe has a chart. `old` is the bundle's entry on the cluster."""
    from reconciler.render.helm import actions
    from reconciler.render.helm.values import unstable_in

    recipe = variant.recipe
    assert recipe
    assert recipe.chart
    values = await _filled_in(variant.options.helm, variant, cluster)

    def is_foreign(key: Key) -> bool:
        """Only a render shows what a bundle declares, but the ledger remembers that until its files change."""
        if old is None or old.release is None or old.origin.recipe != recipe.digest:
            return False
        return key not in old.release.declared

    context = Context(release_name=release_name, namespace=settings.namespace, values=values)
    own_sources = partial(_own_sources, releases, tree, recipe, settings, context)
    reader = ValuesReader(view, added, is_foreign, own_sources)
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


async def _own_sources(
    releases: ReleaseCache, tree: Tree, recipe: Recipe, settings: Settings, context: Context
) -> dict[Key, Source]:
    """Returns the ConfigMaps and Secrets of a bundle's kustomization or raw files, apart from random ones."""
    if not (recipe.kustomization or recipe.manifests):
        return {}

    async def render(context: Context) -> dict[Key, Source]:
        rendered = await releases.rendered(tree, recipe, context, shared=False)
        sources = [each for each in rendered.objects if each.value["kind"] in ("ConfigMap", "Secret")]
        only_sources = replace(rendered, objects=sources, chart_crds=())
        release, _ = await to_worker_thread(finish, only_sources, (), settings, "")
        return {manifest.key: Source(manifest.parse(), manifest.secret) for manifest in release.manifests}

    # A kustomization may patch the chart's objects, and then it cannot be built without them.
    for attempt in (replace(context, leaves_out_chart=True), context):
        with contextlib.suppress(InputError, InputErrors):
            found = await render(attempt)
            again = await render(attempt) if found and recipe.per_cluster else found
            return {key: source for key, source in found.items() if again.get(key) == source}
    return {}


async def _filled_in(helm: Helm, variant: Variant, cluster: Cluster) -> Object:
    from reconciler.render.helm.values import cluster_values, varies

    if not varies(helm):
        return helm.values
    return await to_worker_thread(cluster_values, helm, cluster, path=variant.bundle.options_path)
