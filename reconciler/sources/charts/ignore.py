"""Decides which files of a folder belong to a chart, by the rules of `.helmignore`.

The rules look like Git's, but they are helm's own:

- Only the file at the top of the loaded folder counts. It also covers `charts/`, whose own files are mere data.
- A pattern with a slash is compared with the whole path, and any other with the last name. `**` is an error.
- `!pattern` brings nothing back. It ignores everything that the pattern does not match.
- Hidden files belong to the chart, except for those directly in `templates/`.
"""

import contextlib
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from reconciler.api import limits, quota
from reconciler.api.errors import InputError, ReconcilerError
from reconciler.api.globs import glob_matcher
from reconciler.api.quota import BundleLimitError
from reconciler.api.tree import Tree, TreeEntry, broken_link, refuse_link_as_text, refuse_placeholder

HELMIGNORE = ".helmignore"

_MOST_COMPARISONS = 2_000_000
_MEMBER = r"(?:[^\\\]-]|\\.)"
_WELL_FORMED = re.compile(rf"(?:[^\\\[]|\\.|\[\^?+(?:{_MEMBER}(?:-{_MEMBER})?+)++\])*+")


class _Rule(NamedTuple):
    steps: list[Callable[[str], object]]
    whole_path: bool
    folders_only: bool
    negated: bool

    def ignores(self, names: list[str], *, is_folder: bool) -> bool:
        compared = names if self.whole_path else names[-1:]
        matches = (
            (is_folder or not self.folders_only)
            and len(compared) == len(self.steps)
            and all(step(name) for step, name in zip(self.steps, compared, strict=True))
        )
        return matches != self.negated


def _parse_rule(line: str, path: str, number: int) -> _Rule:
    if len(line) > limits.PATTERN_LENGTH:
        problem = f"a pattern is longer than the limit of {limits.PATTERN_LENGTH:,} characters"
        raise InputError(path, number, problem, remedy="shorten it")
    if "**" in line:
        remedy = "write one '*' for each folder, or a name without '/' to match at any depth"
        raise InputError(path, number, "helm does not support '**'", remedy=remedy)
    pattern = line.removeprefix("!").removesuffix("/")
    steps = [glob_matcher(step, path, number) for step in pattern.removeprefix("/").split("/")]
    if not _WELL_FORMED.fullmatch(line):
        # helm checks a pattern only up to its first inner star. One that breaks later matches nothing.
        sound = _WELL_FORMED.match(line)
        if not (sound and "*" in sound[0].lstrip("*")):
            raise InputError(path, number, "this is not a valid pattern", remedy="check its '[ ]' and '\\'")
        steps = []
    rule = _Rule(steps, "/" in pattern, line.endswith("/"), line.startswith("!"))
    if rule.ignores(["Chart.yaml"], is_folder=False):
        problem = "this pattern ignores Chart.yaml"
        if rule.negated:
            problem += ", because helm takes '!' to ignore all that does not match"
        raise InputError(path, number, problem, remedy="remove it, and name only what is to be left out")
    return rule


def _parse(data: bytes, path: str) -> list[_Rule]:
    refuse_placeholder(data, path)
    rules = [_parse_rule("templates/.?*", path, 0)]
    for number, line in enumerate(data.decode("utf-8-sig", errors="replace").split("\n"), 1):
        pattern = line.strip()
        if not pattern or pattern.startswith("#"):
            continue
        if len(rules) > limits.BUNDLE_PATTERNS:
            problem = f"the file passes the limit of {limits.BUNDLE_PATTERNS:,} patterns"
            raise InputError(path, number, problem, remedy="use wildcards, or ignore whole folders")
        rules.append(_parse_rule(pattern, path, number))
    return rules


def is_hidden(name: str) -> bool:
    return name.startswith(".") or "/." in name


class FolderFiles(dict[str, bytes]):
    """Collects a chart's files by name while its folder is walked, and records what is passed over.

    In `ignored`, a folder's name ends in a slash. A hidden file that cannot be read is usually an editor's or a
    tool's, so its error waits in `unreadable` until it is known whether the chart reads the file.
    """

    def __init__(self, helmignore: bytes, folder: str) -> None:
        super().__init__()
        self._rules = _parse(helmignore, posixpath.join(folder, HELMIGNORE))
        self._folder = folder
        self._entries = 0
        self._bytes = 0
        self.ignored: list[str] = []
        self.unreadable: dict[str, ReconcilerError] = {}

    def admits(self, name: str, *, is_folder: bool) -> bool:
        """Returns whether an entry belongs to the chart, given that its folder does."""
        self._entries += 1
        if self._entries > limits.BUNDLE_FILES:
            raise self._too_large()
        if self._entries * len(self._rules) > _MOST_COMPARISONS:
            problem = f"its patterns times the chart's files pass the limit of {_MOST_COMPARISONS:,}"
            remedy = "use wildcards, or ignore whole folders"
            raise BundleLimitError(posixpath.join(self._folder, HELMIGNORE), None, problem, remedy=remedy)
        quota.charge("values", len(self._rules) // 4, self._folder or ".")  # A bundle may have many charts.
        names = name.split("/")
        if any(rule.ignores(names, is_folder=is_folder) for rule in self._rules):
            self.ignored.append(name + "/" if is_folder else name)
            return False
        return True

    def read(self, name: str, tree: Tree, id: str) -> None:
        self[name] = _read_file(tree, posixpath.join(self._folder, name), id)
        self._bytes += len(self[name])
        if self._bytes > limits.BUNDLE_BYTES:
            raise self._too_large()

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Surrounds the work on one entry, and puts off the error of a hidden one."""
        try:
            yield
        except ReconcilerError as error:
            if isinstance(error, BundleLimitError) or not is_hidden(name):
                raise
            self.unreadable[name] = error

    def _too_large(self) -> BundleLimitError:
        problem = f"the chart passes {limits.BUNDLE_FILES:,} files or {limits.BUNDLE_BYTES >> 20} MiB"
        return BundleLimitError(self._folder or ".", None, problem, remedy="split it, or use .helmignore")


def without_ignored(files: Mapping[str, bytes], folder: str) -> FolderFiles:
    """Applies `.helmignore` to a folder's files that are in memory already."""
    kept = FolderFiles(files.get(HELMIGNORE, b""), folder)
    admitted = {"": True}
    for name, data in files.items():
        above = ""
        for step in name.split("/"):
            path = posixpath.join(above, step)
            if path not in admitted:
                admitted[path] = kept.admits(path, is_folder=path != name)
            if not admitted[path]:
                break
            above = path
        else:
            kept[name] = data
    return kept


def read_helmignore(tree: Tree, folder: str) -> bytes:
    if HELMIGNORE not in tree.listing(folder):
        return b""
    path = posixpath.join(folder, HELMIGNORE)
    found = tree.resolve(path)
    if found is None:
        raise broken_link(path)
    return _read_file(tree, path, found[1].id) if found[1].kind == "file" else b""


def _read_file(tree: Tree, path: str, id: str) -> bytes:
    data = tree.objects.blob(id)
    # An ignore file whose one line names a folder looks just like a link that was saved as text.
    if not path.endswith("ignore") or data.startswith(b"../"):
        refuse_link_as_text(data, path, tree)
    return data


def leads_to_folder(tree: Tree, path: str, entry: TreeEntry) -> bool:
    if entry.kind == "link":
        with contextlib.suppress(ReconcilerError):  # A broken link may yet be ignored.
            found = tree.resolve(path)
            return found is not None and found[1].kind == "dir"
    return entry.kind == "dir"
