"""The FederatedNamespaces of a whole repository, for the bundles that lack their own."""

import asyncio
from typing import NamedTuple

from reconciler.api.errors import ReconcilerError
from reconciler.api.placement import FEDERATED_NAMESPACE, Federated, Placement
from reconciler.api.schema import parse
from reconciler.pipeline.revision import Revision
from reconciler.render.job import Context
from reconciler.render.renderer import Renderer

_CONTEXT = Context(release_name="", namespace="default", values={})


class Declared(NamedTuple):
    placements: dict[str, Placement]
    unread: list[str]  # Bundles that fail, and may hold more.


async def declared_namespaces(revision: Revision, renderer: Renderer) -> Declared:
    """Searched once for each revision, unless something failed."""
    if not revision.searches:
        revision.searches.append(asyncio.create_task(_search(revision, renderer)))
    found: Declared = await asyncio.shield(revision.searches[0])
    if found.unread:
        revision.searches.clear()
    return found


async def _search(revision: Revision, renderer: Renderer) -> Declared:
    """Charts are passed over, since what they render depends on the cluster."""
    found, tree = Declared({}, list(revision.scan.failures)), revision.snapshot.tree
    for name in sorted(revision.scanned.bundles):
        try:
            recipe = await revision.base_variant(name).prepare(tree, renderer)
            if not recipe.uses_helm and recipe.may_contain(tree, FEDERATED_NAMESPACE):
                for document in (await renderer.render(tree, recipe, _CONTEXT)).objects:
                    if document.value["kind"] == FEDERATED_NAMESPACE:
                        each = parse(Federated, document, [])
                        found.placements.setdefault(each.metadata["name"], each.spec.placement)
        except ReconcilerError:
            found.unread.append(name)
    return found
