"""Renders bundles of every style, in two steps.

`Renderer.prepare` finds and fetches a bundle's inputs, and gives a `Recipe` that all clusters share.
`Renderer.render` turns a recipe and one cluster's `Context` into objects. Helm's code is imported only when a
bundle needs it.
"""

import asyncio
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from reconciler.api import limits
from reconciler.api.data import digest
from reconciler.api.errors import InputError, ReconcilerError
from reconciler.api.fleet import Bundle, Helm, Options
from reconciler.api.quota import RepositoryQuota
from reconciler.api.tree import Tree, refuse_link_as_text, refuse_placeholder
from reconciler.render.folders import FLEET_FILES, ByteBudget, Folder, Footprint, Reads, Walker, join
from reconciler.render.job import Access, Context, Rendered, options_error, values_paths
from reconciler.render.kustomize import build as kustomize
from reconciler.render.kustomize.remote import Remotes
from reconciler.render.raw import RawFiles, gather_files, split_chart
from reconciler.render.scratch import Scratch
from reconciler.render.sops import SopsKeys, refuse_ciphertext, sops_format

if TYPE_CHECKING:
    from reconciler.render.helm.chart import Chart
    from reconciler.render.helm.command import Charts

_REMOTE_CHART = re.compile(r"\w+::|[\w+]+://|[\w.-]+@[\w.-]+:|(github\.com|gitlab\.com|bitbucket\.org)/")


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Recipe:
    """All that is needed to render a bundle under one set of options, apart from the cluster."""

    digest: str  # Covers each file and option that can affect the output, but not the bundle's path.
    files: str  # A digest of the files alone.
    footprint: Footprint
    manifests: RawFiles | None
    chart: "Chart | None"
    kustomization: kustomize.Kustomization | None
    helm: Helm
    keys: SopsKeys = field(repr=False)
    encrypted_manifests: bool
    encrypted_values: bool
    warnings: Sequence[str]
    directory: str
    quota: RepositoryQuota = field(repr=False)

    @property
    def uses_helm(self) -> bool:
        """Whether the output depends on values and capabilities."""
        return self.chart is not None

    @property
    def style(self) -> str:
        if self.manifests:
            return "raw"
        return "helm" if self.chart else "kustomize"

    @property
    def per_cluster(self) -> bool:
        return self.chart is not None and self.chart.per_cluster

    def current(self, tree: Tree) -> bool:
        """Whether preparing the bundle from `tree`, with the same options, would give this recipe again."""
        return self.footprint.is_current(tree)

    def may_contain(self, tree: Tree, name: str) -> bool:
        """Whether the bundle could hold an object of that name, judged without rendering it."""
        if self.manifests is None or self.uses_helm or not self.current(tree):
            return True
        try:
            return self.manifests.mentions(tree.objects, name)
        except ReconcilerError:
            return True


@dataclass(frozen=True, slots=True)
class _ChartFiles:
    directory: str
    files: dict[str, bytes] | None = field(repr=False)  # None for a remote chart.


@dataclass(frozen=True, slots=True)
class _Inputs:
    """What a bundle is rendered from. Raw files never come with a kustomization."""

    chart: _ChartFiles | None
    kustomization: str | None  # Its folder.
    manifests: RawFiles | None = None
    encrypted: bool = False  # Whether raw files need decrypting. With no key, the render refuses them.


class Renderer:
    """Owns the scratch folders and the caches of charts and remote bases, which all repositories share."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._scratch = Scratch(state_dir)
        self._remotes = Remotes(state_dir / "bases")

    @cached_property
    def _charts(self) -> "Charts":
        from reconciler.render.helm.command import Charts

        return Charts(self._state_dir)

    async def close(self) -> None:
        await self._remotes.close()
        if "_charts" in vars(self):
            await self._charts.close()

    async def prepare(self, tree: Tree, bundle: Bundle, options: Options, access: Access) -> Recipe:
        """Finds and fetches every input of a bundle. `options` are merged, and not yet templated."""
        with access.quota.for_bundle(bundle.directory, "prepare"):
            recipe = await self._prepare(tree, bundle, options, access)
        access.quota.release_outdated(bundle.directory, "render", recipe.digest)
        return recipe

    async def _prepare(self, tree: Tree, bundle: Bundle, options: Options, access: Access) -> Recipe:
        reads = Reads(tree, bundle.directory)
        keys = SopsKeys(access)
        helm = options.helm
        walker = Walker(reads)
        inputs = await asyncio.to_thread(_find_inputs, walker, bundle, options, keys)
        chart = kustomization = None
        if inputs.chart:
            chart = await self._charts.load(
                inputs.chart.files, helm, tree=tree, directory=inputs.chart.directory, access=access
            )
            for path in chart.reads:
                await asyncio.to_thread(walker.follow_links, path)
        if inputs.kustomization is not None:
            kustomization = await kustomize.prepare(
                reads, inputs.kustomization, self._remotes, access, after_helm=chart is not None
            )
        manifests = inputs.manifests and inputs.manifests.digest
        # A DNS name that a chart resolves can carry data out, so only the configuration can allow that.
        resolves_names = chart is not None and access.repo.spec.helm_enable_dns and not helm.disable_dns
        dns = ["dns"] if resolves_names else []
        return Recipe(
            digest=digest(
                manifests,
                chart and (chart.digest, helm.skip_schema_validation, helm.disable_dns, bundle.sensitive),
                kustomization and kustomization.digest,
                keys.digest if inputs.encrypted or (kustomization and kustomization.encrypted) else None,
                *dns,
            ),
            files=digest(manifests, chart and chart.digest, kustomization and kustomization.digest),
            footprint=reads.footprint(floating=any(part.floating for part in (chart, kustomization) if part)),
            manifests=inputs.manifests,
            chart=chart,
            kustomization=kustomization,
            helm=helm.model_copy(update={"disable_dns": not resolves_names}) if chart else helm,
            keys=keys,
            encrypted_manifests=inputs.encrypted,
            encrypted_values=bundle.sensitive and chart is not None,
            warnings=tuple(dict.fromkeys(walker.warnings)),
            directory=bundle.directory,
            quota=access.quota,
        )

    async def render(self, tree: Tree, recipe: Recipe, context: Context) -> Rendered:
        """Renders a recipe, which must be current in `tree`. A chart's output goes through the kustomization."""
        with recipe.quota.for_bundle(recipe.directory, "render", recipe.digest):
            return await self._render(tree, recipe, context)

    async def _render(self, tree: Tree, recipe: Recipe, context: Context) -> Rendered:
        rendered = None
        if recipe.chart:
            rendered = await self._charts.template(recipe.chart, recipe.helm, context)
        if recipe.kustomization:
            rendered = await kustomize.build(tree, recipe.kustomization, rendered, self._scratch, recipe.keys)
        decrypted = {}
        if recipe.manifests and recipe.encrypted_manifests:
            encrypted = await asyncio.to_thread(recipe.manifests.encrypted, tree.objects)
            decrypted = await recipe.keys.decrypt_all(encrypted)
        return await asyncio.to_thread(_complete, tree, recipe, rendered or Rendered(objects=()), decrypted)


def _find_inputs(walker: Walker, bundle: Bundle, options: Options, keys: SopsKeys) -> _Inputs:
    """Decides how a bundle is rendered, and reads its local chart. A path that the options set must exist."""
    root = walker.open(bundle.directory)
    if root is None:
        raise InputError(bundle.directory, None, "the bundle's folder is gone", remedy="restore it")
    chart = _find_chart(walker, root, bundle, options)
    kustomization = _find_kustomization(walker, root, bundle, options)
    if chart or kustomization is not None:
        if options.yaml.overlays:
            problem = "yaml.overlays has no effect on a chart or kustomization"
            walker.warn(options_error(bundle, problem, remedy="remove it"))
        return _Inputs(chart, kustomization)
    manifests, templates = split_chart(gather_files(walker, root, bundle, options), walker, root, bundle.name)
    chart = _ChartFiles(root.path, templates) if templates else None
    encrypted = bool(keys.secret_name and manifests.encrypted(walker.reads.tree.objects))
    return _Inputs(chart, None, manifests, encrypted)


def _find_kustomization(walker: Walker, root: Folder, bundle: Bundle, options: Options) -> str | None:
    named = options.kustomize.dir
    folder = walker.open(join(root.path, named)) if named else root
    if folder and folder.is_kustomization:
        return folder.path
    if named:
        problem = f"kustomize.dir is set, but {join(root.path, named) or '.'} has no kustomization.yaml"
        raise options_error(bundle, problem, remedy="add one, or correct the path")
    return None


def _find_chart(walker: Walker, root: Folder, bundle: Bundle, options: Options) -> _ChartFiles | None:
    named = options.helm.chart.strip()
    path = join(root.path, named)
    if options.helm.repo or (_REMOTE_CHART.match(named) and walker.open(path) is None):
        return _ChartFiles(root.path, None)
    folder = walker.open(path) if named else root
    if folder and folder.is_chart:
        return _ChartFiles(path, _chart_files(walker, folder, bundle))
    if not named:
        return None
    if (archive := walker.reads.read(path)) is not None:
        from reconciler.sources.charts.files import unpack_chart

        refuse_placeholder(archive, path)
        return _ChartFiles(path, unpack_chart(archive, path))
    problem = f"helm.chart is set, but {path or '.'} has no Chart.yaml"
    raise options_error(bundle, problem, remedy="correct the path, or set helm.repo for a remote chart")


def _chart_files(walker: Walker, folder: Folder, bundle: Bundle) -> dict[str, bytes]:
    """Reads a local chart, without the bundle's options and values files."""
    left_out = values_paths(bundle) | {bundle.options_path, *(join(folder.path, n) for n in FLEET_FILES)}
    defaults = join(folder.path, "values.yaml")
    if defaults not in {join(bundle.directory, name) for name in bundle.spec.helm.values_files}:
        left_out.discard(defaults)  # If only a customization lists it, the other clusters still need it.
    budget = ByteBudget()
    files = {}
    for path, id in walker.files(folder, skip=left_out):
        data = budget.spend(path, walker.reads.tree.objects.blob(id))
        refuse_link_as_text(data, path, walker.reads.tree)
        if path == defaults and sops_format(data, path):
            remedy = "list it under the top-level helm.valuesFiles"
            raise InputError(path, None, "a chart's own values are not decrypted", remedy=remedy)
        files[posixpath.relpath(f"/{path}", f"/{folder.path}")] = data
    return files


def _complete(tree: Tree, recipe: Recipe, rendered: Rendered, decrypted: Mapping[str, bytes]) -> Rendered:
    """Adds the raw files' objects to what the programs rendered, and checks the whole."""
    objects = list(rendered.objects)
    if recipe.manifests:
        objects += recipe.manifests.objects(tree.objects, decrypted, recipe.keys)
    if len(objects) > limits.BUNDLE_OBJECTS:
        problem = f"the bundle has more than {limits.BUNDLE_OBJECTS:,} objects"
        raise objects[limits.BUNDLE_OBJECTS].error((), problem, remedy="split it")
    for document in (*objects, *rendered.chart_crds):
        refuse_ciphertext(document)
    return replace(
        rendered,
        objects=objects,
        warnings=(*recipe.warnings, *rendered.warnings),
        sensitive=rendered.sensitive or recipe.encrypted_values or recipe.encrypted_manifests,
    )
