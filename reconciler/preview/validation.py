"""Finds every problem that configuration and bundles show without a cluster."""

import contextlib
import re
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import NamedTuple

from reconciler.api.config import Cluster, Ref
from reconciler.api.data import Object
from reconciler.api.errors import InputError, InputErrors, ReconcilerError, UsageError
from reconciler.api.fleet import Customization
from reconciler.config.inputs import Inputs
from reconciler.controllers.manager import offline
from reconciler.ledger.entries import Entry
from reconciler.placement.options import options_for
from reconciler.preview.comparison import split
from reconciler.preview.crosschecks import Copy, double_claims, unmet_dependencies
from reconciler.preview.revisions import working_tree_opener
from reconciler.preview.side import Side, doubts_about, is_templated, read_sides
from reconciler.releases.revision import Variant
from reconciler.runtime.tasks import together
from reconciler.state.stores import Stores

_PLACE = re.compile(r"(?s)(?:([^:\n]+):(\d+)|([^\s:]+)): (.+)")


class Problem(NamedTuple):
    severity: str
    repo: str
    text: str

    def described(self) -> Object:
        found = _PLACE.fullmatch(self.text)
        file = (found[1] or found[3]) if found else ""
        line = found[2] if found else None
        message = found[4] if found else self.text
        return {
            "severity": self.severity,
            "repo": self.repo,
            "file": file,
            "line": line and int(line),
            "message": message,
        }


async def find_problems(inputs: Inputs) -> list[Object]:
    """Returns the errors and warnings, sorted. Raises UsageError only for a mistake in the options."""
    whole = replace(inputs, opener=working_tree_opener(inputs.config))
    async with contextlib.AsyncExitStack() as stack:
        try:
            stores = (await stack.enter_async_context(offline(whole, needs_keys=False))).stores
        except UsageError as error:
            cause = error.__context__
            if not (inputs.config and isinstance(cause, InputError | InputErrors)):
                raise
            return [Problem("error", "", text).described() for text in _texts(cause)]
        problems = await _examine(stores)
    config = stores.config
    warnings = {
        *config.documents.warnings,
        *(repo.warning for repo in config.repos.values()),
        *stores.releases.warnings,
    }
    problems += [
        Problem("warning", "", text) for text in warnings - {"", *(problem.text for problem in problems)}
    ]
    described = [problem.described() for problem in dict.fromkeys(problems)]
    return sorted(
        described, key=lambda p: (p["severity"], p["repo"], p["file"], p["line"] or 0, p["message"])
    )


async def _examine(stores: Stores) -> list[Problem]:
    sides = await read_sides(stores)
    chosen = frozenset(stores.config.chosen)
    problems: list[Problem] = []
    copies: list[Copy] = []
    for label, repository in stores.repos.items():
        name = repository.identity.name
        problems += [Problem("error", name, text) for text in repository.problems(unknowable=False)]
        if side := sides.get(label):
            scan = side.revision.scan
            problems += [Problem("warning", name, text) for text in scan.warnings]
            problems += [
                Problem("error", name, text) for f in scan.failures.values() for text in _texts(f.error)
            ]
            cases = [case async for case in _cases(side, chosen)]
            for copy, found in await together(_render(side, *case) for case in cases):
                copies.append(copy)
                problems += found
    failed = {name for side in sides.values() for name in side.revision.scan.failures}
    complete = not stores.config.documents.implied_cluster and len(sides) == len(stores.repos)
    for copy, error in (*double_claims(copies), *unmet_dependencies(copies, failed, complete=complete)):
        problems.append(Problem("error", copy.variant.access.repo.name, str(error)))
    return problems


async def _cases(
    side: Side, chosen: frozenset[Ref]
) -> AsyncIterator[tuple[Variant, Cluster, frozenset[Ref]]]:
    """Yields each variant, with a cluster to render it for and the clusters that get the same.

    A customization or bundle that no cluster gets is yielded too, so that its mistakes show.
    """
    revision = side.revision
    clusters = {ref: side.resolvers[ref].cluster for ref in chosen}
    # Whether a cluster is confined matters, but to which namespace does not.
    namespaces = split(chosen, lambda ref: bool(clusters[ref].spec.namespace))
    for name, bundle in revision.scan.bundles.items():
        used: set[int] = set()
        for variant, placed in side.placed([name]):
            for alike in filter(None, (placed & some for some in namespaces)):
                used.update(map(id, variant.customizations))
                for some in await _by_failure(side, variant, alike):
                    yield variant, clusters[min(some)], some
        entries = (*bundle.spec.targets, *bundle.spec.target_customizations)
        unused = [each for each in entries if id(each) not in used and not each.do_not_deploy]
        for customization in unused:
            options = options_for(bundle.spec, [customization], revision.access.repo.spec)
            variant = Variant(bundle, (customization,), options, revision.access)
            yield variant, _imagined(customization, clusters[min(chosen)]), frozenset()
        if not (entries or any(placed & chosen for _, placed in side.placed([name]))):
            yield revision.base_variant(name), clusters[min(chosen)], frozenset()


async def _by_failure(side: Side, variant: Variant, alike: frozenset[Ref]) -> list[frozenset[Ref]]:
    """Groups the clusters by the error that the variant's templates give. Those that succeed form one group."""
    if not is_templated(variant):
        return [alike]
    values = await side.values(variant, alike)
    return split(alike, lambda ref: values[ref][1])


def _imagined(customization: Customization, like: Cluster) -> Cluster:
    """Returns a copy of a cluster, with the labels that a customization asks for."""
    selector = customization.cluster_selector
    labels = like.metadata.labels | (selector.match_labels if selector else {})
    return like.model_copy(update={"metadata": like.metadata.model_copy(update={"labels": labels})})


async def _render(
    side: Side, variant: Variant, cluster: Cluster, refs: frozenset[Ref]
) -> tuple[Copy, list[Problem]]:
    resolver = replace(side.resolvers[cluster.ref], cluster=cluster)
    repo = variant.access.repo.name
    tree = side.revision.snapshot.tree
    entry: Entry | None = None
    problems = []
    try:
        entry = await resolver.entry(side.revision, variant, None)
    except ReconcilerError as error:
        # A template may need a label or value that only a real cluster's document has.
        guessed = (not refs or resolver.config.implied_cluster) and f"cluster {cluster.name}" in str(error)
        doubt = "; ".join(doubts_about(variant, str(error)))
        if not doubt and guessed:
            doubt = "no such cluster is configured"
        suffix = f" (but {doubt})" if doubt else ""
        problems = [Problem("warning" if suffix else "error", repo, text + suffix) for text in _texts(error)]
    return Copy(variant, tree, refs, entry, cluster.spec.namespace), problems


def _texts(error: ReconcilerError) -> list[str]:
    if isinstance(error, InputErrors):
        return [text for each in error.errors for text in _texts(each)]
    return [str(error)]
