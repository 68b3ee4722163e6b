"""One commit of a repository, with its bundles placed on clusters."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from reconciler.api.config import Ref
from reconciler.api.errors import InputError, InputErrors, ReconcilerError
from reconciler.api.fleet import Bundle, Customization, Options
from reconciler.api.release import Release
from reconciler.api.tree import Snapshot, Tree
from reconciler.formats.fleet.scan import Scan
from reconciler.plan.options import options_for
from reconciler.plan.placement.seating import (
    LEAVING,
    Arrangement,
    Question,
    Recall,
    Seating,
    Topic,
    is_concerned,
)
from reconciler.plan.placement.seats import Assignment, Seat, Shares
from reconciler.plan.targets import Workspace, place
from reconciler.plan.tenancy import labels_of
from reconciler.render.job import Access
from reconciler.render.renderer import Recipe, Renderer

ANYWHERE = Seat(("", ""))


@dataclass(slots=True, eq=False)
class Variant:
    """A bundle under one set of options. It is the same object for as long as nothing that it reads changes."""

    bundle: Bundle
    customizations: tuple[Customization, ...]
    options: Options
    access: Access
    recipe: Recipe | None = None
    base: "Variant | None" = None  # What it is without the next two, which placement adds.
    seat: Seat = ANYWHERE  # Its cluster means nothing: a variant serves many.
    shares: Shares | None = None
    untailored: Release | None = None  # Kept alive for the other clusters that are fitted from it.
    _preparing: asyncio.Task[Recipe | ReconcilerError] | None = None

    @property
    def floating(self) -> bool:
        """Whether it reads something outside the repository that can move, such as a range of versions."""
        return self.recipe is not None and self.recipe.footprint.floating

    async def prepare(self, tree: Tree, renderer: Renderer) -> Recipe:
        if self.base:
            self.recipe = await self.base.prepare(tree, renderer)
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
    scanned: Scan
    scan: Scan  # The same, with a further bundle for each Deployer that gets a copy of its own.
    access: Access
    workspace: Workspace
    targeted: Mapping[str, Placed]  # By Fleet's targets alone.
    placed: Mapping[str, Placed]  # As narrowed by placement.
    cluster_counts: Mapping[str, int]
    seatings: Mapping[str, Seating] = field(default_factory=dict)
    questions: Mapping[Topic, Question] = field(default_factory=dict)
    answers: Mapping[Topic, Assignment] = field(default_factory=dict)
    troubles: Mapping[Topic, str] = field(default_factory=dict)  # Why a question could not be answered.
    searches: list[asyncio.Task[Any]] = field(default_factory=list)  # For its FederatedNamespaces.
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

    def copies(self, name: str) -> Placed:
        names = {name, *(seat.bundle_name(name) for seat in self.seatings[name].decided.values())}
        return [each for copy in names for each in self.placed.get(copy, ())]

    def has_left(self, name: str) -> bool:
        return name not in self.scan.bundles and name not in self.scan.failures


def revise(
    last: Revision | None,
    snapshot: Snapshot,
    scan: Scan,
    access: Access,
    workspace: Workspace,
    *,
    recall: Recall = lambda topic: None,
    troubles: Mapping[Topic, str] = {},
    refloat: bool = False,
) -> Revision:
    """Keeps from `last` every variant that is unaffected, so that work follows change."""
    if last and last.access is not access:
        last = None
    targeted = {b.name: _target(last, snapshot, b, access, workspace, refloat) for b in scan.bundles.values()}
    concerned = {
        name: (bundle.spec, _clusters(targeted[name]))
        for name, bundle in scan.bundles.items()
        if is_concerned(bundle.spec, access.repo.spec, workspace)
    }
    arrangement = Arrangement(concerned, access.repo.spec, workspace, recall)
    placed, copies = dict(targeted), {}
    for name, seating in arrangement.seatings.items():
        earlier = [variant for variant, _ in last.copies(name)] if last and name in last.seatings else []
        for copy, classes in _seat(name, targeted[name], seating, earlier).items():
            placed[copy] = classes
            if copy != name:
                copies[copy] = classes[0][0].bundle
    counts = {name: sum(len(refs) for _, refs in classes) for name, classes in placed.items()}
    for name, seating in arrangement.seatings.items():  # What awaits a decision has not been lost.
        counts[name] += sum(reason != LEAVING for reason in seating.kept.values())
    return Revision(
        snapshot=snapshot,
        scanned=scan,
        scan=replace(scan, bundles={**scan.bundles, **copies}) if copies else scan,
        access=access,
        workspace=workspace,
        targeted=targeted,
        placed=placed,
        cluster_counts=counts,
        seatings=arrangement.seatings,
        questions=arrangement.questions,
        answers=arrangement.answers,
        troubles=troubles,
    )


def _target(
    last: Revision | None,
    snapshot: Snapshot,
    bundle: Bundle,
    access: Access,
    workspace: Workspace,
    refloat: bool,
) -> Placed:
    same_tree = last is not None and last.snapshot is snapshot
    old = last.targeted[bundle.name] if last and last.scanned.bundles.get(bundle.name) is bundle else ()
    usable = [v for v, _ in old if same_tree or (v.recipe is not None and v.recipe.current(snapshot.tree))]
    usable = [variant for variant in usable if not (refloat and variant.floating)]
    if last and last.workspace is workspace and old and len(usable) == len(old):
        return old
    known = {tuple(map(id, variant.customizations)): variant for variant in usable}
    labels = labels_of(bundle.name, bundle.spec, access.repo)
    return [
        (known.get(tuple(map(id, applied))) or _variant(bundle, applied, access), clusters)
        for applied, clusters in place(bundle.spec, access.repo.spec, workspace, labels)
    ]


def _clusters(placed: Placed) -> frozenset[Ref]:
    return placed[0][1] if len(placed) == 1 else frozenset[Ref]().union(*(refs for _, refs in placed))


def _seat(name: str, targeted: Placed, seating: Seating, earlier: Sequence[Variant]) -> dict[str, Placed]:
    """By the name of each copy."""
    placed: dict[str, list[tuple[Variant, frozenset[Ref]]]] = {name: []}
    known = {(v.base, v.seat): v for v in earlier if v.shares == seating.shares}
    for variant, clusters in () if seating.awaits else targeted:
        alike: defaultdict[Seat, set[Ref]] = defaultdict(set)
        for seat in (seat for seat in seating.decided.values() if seat.cluster in clusters):
            alike[seat._replace(cluster=ANYWHERE.cluster)].add(seat.cluster)
        plain = seating.plain if len(targeted) == 1 else seating.plain & clusters
        if plain := plain.union(alike.pop(ANYWHERE)) if ANYWHERE in alike and not seating.shares else plain:
            placed[name].append((variant, plain))
        for seat, refs in alike.items():
            bundle = replace(variant.bundle, name=seat.bundle_name(name))
            seated = known.get((variant, seat)) or replace(
                variant, bundle=bundle, base=variant, seat=seat, shares=seating.shares
            )
            placed.setdefault(bundle.name, []).append((seated, frozenset(refs)))
    return dict(placed)


def _variant(bundle: Bundle, applied: tuple[Customization, ...], access: Access) -> Variant:
    return Variant(bundle, applied, options_for(bundle.spec, applied, access.repo.spec), access)
