"""An immutable tree of files, addressed by content. Paths are POSIX, relative to the root, which is ""."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from reconciler.api.errors import InputError

_MOST_LINKS = 40


class TreeEntry(NamedTuple):
    kind: Literal["file", "dir", "link"]
    id: str  # Equal ids mean equal content, all the way down. A link's content is its target.


class Objects(Protocol):
    """What a source provides. Both calls may block, and may come from any thread."""

    def listing(self, id: str) -> Mapping[str, TreeEntry]:
        """A folder's entries. No name is empty, `.`, `..` or `.git`, or holds a slash."""

    def blob(self, id: str) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Tree:
    objects: Objects
    id: str

    def resolve(self, path: str) -> tuple[str, TreeEntry] | None:
        """The real path and entry that `path` leads to, following links, or None if nothing is there."""
        trail = [("", TreeEntry("dir", self.id))]
        steps, links = path.split("/")[::-1], 0
        while steps:
            step, (here, folder) = steps.pop(), trail[-1]
            if step in ("", "."):
                continue
            if step == "..":
                trail.pop()
                if not trail:
                    raise _escapes(path)
                continue
            entry = self.objects.listing(folder.id).get(step) if folder.kind == "dir" else None
            if entry is None:
                return None
            if entry.kind != "link":
                trail.append((posixpath.join(here, step), entry))
                continue
            target, links = self.objects.blob(entry.id).decode(errors="replace"), links + 1
            if target.startswith("/"):
                raise _escapes(path)
            if links > _MOST_LINKS:
                raise InputError(path, None, "symbolic links form a loop", remedy="point one at a real file")
            steps += target.split("/")[::-1]
        return trail[-1]

    def read(self, path: str) -> bytes | None:
        """A file's content, or None if `path` is not a file."""
        found = self.resolve(path)
        return self.objects.blob(found[1].id) if found and found[1].kind == "file" else None

    def listing(self, path: str) -> Mapping[str, TreeEntry]:
        """A folder's entries, or none if `path` is not a folder."""
        found = self.resolve(path)
        return self.objects.listing(found[1].id) if found and found[1].kind == "dir" else {}


class Lineage(NamedTuple):
    """Which history a source's name stood for. An empty part is unknown or, like a tag's branch, absent."""

    origin: str = ""  # For a checkout: its remote's URL, or else its first commit.
    branch: str = ""


@dataclass(frozen=True, slots=True)
class Snapshot:
    """What a source held at one moment."""

    tree: Tree
    commit: str  # For a plain folder, the tree's id.
    committed_at: float | None = None
    lineage: Lineage = field(default_factory=Lineage)


def _escapes(path: str) -> InputError:
    return InputError(
        path,
        None,
        "this path leads outside the repository",
        remedy="keep what it points to in the repository",
    )
