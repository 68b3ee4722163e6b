"""A `file://` remote. dulwich's local client would copy the whole tree for every commit."""

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from dulwich.object_store import DiskObjectStore
from dulwich.objects import ObjectID
from dulwich.pack import Pack
from dulwich.refs import HEADREF, Ref
from dulwich.repo import Repo

from reconciler.api import limits
from reconciler.api.errors import ReconcilerError
from reconciler.sources.git import packs
from reconciler.sources.git.cache import KINDS, Cache
from reconciler.sources.git.call import Call
from reconciler.sources.git.objects import children, walk
from reconciler.sources.git.revisions import Refs

_LONGEST_CHAIN = 10_000


class LocalRemote:
    def __init__(self, path: str, call: Call) -> None:
        self._path, self._call = path, call

    def refs(self, names: Sequence[str]) -> Refs:
        found = {}
        with self._open() as repo:
            for name in map(str.encode, names):
                below = repo.refs.subkeys(Ref(name)) if name.endswith(b"/") else {b""}
                for ref in (Ref(name + rest) for rest in below):
                    with contextlib.suppress(KeyError):
                        found[ref.decode(errors="replace")] = repo.refs[ref].decode()
            head = repo.refs.follow(HEADREF)[0][-1]
        return Refs(found, head.decode(errors="replace"))

    def download(self, tip: str, cache: Cache) -> None:
        def visit(id: str) -> Iterator[str]:
            self._call.check()
            if id not in cache and (found := _read(repo.object_store, id)):
                if cache.add(*found) != id:
                    raise ValueError(f"object {id} is damaged")
                yield from children(*found)

        with self._open() as repo:
            if ObjectID(tip.encode()) not in repo.object_store:
                raise ReconcilerError(f"there is no commit {tip}; check the revision")
            walk(tip, visit)

    def _open(self) -> Repo:
        with_suffix = self._path.rstrip("/") + ".git"  # Git finds `x.git` under the name `x` too.
        return Repo(self._path if Path(self._path).exists() else with_suffix)


def _read(store: DiskObjectStore, id: str) -> tuple[str, bytes] | None:
    """An object's kind and content, or None if it is past the size limit."""
    name = ObjectID(id.encode())
    for place in (store, *store.alternates):
        assert isinstance(place, DiskObjectStore)
        with contextlib.suppress(FileNotFoundError):
            return _read_loose(f"{place.path}/{id[:2]}/{id[2:]}")
        for pack in place.packs:
            if name in pack:
                if not _fits(pack, name):
                    return None
                kind, data = pack.get_raw(name)
                return KINDS[kind], data
    raise ValueError(f"object {id} is missing")


def _read_loose(path: str) -> tuple[str, bytes] | None:
    inflater = zlib.decompressobj()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs as much as the read)
        header, _, start = inflater.decompress(file.read(4096)).partition(b"\0")
        kind, size = header.decode().split()
        if int(size) > limits.BUNDLE_BYTES:
            return None
        return kind, start if inflater.eof else start + inflater.decompress(file.read(), int(size) + 1)


def _fits(pack: Pack, name: ObjectID) -> bool:
    """Whether the object, and each one that it is built from, is within the size limit."""
    offset = pack.index.object_offset(name)
    with open(pack.data.path, "rb") as file:  # noqa: PTH123
        for _ in range(_LONGEST_CHAIN):
            file.seek(offset)
            _, size, base = packs.read_header(file)
            if base is None:
                return size <= limits.BUNDLE_BYTES
            start = zlib.decompressobj().decompress(file.read(1024), 20)
            if max(size, packs.result_size(start)) > limits.BUNDLE_BYTES:
                return False
            offset = base if isinstance(base, int) else pack.index.object_offset(ObjectID(base.encode()))
    raise ValueError("the deltas of a pack form a loop")
