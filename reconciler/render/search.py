"""Finds the folders that are bundles."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from reconciler.api import limits
from reconciler.api.errors import InputError, ReconcilerError
from reconciler.api.placeholders import PlaceholderError, broken_link, looks_like_link_target, may_be_folder
from reconciler.api.tree import Objects, Tree, TreeEntry
from reconciler.api.yaml_reader import read_documents
from reconciler.render import globs
from reconciler.render.folders import (
    CHART_FILE,
    FLEET_FILES,
    KUSTOMIZATION_FILES,
    Walker,
    refuse_folder_link_as_text,
)
from reconciler.render.objects import objects_in
from reconciler.render.reads import Reads, join
from reconciler.render.survey import survey

_MOST_BUNDLES = 200_000
_SURELY_A_MANIFEST = re.compile(rb"(?m)^apiVersion: (apps/)?v1\s")


@dataclass(frozen=True, slots=True)
class Subtree:
    """What lies at and below a folder, by relative path."""

    id: str
    bundles: Mapping[str, str]  # The ids of the folders that have a fleet.yaml.
    unreadable: Mapping[str, ReconcilerError]
    children: Mapping[str, "Subtree"]


class Expansion(NamedTuple):
    folders: Mapping[str, str]  # Their ids, by path.
    unreadable: Mapping[str, ReconcilerError]  # Links that match, and may have led to folders.


class Search:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._by_id: dict[str, Subtree] = {}  # A small repository can name one folder billions of times.

    def subtree(self, id: str, before: Subtree | None, depth: int = 0) -> Subtree:
        """Lists only the folders that differ from `before`."""
        if before and before.id == id and not before.unreadable:
            return before
        if id not in self._by_id:
            try:
                self._by_id[id] = self._list(id, before.children if before else {}, depth)
            except ReconcilerError as error:
                self._by_id[id] = Subtree(id, {}, {"": error}, {})
        return self._by_id[id]

    def _list(self, id: str, before: Mapping[str, Subtree], depth: int) -> Subtree:
        if depth > limits.NESTING:
            raise ReconcilerError(f"folders nest more than {limits.NESTING} deep; flatten them")
        listing = self._objects.listing(id)
        bundles = {"": id} if any(name in listing for name in FLEET_FILES) else {}
        children, unreadable = {}, {}
        for name, entry in listing.items():
            if entry.kind != "dir":
                continue
            child = children[name] = self.subtree(entry.id, before.get(name), depth + 1)
            for path, found in child.bundles.items():
                bundles[f"{name}/{path}" if path else name] = found
            for path, error in child.unreadable.items():
                unreadable[join(name, path)] = error
            if len(bundles) + len(unreadable) > _MOST_BUNDLES:
                raise ReconcilerError(f"there are more than {_MOST_BUNDLES:,} bundles; split the repository")
        return Subtree(id, bundles, unreadable, children)


def expand(tree: Tree, pattern: str, *, literally: bool) -> Expansion:
    """The folders that an entry of `paths` names. As a pattern, it may match none."""
    pattern = join("", pattern)
    if (found := tree.resolve(pattern)) and found[1].kind == "dir":
        return Expansion({pattern: found[1].id}, {})
    if literally or not globs.is_pattern(pattern):
        problem = (
            "this path is a file, not a folder" if found else "there is no such folder in the repository"
        )
        raise InputError(pattern, None, problem, remedy="correct --path, `paths` or `bundles`")
    folders = {"": tree.id}
    unreadable: dict[str, ReconcilerError] = {}
    for step in pattern.split("/"):
        matches = globs.matcher(step, "`paths`")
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
    """The folder that an entry is or links to, if any."""
    if entry.kind == "file" and "." not in posixpath.basename(path):
        refuse_folder_link_as_text(tree, path, entry)
    if entry.kind == "link":
        found = tree.resolve(path)
        if found is None:
            raise broken_link(path)
        entry = found[1]
    return entry.id if entry.kind == "dir" else None


def is_bundle(reads: Reads, nested: Mapping[str, str]) -> bool:
    """Whether a folder without a fleet.yaml has anything of its own to deploy, or may have had."""
    walker = Walker(reads)
    root = walker.open(reads.directory)
    if root is None or root.holds(CHART_FILE, *KUSTOMIZATION_FILES):
        return root is not None
    found = survey(walker, root, skip=nested)
    return bool(found.charts or found.kustomizations) or any(
        may_be_manifest(reads.tree.objects.blob(id), path, lenient=bool(nested))
        for path, id in found.files.items()
    )


def may_be_manifest(data: bytes, path: str, *, lenient: bool) -> bool:
    """True also for an emptied file and a broken one. `lenient` lets off JSON with comments and the like."""
    if _SURELY_A_MANIFEST.search(data) or looks_like_link_target(data):
        return True
    try:
        documents = read_documents(data, path)
        return not documents or bool(objects_in(documents))
    except PlaceholderError:
        return True
    except InputError:
        return not (lenient and path.lower().endswith(".json") and b"apiVersion" not in data)
