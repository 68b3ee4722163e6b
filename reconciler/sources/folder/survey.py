"""What a folder holds, learnt from `stat`, and what Git says that it should hold."""

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.sources.folder.worktree import enclosing_worktree, find_gaps

# Tools fill these with thousands of files, none of them manifests.
JUNK = frozenset(
    {".git", ".hg", ".svn", ".jj", ".venv", ".direnv", ".tox", ".terraform", "node_modules", "__pycache__"}
)
_JUNK_MARKERS = ("pyvenv.cfg", "CACHEDIR.TAG")
_VOLUME_LINK = "..data"
_MOST_ENTRIES = 1_000_000
_DEEPEST = 200


class Item(NamedTuple):
    """A file or link. A folder is an item only when it cannot be read."""

    location: str
    mode: int
    size: int = 0
    inode: int = 0
    modified_ns: int = 0
    changed_ns: int = 0
    problem: str = ""

    @classmethod
    def of(cls, location: str, found: os.stat_result) -> "Item":
        return cls(location, found.st_mode, found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns)


@dataclass(slots=True)
class Survey:
    root: str  # With every link resolved.
    ignored: frozenset[str]
    items: dict[str, Item] = field(default_factory=dict)  # By path in the tree.
    folders: list[str] = field(default_factory=list)
    worktrees: set[Path] = field(default_factory=set)  # The top folders of Git checkouts.
    changed_ns: int = 0  # The latest change to anything. A removal shows in its folder's time.

    def add(self, path: str, location: str, found: os.stat_result) -> None:
        self.changed_ns = max(self.changed_ns, found.st_ctime_ns)
        if stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode):
            self.items[path] = Item.of(location, found)
        elif not stat.S_ISDIR(found.st_mode) and path.lower().endswith((".yaml", ".yml", ".json")):
            self.items[path] = Item(location, stat.S_IFREG, problem="it is a pipe, socket or device")
        if len(self.items) + len(self.folders) > _MOST_ENTRIES:
            raise ReconcilerError(f"{self.root} holds over {_MOST_ENTRIES:,} files; name a folder inside it")


def survey(path: Path, ignore: Sequence[Path]) -> Survey:
    """Links in `path` itself are the user's own, and are followed. Links below it are not."""
    found = Survey(os.path.realpath(path), frozenset(map(os.path.realpath, ignore)))
    try:
        status = Path(found.root).stat()
        if stat.S_ISREG(status.st_mode):
            found.add(path.name, found.root, status)
        else:
            _visit(found, None, found.root, found.root, "")
            _add_gaps(found)
    except OSError as error:
        raise TransientError(f"cannot read {path}: {error.strerror}; check the path") from None
    return found


def _add_gaps(found: Survey) -> None:
    """Lists what a checkout lacks as unreadable, so that it fails its readers instead of counting as removed."""
    root = Path(found.root)
    # Even if the folder is the top of a checkout, it may be an empty submodule of the one around it.
    if enclosing := enclosing_worktree(root.parent):
        found.worktrees.add(enclosing)
    for gap in (gap for top in sorted(found.worktrees) for gap in find_gaps(top)):
        if gap.location == root:
            raise TransientError(f"cannot read {root}: {gap.problem}")
        if not gap.location.is_relative_to(root):
            continue
        path = gap.location.relative_to(root)
        replaced = any(parent.as_posix() in found.items for parent in path.parents)  # By a file or a link.
        if JUNK.isdisjoint(path.parts) and not replaced:
            found.items[path.as_posix()] = Item(str(gap.location), gap.mode, problem=gap.problem)


def _visit(found: Survey, parent: int | None, name: str, location: str, prefix: str) -> None:
    with _opened(name, parent) as folder:
        with os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing}
        if prefix and any(marker in entries for marker in _JUNK_MARKERS):
            return
        found.folders.append(location)
        if ".git" in entries or ".gitmodules" in entries:
            found.worktrees.add(Path(location))
        found.add(prefix, location, os.fstat(folder))
        if version := _volume_version(folder, entries):
            _visit(found, folder, version, f"{location}/{version}", prefix)
            entries = {name: entry for name, entry in entries.items() if not _is_plumbing(folder, entry)}
        for entry in entries.values():
            below = f"{location}/{entry.name}"
            if entry.name not in JUNK and below not in found.ignored:
                _visit_entry(found, folder, entry, below, prefix + entry.name)


def _visit_entry(found: Survey, folder: int, entry: os.DirEntry[str], location: str, path: str) -> None:
    is_folder = entry.is_dir(follow_symlinks=False)
    try:
        if not is_folder:
            found.add(path, location, entry.stat(follow_symlinks=False))
        elif path.count("/") < _DEEPEST:
            _visit(found, folder, entry.name, location, path + "/")
        else:
            found.items[path] = Item(location, stat.S_IFDIR, problem="it is nested too deeply")
    except OSError as error:  # Even if it has just vanished: the next survey will say so.
        mode = stat.S_IFDIR if is_folder else stat.S_IFREG
        found.items[path] = Item(location, mode, problem=str(error.strerror))


@contextlib.contextmanager
def _opened(name: str, parent: int | None) -> Iterator[int]:
    """By descriptor, so that a folder swapped for a link halfway through leads nowhere."""
    folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield folder
    finally:
        os.close(folder)


def _volume_version(folder: int, entries: dict[str, os.DirEntry[str]]) -> str | None:
    """In a ConfigMap or Secret volume, the subfolder that holds the real files."""
    if _VOLUME_LINK not in entries or not entries[_VOLUME_LINK].is_symlink():
        return None
    target = os.readlink(_VOLUME_LINK, dir_fd=folder)
    return target if "/" not in target and target not in (".", "..") else None


def _is_plumbing(folder: int, entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith(".."):
        return True
    return entry.is_symlink() and os.readlink(entry.name, dir_fd=folder).startswith(_VOLUME_LINK + "/")
