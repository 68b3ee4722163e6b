"""Renders bundles of every style. Helm's code is imported only when a bundle needs it."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from reconciler.api import limits
from reconciler.api.data import digest
from reconciler.api.fleet import Bundle, Options
from reconciler.api.tree import Tree
from reconciler.render import sops_files, style
from reconciler.render.folders import Walker
from reconciler.render.job import Access, Context, Rendered
from reconciler.render.kustomize import build as kustomize
from reconciler.render.kustomize.remote import Remotes
from reconciler.render.reads import Reads
from reconciler.render.recipe import Recipe
from reconciler.render.scratch import Scratch
from reconciler.render.sops import Keys

if TYPE_CHECKING:
    from reconciler.render.helm.chart import Charts

__all__ = ["Recipe", "Renderer"]


class Renderer:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._scratch = Scratch(state_dir)
        self._remotes = Remotes(state_dir / "bases")

    @cached_property
    def _charts(self) -> "Charts":
        from reconciler.render.helm.chart import Charts

        return Charts(self._state_dir)

    async def close(self) -> None:
        await self._remotes.close()
        if "_charts" in vars(self):
            await self._charts.close()

    async def prepare(self, tree: Tree, bundle: Bundle, options: Options, access: Access) -> Recipe:
        """Finds and fetches every input. `options` are merged, and not yet templated."""
        with access.quota.for_bundle(bundle.directory, "prepare"):
            recipe = await self._prepare(tree, bundle, options, access)
        access.quota.release_outdated(bundle.directory, "render", recipe.digest)
        return recipe

    async def _prepare(self, tree: Tree, bundle: Bundle, options: Options, access: Access) -> Recipe:
        reads, keys, helm = Reads(tree, bundle.directory), Keys(access), options.helm
        walker = Walker(reads)
        chosen, encrypted = await asyncio.to_thread(_choose, walker, bundle, options, keys)
        chart = kustomization = None
        if chosen.chart:
            chart = await self._charts.load(
                chosen.chart.files, helm, tree=tree, directory=chosen.chart.directory, access=access
            )
            for path in chart.reads:
                await asyncio.to_thread(walker.follow_links, path)
        if chosen.kustomization is not None:
            kustomization = await kustomize.prepare(
                reads, chosen.kustomization, self._remotes, access, after_helm=chart is not None
            )
        manifests = chosen.manifests and chosen.manifests.digest
        # A name that a chart resolves can carry data out, so only the configuration can allow that.
        resolves_names = chart is not None and access.repo.spec.helm_enable_dns and not helm.disable_dns
        dns = ["dns"] if resolves_names else []
        return Recipe(
            digest=digest(
                manifests,
                chart and (chart.digest, helm.skip_schema_validation, helm.disable_dns, bundle.sensitive),
                kustomization and kustomization.digest,
                keys.digest if encrypted or (kustomization and kustomization.encrypted) else None,
                *dns,
            ),
            files=digest(manifests, chart and chart.digest, kustomization and kustomization.digest),
            footprint=reads.footprint(floating=any(part.floating for part in (chart, kustomization) if part)),
            manifests=chosen.manifests,
            chart=chart,
            kustomization=kustomization,
            helm=helm.model_copy(update={"disable_dns": not resolves_names}) if chart else helm,
            keys=keys,
            encrypted_manifests=encrypted,
            encrypted_values=bundle.sensitive and chart is not None,
            warnings=tuple(dict.fromkeys(walker.warnings)),
            directory=bundle.directory,
            quota=access.quota,
        )

    async def render(self, tree: Tree, recipe: Recipe, context: Context) -> Rendered:
        """`recipe` must be current in `tree`."""
        with recipe.quota.for_bundle(recipe.directory, "render", recipe.digest):
            return await self._render(tree, recipe, context)

    async def _render(self, tree: Tree, recipe: Recipe, context: Context) -> Rendered:
        rendered, decrypted = None, {}
        if recipe.chart:
            rendered = await self._charts.template(recipe.chart, recipe.helm, context)
        if recipe.kustomization:
            rendered = await kustomize.build(tree, recipe.kustomization, rendered, self._scratch, recipe.keys)
        if recipe.manifests and recipe.encrypted_manifests:
            encrypted = await asyncio.to_thread(recipe.manifests.encrypted, tree.objects)
            decrypted = await recipe.keys.decrypt_all(encrypted)
        return await asyncio.to_thread(_finish, tree, recipe, rendered or Rendered(objects=()), decrypted)


def _choose(walker: Walker, bundle: Bundle, options: Options, keys: Keys) -> tuple[style.Style, bool]:
    """The style, and whether there are raw files to decrypt. With no key, rendering is what finds them."""
    chosen = style.choose(walker, bundle, options)
    objects = walker.reads.tree.objects
    return chosen, bool(keys.secret_name and chosen.manifests and chosen.manifests.encrypted(objects))


def _finish(tree: Tree, recipe: Recipe, rendered: Rendered, decrypted: Mapping[str, bytes]) -> Rendered:
    objects = list(rendered.objects)
    if recipe.manifests:
        objects += recipe.manifests.objects(tree.objects, decrypted, recipe.keys)
    if len(objects) > limits.BUNDLE_OBJECTS:
        problem = f"the bundle has more than {limits.BUNDLE_OBJECTS:,} objects"
        raise objects[limits.BUNDLE_OBJECTS].error((), problem, remedy="split it")
    for document in (*objects, *rendered.chart_crds):
        sops_files.refuse_ciphertext(document)
    return replace(
        rendered,
        objects=objects,
        warnings=(*recipe.warnings, *rendered.warnings),
        sensitive=rendered.sensitive or recipe.encrypted_values or recipe.encrypted_manifests,
    )
