"""Reads commits and trees out of a cache."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from stat import S_ISDIR, S_ISLNK

from dulwich.errors import ObjectFormatException
from dulwich.objects import S_ISGITLINK, parse_tree

from reconciler.api.errors import ReconcilerError
from reconciler.api.tree import Entry
from reconciler.sources.entries import object_id, safe_name, too_large
from reconciler.sources.git.cache import Cache

SUBMODULE = "submodule-"  # Followed by a commit id, this is the id of a submodule's folder.
_MOST_LISTINGS = 100_000

Listing = Mapping[str, Entry]


@dataclass(frozen=True, slots=True)
class Commit:
    cache: Cache
    id: str
    tree: str
    time: float | None
    raw: bytes = field(repr=False)


def read_commit(cache: Cache, tip: str) -> Commit:
    """The commit that `tip` is, or that it tags."""
    id, (kind, raw) = tip, cache.read(tip)
    while kind == "tag":
        if _first_id(raw) not in cache:
            raise _malformed(id)
        id = _first_id(raw)
        kind, raw = cache.read(id)
    if kind != "commit":
        raise ReconcilerError(f"{tip} is a {kind}, or a tag of one; name a commit")
    # Histories hold commits with odd authors and dates, which a strict parser would refuse.
    committer = raw.partition(b"\ncommitter ")[2].partition(b"\n")[0]
    seconds = committer.rpartition(b"> ")[2].partition(b" ")[0]
    return Commit(cache, id, _first_id(raw), float(seconds[:18]) if seconds.isdigit() else None, raw)


def children(kind: str, data: bytes) -> Iterator[str]:
    """The objects that a checkout of this one needs: neither parents nor submodules."""
    if kind == "tree":
        yield from (id for _, mode, id in _tree_entries(data) if not S_ISGITLINK(mode))
    elif kind != "blob":
        yield _first_id(data)


def walk(tip: str, visit: Callable[[str], Iterator[str]]) -> None:
    """Visits each object once. `visit` gives the ones to go on to."""
    seen, waiting = {tip}, [tip]
    while waiting:
        fresh = set(visit(waiting.pop())) - seen
        seen |= fresh
        waiting += fresh


@dataclass(frozen=True, slots=True)
class GitObjects:
    caches: tuple[Cache, ...]  # The repository's, then those of its submodules.
    submodules: Mapping[str, str | ReconcilerError]  # Folder id -> its tree, or why there is none.
    listings: dict[str, Listing] = field(compare=False, repr=False)  # Shared, so that old commits hold none.

    def listing(self, id: str) -> Listing:
        if id.startswith(SUBMODULE):
            id = self._submodule_tree(id)
        listing = self.listings.get(id)
        if listing is None:
            if len(self.listings) >= _MOST_LISTINGS:
                self.listings.clear()
            listing = self.listings[id] = _parse_listing(self._read(id, "tree"))
        return listing

    def blob(self, id: str) -> bytes:
        return self._read(id, "blob")

    def _read(self, id: str, expected: str) -> bytes:
        for cache in self.caches:
            if id in cache:
                kind, data = cache.read(id)
                if kind != expected:
                    raise _malformed(id)
                return data
        raise too_large(f"a file (Git {expected} {id})")  # A fetch leaves nothing else out.

    def _submodule_tree(self, id: str) -> str:
        tree = self.submodules.get(id)
        if tree is None:
            raise ReconcilerError(
                f"the submodule at commit {id.removeprefix(SUBMODULE)} has no URL in .gitmodules; "
                "add it there, or remove the submodule with `git rm --cached`"
            )
        if isinstance(tree, ReconcilerError):
            raise type(tree)(str(tree))  # Raising the same one again would lengthen its traceback.
        return tree


def _first_id(data: bytes) -> str:
    """A commit starts with its tree, and a tag with what it tags."""
    return data.partition(b"\n")[0].partition(b" ")[2].decode(errors="replace")


def _tree_entries(data: bytes) -> list[tuple[bytes, int, str]]:
    """The name, mode and id of each."""
    try:
        return [(name, mode, id.decode()) for name, mode, id in parse_tree(data, 20)]
    except (ObjectFormatException, ValueError):
        raise _malformed(object_id("tree", data)) from None


def _parse_listing(data: bytes) -> Listing:
    return {name: _entry(mode, id) for raw, mode, id in _tree_entries(data) if (name := safe_name(raw))}


def _entry(mode: int, id: str) -> Entry:
    if S_ISGITLINK(mode):
        return Entry("dir", SUBMODULE + id)
    return Entry("dir" if S_ISDIR(mode & 0xFFFF) else "link" if S_ISLNK(mode & 0xFFFF) else "file", id)


def _malformed(id: str) -> ReconcilerError:
    return ReconcilerError(f"Git object {id} is malformed; check the repository with `git fsck`")
