"""Remembers what was read from a tree, so that a later tree can be checked without reading it again."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass

from reconciler.api.errors import ReconcilerError
from reconciler.api.tree import Tree, TreeEntry

Found = tuple[str, TreeEntry] | None


def join(directory: str, path: str) -> str:
    """Cleans the result as Go does. The root is "", and a way out of it is left for the tree to refuse."""
    joined = posixpath.normpath(f"{directory}/{path}".lstrip("/"))
    return "" if joined == "." else joined


def within(directory: str, path: str) -> bool:
    return not directory or f"{path}/".startswith(f"{directory}/")


@dataclass(frozen=True, slots=True)
class Footprint:
    tree_id: str
    seen: Mapping[str, Found]
    floating: bool = False  # Something outside the repository was read, and may have moved.

    def holds(self, tree: Tree) -> bool:
        if tree.id == self.tree_id:
            return True
        try:
            return not self.floating and all(tree.resolve(path) == was for path, was in self.seen.items())
        except ReconcilerError:
            return False


class Reads:
    """A tree, seen from one folder. That folder's id covers all below it, so only the rest is recorded."""

    def __init__(self, tree: Tree, directory: str) -> None:
        self.tree, self.directory = tree, directory
        self.elsewhere: dict[str, Found] = {}

    def resolve(self, path: str) -> Found:
        found = self.tree.resolve(path)
        if not (found and found[0] == path and within(self.directory, path)):
            self.elsewhere[path] = found
        return found

    def read(self, path: str) -> bytes | None:
        found = self.resolve(path)
        return self.tree.objects.blob(found[1].id) if found and found[1].kind == "file" else None

    def footprint(self, *, floating: bool = False) -> Footprint:
        seen = {self.directory: self.tree.resolve(self.directory), **self.elsewhere}
        return Footprint(self.tree.id, seen, floating)
