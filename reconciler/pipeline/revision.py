"""One commit of a repository, with its bundles placed on clusters."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from reconciler.model.config import Ref
from reconciler.model.errors import InputError, InputErrors, ReconcilerError
from reconciler.model.fleet import Bundle, Customization, Options
from reconciler.model.tree import Snapshot, Tree
from reconciler.plan.options import options_for
from reconciler.plan.targets import Workspace, place
from reconciler.render.job import Access
from reconciler.render.renderer import Recipe, Renderer
from reconciler.render.scan import Scan


@dataclass(slots=True, eq=False)
class Variant:
    """A bundle under one set of options. It is the same object for as long as nothing that it reads changes."""

    bundle: Bundle
    customizations: tuple[Customization, ...]
    options: Options
    access: Access
    recipe: Recipe | None = None
    _preparing: asyncio.Task[Recipe | ReconcilerError] | None = None

    async def prepare(self, tree: Tree, renderer: Renderer) -> Recipe:
        if self.recipe is None:
            task = self._preparing = self._preparing or asyncio.create_task(self._prepare(tree, renderer))
            if isinstance(result := await asyncio.shield(task), ReconcilerError):
                if not isinstance(result, InputError | InputErrors) and self._preparing is task:
                    self._preparing = None
                raise result
            self.recipe, self._preparing = result, None
        return self.recipe

    async def _prepare(self, tree: Tree, renderer: Renderer) -> Recipe | ReconcilerError:
        try:
            return await renderer.prepare(tree, self.bundle, self.options, self.access)
        except ReconcilerError as error:
            return error


Placed = Sequence[tuple[Variant, frozenset[Ref]]]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Revision:
    snapshot: Snapshot
    scan: Scan
    access: Access
    workspace: Workspace
    placed: Mapping[str, Placed]
    cluster_counts: Mapping[str, int]
    _unplaced: dict[str, Variant] = field(default_factory=dict)

    def variants_on(self, cluster: Ref) -> Iterator[tuple[str, Variant]]:
        for name, placed in self.placed.items():
            for variant, clusters in placed:
                if cluster in clusters:
                    yield name, variant
                    break

    def base_variant(self, name: str) -> Variant:
        """A bundle with no customization, whether or not any cluster gets it so."""
        if name not in self._unplaced:
            self._unplaced[name] = _variant(self.scan.bundles[name], (), self.access)
        return self._unplaced[name]


def revise(
    last: Revision | None, snapshot: Snapshot, scan: Scan, access: Access, workspace: Workspace
) -> Revision:
    """Keeps from `last` every variant that is unaffected, so that work follows change."""
    if last and last.access is not access:
        last = None
    same_tree = last is not None and last.snapshot is snapshot
    placed: dict[str, Placed] = {}
    for name, bundle in scan.bundles.items():
        old = last.placed[name] if last and last.scan.bundles.get(name) is bundle else ()
        usable = [
            v for v, _ in old if same_tree or (v.recipe is not None and v.recipe.current(snapshot.tree))
        ]
        if last and last.workspace is workspace and old and len(usable) == len(old):
            placed[name] = old
            continue
        known = {tuple(map(id, variant.customizations)): variant for variant in usable}
        placed[name] = [
            (known.get(tuple(map(id, applied))) or _variant(bundle, applied, access), clusters)
            for applied, clusters in place(bundle.spec, access.repo.spec, workspace)
        ]
    counts = {name: sum(len(clusters) for _, clusters in classes) for name, classes in placed.items()}
    return Revision(
        snapshot=snapshot, scan=scan, access=access, workspace=workspace, placed=placed, cluster_counts=counts
    )


def _variant(bundle: Bundle, applied: tuple[Customization, ...], access: Access) -> Variant:
    return Variant(bundle, applied, options_for(bundle.spec, applied, access.repo.spec), access)
