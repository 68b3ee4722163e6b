"""Finds the folders of a repository that are bundles."""

import posixpath
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from reconciler.api import limits
from reconciler.api.data import changed_keys
from reconciler.api.errors import InputError, ReconcilerError
from reconciler.api.globs import glob_matcher
from reconciler.api.tree import Objects, Tree, TreeEntry, broken_link, may_be_folder
from reconciler.render.folders import (
    FLEET_FILES,
    Reads,
    Walker,
    join,
    refuse_folder_link_as_text,
)
from reconciler.render.objects import may_be_manifest

_MOST_BUNDLES = 200_000
_WIDE_SUBFOLDERS = 16
_NO_SUCH_FOLDER = "there is no such folder in the repository"


@dataclass(frozen=True, slots=True)
class Subtree:
    """The bundles and the unreadable folders at and below one folder, by relative path."""

    id: str
    bundles: Mapping[str, str]  # The ids of the folders that have a fleet.yaml.
    unreadable: Mapping[str, ReconcilerError]
    children: Mapping[str, "Subtree"]
    wide_listing: Mapping[str, TreeEntry] | None = None  # Only a wide folder is searched by difference.


NOTHING = Subtree("", {}, {}, {})


class Expansion(NamedTuple):
    folders: Mapping[str, str]  # Their ids, by path.
    unreadable: Mapping[str, ReconcilerError]  # Links that match, and may have led to folders.


class Search:
    """Searches one tree for `fleet.yaml` files, and lists each distinct folder at most once."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._by_id: dict[str, Subtree] = {}  # A small repository can name one folder billions of times.

    def subtree(self, id: str, before: Subtree | None, depth: int = 0) -> Subtree:
        """Searches a folder. What has not changed since the search that gave `before` is not listed again."""
        if before and before.id == id and not before.unreadable:
            return before
        if id not in self._by_id:
            try:
                self._by_id[id] = self._list(id, before, depth)
            except ReconcilerError as error:
                self._by_id[id] = Subtree(id, {}, {"": error}, {})
        return self._by_id[id]

    def _list(self, id: str, before: Subtree | None, depth: int) -> Subtree:
        if depth > limits.NESTING:
            raise ReconcilerError(f"folders nest more than {limits.NESTING} deep; flatten them")
        listing = self._objects.listing(id)
        base = before if before and before.wide_listing and not before.unreadable else NOTHING
        bundles = dict(base.bundles)
        children = dict(base.children)
        unreadable = {}
        if any(name in listing for name in FLEET_FILES):
            bundles[""] = id
        else:
            bundles.pop("", None)
        changed = changed_keys(base.wide_listing or {}, listing)
        folders = {
            name: listing[name].id for name in changed if name in listing and listing[name].kind == "dir"
        }
        for name in children.keys() & (set(changed) - folders.keys()):
            for path in children.pop(name).bundles:
                del bundles[_below(name, path)]
        for name, folder in folders.items():
            earlier = before.children.get(name) if before else None
            child = children[name] = self.subtree(folder, earlier, depth + 1)
            for path in base.children.get(name, NOTHING).bundles.keys() - child.bundles.keys():
                del bundles[_below(name, path)]
            for path, found in child.bundles.items():
                bundles[_below(name, path)] = found
            for path, error in child.unreadable.items():
                unreadable[join(name, path)] = error
            if len(bundles) + len(unreadable) > _MOST_BUNDLES:
                raise ReconcilerError(f"there are more than {_MOST_BUNDLES:,} bundles; split the repository")
        return Subtree(
            id, bundles, unreadable, children, listing if len(children) > _WIDE_SUBFOLDERS else None
        )


def _below(name: str, path: str) -> str:
    return f"{name}/{path}" if path else name


def expand(tree: Tree, pattern: str, *, literally: bool) -> Expansion:
    """Returns the folders that an entry of `paths` names. A pattern may match none."""
    pattern = join("", pattern)
    if (found := tree.resolve(pattern)) and found[1].kind == "dir":
        return Expansion({pattern: found[1].id}, {})
    if literally or not any(sign in pattern for sign in "*?[\\"):
        problem = "this path is a file, not a folder" if found else _NO_SUCH_FOLDER
        raise InputError(pattern, None, problem, remedy="correct --path, `paths` or `bundles`")
    folders = {"": tree.id}
    unreadable: dict[str, ReconcilerError] = {}
    for step in pattern.split("/"):
        matches = glob_matcher(step, "`paths`")
        above = folders
        folders = {}
        for path, id in above.items():
            for name, entry in tree.objects.listing(id).items():
                child = posixpath.join(path, name)
                try:
                    if matches(name) and (folder := _folder_id(tree, child, entry)):
                        folders[child] = folder
                except ReconcilerError as error:
                    if may_be_folder(name):
                        unreadable[child] = error
            if len(folders) + len(unreadable) > _MOST_BUNDLES:
                raise InputError(pattern, None, "this matches too many folders", remedy="narrow it")
    return Expansion(folders, unreadable)


def _folder_id(tree: Tree, path: str, entry: TreeEntry) -> str | None:
    """Returns the id of the folder that an entry is or links to, if any."""
    if entry.kind == "file" and "." not in posixpath.basename(path):
        refuse_folder_link_as_text(tree, path, entry)
    if entry.kind == "link":
        found = tree.resolve(path)
        if found is None:
            raise broken_link(path)
        entry = found[1]
    return entry.id if entry.kind == "dir" else None


def is_bundle(reads: Reads, nested: Collection[str]) -> bool:
    """Whether a folder without a fleet.yaml has anything of its own to deploy, or may have had."""
    walker = Walker(reads)
    root = walker.open(reads.directory)
    if root is None or root.is_chart or root.is_kustomization:
        return root is not None
    found = walker.contents(root, skip=nested)
    return bool(found.charts or found.kustomizations) or any(
        may_be_manifest(reads.tree.objects.blob(id), path, lenient=bool(nested))
        for path, id in found.files.items()
    )
