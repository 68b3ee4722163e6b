"""Finds the mistakes that show only between bundles: an object that two claim, and an unmet `dependsOn`."""

import contextlib
import difflib
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from reconciler.api.config import Ref
from reconciler.api.dependencies import depends_on_bundle, find_cycle
from reconciler.api.errors import InputError, ReconcilerError
from reconciler.api.fleet import Dependency
from reconciler.api.kinds import NAMESPACE, Key
from reconciler.api.release import Manifest
from reconciler.api.tree import Tree
from reconciler.api.yaml_reader import Path, read_one
from reconciler.ledger.entries import Entry
from reconciler.placement.tenancy import labels_of
from reconciler.releases.revision import Variant


@dataclass(frozen=True, slots=True, eq=False)
class Copy:
    """Holds a bundle as some clusters get it. `clusters` is empty if it was rendered only to be checked."""

    variant: Variant
    tree: Tree
    clusters: frozenset[Ref]
    entry: Entry | None  # This is None if the render failed.
    confined_to: str  # The cluster that it was rendered for is confined to this namespace.

    @property
    def name(self) -> str:
        return self.variant.bundle.name

    def error(self, at: Path, problem: str, remedy: str) -> InputError:
        """Returns an error that points at a key of the bundle's options file, or else at the bundle."""
        bundle = self.variant.bundle
        with contextlib.suppress(ReconcilerError):
            if at and (data := self.tree.read(bundle.options_path)):
                return read_one(data, bundle.options_path).error(at, problem, remedy=remedy)
        return InputError(bundle.options_path or bundle.directory or ".", None, problem, remedy=remedy)


Finding = tuple[Copy, InputError]


def double_claims(copies: Sequence[Copy]) -> Iterator[Finding]:
    """Yields a finding for each two bundles that declare one object on one cluster without sharing it."""
    claims: defaultdict[Key, list[tuple[Copy, Manifest]]] = defaultdict(list)
    for copy in copies:
        release = copy.entry and copy.entry.release
        if not (release and copy.clusters):
            continue
        for manifest in release.manifests:
            if not (manifest.is_patch or manifest.policy.chart_crd) and manifest.key.type != NAMESPACE:
                own = manifest.key.namespace == copy.confined_to  # Each cluster may have another.
                claims[manifest.key._replace(namespace="") if own else manifest.key].append((copy, manifest))
    for key, claimed in claims.items():
        rivals = {(id(copy.variant.access), copy.name) for copy, _ in claimed}
        if len(rivals) < 2:
            continue
        for (first, one), (second, other) in combinations(claimed, 2):
            same_repo = first.variant.access is second.variant.access
            shared = same_repo and other.policy.shared and one.digest == other.digest
            if shared or (same_repo and first.name == second.name):
                continue
            if both := first.clusters & second.clusters:
                problem = (
                    f"bundles {first.name} and {second.name} both declare {key}, as on cluster {min(both)[1]}"
                )
                yield second, second.error((), problem, "remove it from one of them")


def unmet_dependencies(
    copies: Sequence[Copy], failed: Container[str], *, complete: bool
) -> Iterator[Finding]:
    """Yields a finding for each dependency that is missing, is absent from a cluster, or forms a cycle.

    `complete` says that the real clusters and all repositories are known. Otherwise clusters are not compared.
    """
    graph = _Graph(copies)
    for copy in graph.clusters:
        for index, dependency in enumerate(copy.variant.bundle.spec.depends_on):
            at = "dependsOn", index
            found = graph.matches(copy, dependency)
            wanted = f"bundle {dependency.name}" if dependency.name else "a bundle that matches its selector"
            lacking = graph.clusters[copy].difference(*(graph.clusters[other] for other in found))
            if dependency.name in failed:
                continue
            if not found:
                others = [other.name for other in graph.clusters if other is not copy]
                close = difflib.get_close_matches(dependency.name, others, 1)
                remedy = f"did you mean {close[0]}?" if close else "add it, or remove the dependency"
                error = copy.error(at, f"it depends on {wanted}, and there is none", remedy)
                yield copy, error
            elif lacking and complete:
                problem = f"it depends on {wanted}, which cluster {min(lacking)[1]} does not get"
                yield copy, copy.error(at, problem, "give the two the same targets")
        if (cycle := find_cycle(copy, graph.needs)) and copy.name == min(each.name for each in cycle):
            problem = f"dependsOn forms a cycle: {' -> '.join(each.name for each in cycle)}"
            yield copy, copy.error(("dependsOn",), problem, "remove one link")


class _Graph:
    """Holds the dependencies between bundles. One copy stands for each bundle, with all of the bundle's clusters."""

    def __init__(self, copies: Sequence[Copy]) -> None:
        first: dict[object, Copy] = {}
        self.clusters: defaultdict[Copy, set[Ref]] = defaultdict(set)
        for copy in copies:
            self.clusters[first.setdefault(copy.variant.bundle, copy)] |= copy.clusters
        self._labels = {
            c: labels_of(c.name, c.variant.bundle.spec, c.variant.access.repo) for c in self.clusters
        }
        self._needs: dict[Copy, list[Copy]] = {}

    def matches(self, copy: Copy, dependency: Dependency) -> list[Copy]:
        return [
            other
            for other, labels in self._labels.items()
            if depends_on_bundle(dependency, other.name, labels)
            and (dependency.name or other is not copy)
            and other.variant.access.repo.workspace == copy.variant.access.repo.workspace
        ]

    def needs(self, copy: Copy) -> list[Copy]:
        if copy not in self._needs:
            self._needs[copy] = [
                o for each in copy.variant.bundle.spec.depends_on for o in self.matches(copy, each)
            ]
        return self._needs[copy]
