"""What a `dependsOn` matches, and the search for cycles."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from reconciler.api.fleet import Dependency

T = TypeVar("T", bound=Hashable)


def depends_on_bundle(dependency: Dependency, bundle: str, labels: Mapping[str, str]) -> bool:
    return dependency.name in ("", bundle) and (
        dependency.selector is None or dependency.selector.matches(labels)
    )


def find_cycle(start: T, needs: Callable[[T], Iterable[T]]) -> list[T] | None:
    """A shortest way from `start` back to itself."""
    came_from: dict[T, T] = {}
    queue = [start]
    for node in queue:
        for needed in needs(node):
            if needed == start:
                way = [node]
                while way[-1] != start:
                    way.append(came_from[way[-1]])
                return [*reversed(way), start]
            if needed not in came_from:
                came_from[needed] = node
                queue.append(needed)
    return None
