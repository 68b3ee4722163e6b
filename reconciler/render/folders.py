"""A bundle's files by Fleet's rules: nothing hidden, nothing in `.fleetignore`, and links followed."""

import posixpath
import re
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass

from reconciler.api import limits
from reconciler.api.errors import InputError, ReconcilerError
from reconciler.api.placeholders import broken_link, may_be_folder, refuse_link_as_text
from reconciler.api.tree import Tree, TreeEntry
from reconciler.api.yaml_reader import decode
from reconciler.render import globs
from reconciler.render.reads import Reads, join, within

FLEET_FILES = ("fleet.yaml", "fleet.yml")
KUSTOMIZATION_FILES = ("kustomization.yaml", "kustomization.yml", "Kustomization")
CHART_FILE = "Chart.yaml"

_Rule = Callable[[str, TreeEntry], object]


@dataclass(frozen=True, slots=True)
class Folder:
    path: str  # As it was reached, which may be through links.
    real: str
    entries: Mapping[str, TreeEntry]  # Without those left out.
    rules: tuple[_Rule, ...]
    parent: "Folder | None"
    depth: int

    def holds(self, *names: str) -> bool:
        return any(name in self.entries for name in names)


class Walker:
    def __init__(self, reads: Reads) -> None:
        self.reads = reads
        self.warnings: list[str] = []
        self._visited = 0

    def open(self, path: str) -> Folder | None:
        """A folder inside the bundle inherits the ignore rules of those above it."""
        found = self.reads.resolve(path)
        if found is None or found[1].kind != "dir":
            return None
        inside = path != self.reads.directory and within(self.reads.directory, path)
        above = self.open(posixpath.dirname(path)) if inside else None
        return self._folder(path, *found, above.rules if above else (), None)

    def files(
        self,
        folder: Folder,
        *,
        wanted: Callable[[str], bool] = lambda name: True,
        enter: Callable[[Folder], bool] = lambda folder: True,
        skip: Container[str] = (),
    ) -> Iterator[tuple[str, str]]:
        """The path and id of each file below `folder`. Paths in `skip` are not even listed."""
        prefix = folder.path and folder.path + "/"
        for name in sorted(name for name in folder.entries if prefix + name not in skip):
            path, found = prefix + name, self._child(folder, name, wanted)
            if found is None:
                continue
            if found[1].kind == "file":
                if wanted(name):
                    yield path, found[1].id
            elif enter(child := self._folder(path, *found, folder.rules, folder)):
                self._count(path, child.depth)
                yield from self.files(child, wanted=wanted, enter=enter, skip=skip)

    def follow_links(self, path: str) -> None:
        """Records a folder that someone else has read, with all that its links lead to."""
        if folder := self.open(path):
            list(self.files(folder, wanted=lambda name: False))

    def _child(
        self, folder: Folder, name: str, wanted: Callable[[str], bool]
    ) -> tuple[str, TreeEntry] | None:
        entry, path = folder.entries[name], posixpath.join(folder.path, name)
        if entry.kind == "file" and wanted(name):
            self._count(path, 0)
        if entry.kind == "file" and "." not in name:
            refuse_folder_link_as_text(self.reads.tree, path, entry)
        if entry.kind != "link":
            return posixpath.join(folder.real, name), entry
        try:
            found = self.reads.resolve(path)
            if found is None:
                remedy = "correct it, or list it in .fleetignore"
                raise InputError(path, None, "this symbolic link leads nowhere", remedy=remedy)
        except ReconcilerError:
            if wanted(name) or may_be_folder(name):
                raise
            return None
        return None if found[1].kind == "dir" and _leads_back(folder, found[0]) else found

    def _folder(
        self, path: str, real: str, entry: TreeEntry, rules: tuple[_Rule, ...], parent: Folder | None
    ) -> Folder:
        listing = self.reads.tree.objects.listing(entry.id)
        if ".fleetignore" in listing:
            rules = (*rules, *self._rules(join(path, ".fleetignore"), len(rules)))
        entries = {name: child for name, child in listing.items() if name[0] != "."}
        for rule in rules:
            entries = {name: child for name, child in entries.items() if not rule(name, child)}
        return Folder(path, real, entries, rules, parent, parent.depth + 1 if parent else 0)

    def _rules(self, path: str, in_force: int) -> Iterator[_Rule]:
        if self.reads.resolve(path) is None:
            raise broken_link(path)
        data = self.reads.read(path) or b""
        refuse_link_as_text(data, path, self.reads.tree)
        for number, line in enumerate(decode(data, path).splitlines(), 1):
            pattern = line.rstrip()
            if pattern.endswith("\\"):
                pattern = line[: len(pattern) + 1]
            if not pattern or pattern.startswith("#"):
                continue
            if re.search("^!|/", pattern.removesuffix("/*")):
                remedy = "use a file's or folder's own name, without '/' or '!'"
                self.warnings.append(str(InputError(path, number, "this has no effect", remedy=remedy)))
            else:
                in_force += 1
                if in_force > limits.BUNDLE_PATTERNS:
                    problem = f"the folder passes the limit of {limits.BUNDLE_PATTERNS:,} patterns"
                    raise InputError(path, number, problem, remedy="use wildcards, or ignore whole folders")
                yield _rule(pattern, path, number)

    def _count(self, path: str, depth: int) -> None:
        self._visited += 1
        if self._visited > limits.BUNDLE_FILES or depth > limits.NESTING:
            problem = f"the bundle has over {limits.BUNDLE_FILES:,} files or {limits.NESTING} levels"
            raise InputError(path, None, problem, remedy="split it, or use .fleetignore")


class Budget:
    """Bounds the bytes that one bundle reads."""

    def __init__(self) -> None:
        self._left = limits.BUNDLE_BYTES

    def spend(self, path: str, data: bytes) -> bytes:
        self._left -= len(data)
        if self._left < 0:
            problem = f"the bundle's files exceed {limits.BUNDLE_BYTES // limits.MIB} MiB"
            raise InputError(path, None, problem, remedy="split it, or use .fleetignore")
        return data


def refuse_folder_link_as_text(tree: Tree, path: str, entry: TreeEntry) -> None:
    """For a file that nothing reads, but that may stand where a link to a folder of manifests was."""
    try:
        data = tree.objects.blob(entry.id)
    except ReconcilerError:
        return  # It is too large to be a link, or the source has listed it as a file that it cannot read.
    refuse_link_as_text(data, path, tree)


def _rule(pattern: str, path: str, line: int) -> _Rule:
    matches = globs.matcher(pattern.removesuffix("/*"), path, line)
    folders_only = pattern.endswith("/*")
    return lambda name, entry: matches(name) and not (folders_only and entry.kind == "file")


def _leads_back(folder: Folder | None, real: str) -> bool:
    return folder is not None and (within(real, folder.real) or _leads_back(folder.parent, real))
