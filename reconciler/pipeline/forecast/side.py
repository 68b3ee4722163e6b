"""One repository at one of the two revisions, and what it wants on a cluster."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from reconciler.api.config import Ref
from reconciler.api.data import digest
from reconciler.api.errors import ReconcilerError
from reconciler.api.ledger import Desired, Ledger
from reconciler.api.placement import is_federated
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.resolving.propagation import with_dependencies
from reconciler.pipeline.resolving.resolver import Resolver
from reconciler.pipeline.resolving.wishes import Wishes
from reconciler.pipeline.revision import Revision, Variant
from reconciler.render.helm import values as helm_values
from reconciler.runtime.tasks import Tasks, together


@dataclass(frozen=True, slots=True, kw_only=True)
class Side:
    """It stays valid after the engine has moved on."""

    revision: Revision
    doubts: Mapping[str, str]  # By bundle, why its clusters are not certain.
    scope: str
    resolvers: Mapping[Ref, Resolver]
    paused: frozenset[Ref]
    tasks: Tasks

    def placed(self, names: Collection[str]) -> Iterator[tuple[Variant, frozenset[Ref]]]:
        return (each for name in names for each in self.revision.placed.get(name, ()))

    def variant(self, name: str, cluster: Ref) -> Variant | None:
        return next((variant for variant, clusters in self.placed([name]) if cluster in clusters), None)

    async def desired(self, names: Collection[str], cluster: Ref, ledger: Ledger) -> Desired:
        """As if the repository held only these bundles."""
        placed, resolver = self.revision.placed, self.resolvers[cluster]
        revision = replace(self.revision, placed={name: placed[name] for name in names if name in placed})
        wishes = Wishes(self.tasks, lambda: None, lambda _: None)
        desired = await wishes.desired(revision, ledger, resolver, self.scope)
        return await with_dependencies(desired, revision, ledger, resolver, resolver.interpreters)

    def values(self, variant: Variant, cluster: Ref) -> tuple[str, str]:
        """For a variant that `is_templated`: a digest of its values, or else why it has none."""
        helm, path = variant.options.helm, variant.bundle.options_path
        try:
            return digest(helm_values.cluster_values(helm, self.resolvers[cluster].cluster, path=path)), ""
        except ReconcilerError as error:
            return "", str(error).replace(f"cluster {cluster[1]}", "")


async def read_sides(engine: Engine) -> dict[str, Side]:
    """By the label of each repository that can be read."""
    await engine.activity.until(lambda: True)
    # As in a sync, a bundle that is still being discovered is not deployed.
    resolvers = {ref: replace(engine.resolver(c), writes=True) for ref, c in engine.config.clusters.items()}
    paused = frozenset(ref for ref, cluster in engine.config.clusters.items() if cluster.spec.paused)
    sides = {
        label: Side(
            revision=_with_undecided_anywhere(repo.revision),
            doubts=_doubts(repo.revision),
            scope=digest(repo.scope),
            resolvers=resolvers,
            paused=paused,
            tasks=engine.tasks,
        )
        for label, repo in engine.repositories.items()
        if repo.revision and not repo.error
    }

    async def prepare(side: Side, variant: Variant) -> None:
        with contextlib.suppress(ReconcilerError):  # It is reported when it is rendered.
            await variant.prepare(side.revision.snapshot.tree, engine.releases.renderer)

    await together(
        prepare(side, variant) for side in sides.values() for variant, _ in side.placed(side.revision.placed)
    )
    return sides


def is_unknowable(trouble: str) -> bool:
    """Whether placement failed only because this is a preview."""
    return trouble.endswith("not contacted")


def _undecided(revision: Revision) -> dict[str, str]:
    awaited = {name: seating.awaits for name, seating in revision.seatings.items() if seating.awaits}
    return {
        name: why for name, topic in awaited.items() if is_unknowable(why := revision.troubles.get(topic, ""))
    }


def _with_undecided_anywhere(revision: Revision) -> Revision:
    """Otherwise such a bundle would be on no cluster, and its changes and mistakes would not show."""
    anywhere = {name: revision.targeted[name] for name in _undecided(revision)}
    counts = {name: sum(len(clusters) for _, clusters in placed) for name, placed in anywhere.items()}
    return replace(
        revision,
        placed={**revision.placed, **anywhere},
        cluster_counts={**revision.cluster_counts, **counts},
        seatings={name: seating for name, seating in revision.seatings.items() if name not in anywhere},
    )


def _doubts(revision: Revision) -> dict[str, str]:
    sticky = {
        name: f"{topic} keeps its earlier choices, so the real clusters may be others"
        for topic, question in revision.questions.items()
        for name in question.bundles
        if topic.is_rule
    }
    return sticky | {
        name: f"{why}, so every candidate is shown" for name, why in _undecided(revision).items()
    }


def is_templated(variant: Variant) -> bool:
    return bool(variant.recipe and variant.recipe.uses_helm and helm_values.varies(variant.options.helm))


def is_tailored(variant: Variant) -> bool:
    """Whether each cluster may get objects of its own. For KubeFed's kinds, that shows only after a render."""
    return bool(variant.shares or federated_kinds(variant))


def federated_kinds(variant: Variant) -> set[str]:
    manifests = variant.untailored.manifests if variant.untailored else ()
    return {manifest.key.kind for manifest in manifests if is_federated(*manifest.key.type)}


def is_unstable(variant: Variant) -> bool:
    """Whether two renders of the same input may differ."""
    recipe, values = variant.recipe, variant.options.helm.values
    return bool(recipe and recipe.uses_helm and (recipe.per_cluster or helm_values.unstable_in(values)))


def blind_spots(variant: Variant) -> list[str]:
    """What it reads from the cluster."""
    chart, found = variant.recipe and variant.recipe.chart, []
    if chart and chart.looks_up:
        found.append("the chart calls `lookup`, which finds nothing without a cluster")
    if chart and variant.options.helm.values_from:
        found.append("helm.valuesFrom is on the cluster, and may override any value")
    return found


def needs_cluster(variant: Variant, error: str) -> bool:
    """Whether a failure to render may only be for want of a cluster."""
    return bool(blind_spots(variant)) and "parse error" not in error
