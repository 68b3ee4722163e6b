"""The parser of Git packs, and the parsers of the commits, tags and trees that come out of it.

No mutation gets past zlib's checksum, so an input that does not start with `PACK` is a list of plain objects,
which is compressed into a pack first.
"""

import contextlib
import io
import tempfile
import zlib
from functools import cache
from pathlib import Path

from reconciler.api.errors import ReconcilerError
from reconciler.api.tree import Tree
from reconciler.sources.git import packs
from reconciler.sources.git.call import Call
from reconciler.sources.git.store import Cache, GitObjects, children, read_commit
from reconciler.sources.source import object_id

_NEXT = b"\n==\n"
_COMMIT, _TREE, _BLOB, _TAG, _OFFSET_DELTA, _REF_DELTA = 1, 2, 3, 4, 6, 7
TOKENS = [_NEXT, b"tree ", b"object ", b"\ncommitter ", b"40000 ", b"100644 ", b"120000 ", b"160000 ", b"../"]


def seeds():
    blob = b"kind: ConfigMap\n"
    blob_id = bytes.fromhex(object_id("blob", blob))
    tree = b"".join(b"%s\0%s" % (entry, blob_id) for entry in (b"100644 a", b"120000 b", b"160000 c"))
    commit = b"tree %s\ncommitter A <a@b> 1700000000 +0000\n\nx\n" % object_id("tree", tree).encode()
    tag = b"object %s\ntype commit\ntag v1\n" % object_id("commit", commit).encode()
    delta = bytes([len(blob), 7, 0x90, 4, 3]) + b"new"  # Copies four bytes, and inserts three.
    for objects in (
        [(_BLOB, blob), (_TREE, tree), (_COMMIT, commit), (_TAG, tag)],
        [(_BLOB, blob), (_OFFSET_DELTA, delta), (_REF_DELTA, blob_id + delta)],
    ):
        plain = _NEXT.join(bytes([kind]) + content for kind, content in objects)
        yield plain
        yield as_pack(plain)


def as_pack(plain):
    """Each object is a byte for its kind, and then its content. An offset delta changes the one before it."""
    records = []
    for piece in filter(None, plain.split(_NEXT)):
        kind = piece[0] & 7
        base = b""
        content = piece[1:]
        if kind == _REF_DELTA:
            base = content[:20]
            content = content[20:]
        elif kind == _OFFSET_DELTA:
            base = bytes([len(records[-1]) & 127 if records else 0])
        size = len(content)
        header = bytes([128 | kind << 4 | size & 15, 128 | size >> 4 & 127, size >> 11 & 127])
        records.append(header + base + zlib.compress(content))
    return b"PACK" + (2).to_bytes(4) + len(records).to_bytes(4) + b"".join(records)


class _Recording(Cache):
    def add(self, kind, data):
        id = super().add(kind, data)
        self.added.append(id)
        return id


class _Discard(Exception):
    """Ends a fetch, so that the cache is empty again for the next input."""


@cache
def _scratch():
    folder = tempfile.TemporaryDirectory()
    return folder, _Recording(Path(folder.name, "git", "cache"))


def run(data):
    _, store = _scratch()
    store.added = []
    with contextlib.suppress(_Discard), store.fetching("0" * 40):
        with contextlib.suppress(ValueError):  # A fetch reports this as a damaged pack.
            packs.unpack(io.BytesIO(data if data.startswith(b"PACK") else as_pack(data)), store, Call(0))
        for id in store.added:
            with contextlib.suppress(ReconcilerError):
                _read(store, id)
        raise _Discard


def _read(store, id):
    kind, content = store.read(id)
    assert object_id(kind, content) == id
    list(children(kind, content))
    if kind == "blob":
        return
    tree = Tree(GitObjects((store,), {}, {}), id if kind == "tree" else read_commit(store, id).tree)
    for name in tree.listing(""):
        assert name not in ("", ".", "..", ".git") and "/" not in name
        with contextlib.suppress(ReconcilerError):
            tree.read(name)
