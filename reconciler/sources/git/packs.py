"""Reads Git objects out of packs and local repositories, within the size limit.

dulwich's own readers would inflate a file of any size in memory.
"""

import contextlib
import io
import zlib
from collections import defaultdict
from typing import IO, NamedTuple

from dulwich.errors import ApplyDeltaError
from dulwich.object_store import DiskObjectStore
from dulwich.objects import ObjectID
from dulwich.pack import OFS_DELTA, REF_DELTA, Pack, apply_delta

from reconciler.api import limits
from reconciler.sources.git.call import Call
from reconciler.sources.git.store import KINDS, Cache

_STEP = 4096  # zlib inflates at most about a thousandfold, so this bounds each piece too.
_DAMAGED = "the pack is cut short or damaged"
_LONGEST_CHAIN = 10_000


class _Header(NamedTuple):
    kind: int
    size: int
    base: int | str | None  # For a delta: the offset or the id of what it changes.


def unpack(pack: IO[bytes], cache: Cache, call: Call) -> bool:
    """Adds every object within the size limit, and says whether there was one past it. Raises ValueError."""
    pack.seek(8)
    count = int.from_bytes(pack.read(4))
    deltas: defaultdict[int | str, list[int]] = defaultdict(list)  # Base -> offsets.
    ready: list[tuple[int | None, str]] = []  # Offset and id of objects whose deltas can be applied.
    oversized = False
    for _ in range(count):
        offset = pack.tell()
        header = _read_header(pack)
        data = _inflate(pack, header.size, call)
        if data is None or (header.base is not None and _result_size(data) > limits.BUNDLE_BYTES):
            oversized = True
        elif header.base is not None:
            deltas[header.base].append(offset)
        else:
            ready.append((offset, cache.add(KINDS[header.kind], data)))
    ready += [(None, base) for base in deltas if isinstance(base, str) and base in cache]
    while ready:
        at, id = ready.pop()
        if offsets := deltas.pop(id, []) + deltas.pop(at or -1, []):
            kind, base = cache.read(id)
            for offset in offsets:
                pack.seek(offset)
                delta = _inflate(pack, _read_header(pack).size, call)
                assert delta is not None
                ready.append((offset, cache.add(kind, _apply(base, delta))))
    return oversized


def _read_header(pack: IO[bytes]) -> _Header:
    offset = pack.tell()
    first = _byte(pack)
    kind = first >> 4 & 7
    size = first & 15
    if first & 128:
        size |= _number(pack) << 4
    if kind == REF_DELTA:
        return _Header(kind, size, pack.read(20).hex())
    if kind == OFS_DELTA:
        distance = -1
        byte = 128
        while byte & 128 and distance < offset:
            byte = _byte(pack)
            distance = (distance + 1) << 7 | byte & 127
        return _Header(kind, size, offset - distance)
    if not 0 < kind < len(KINDS):
        raise ValueError("the pack holds an object of no known kind")
    return _Header(kind, size, None)


def _result_size(delta: bytes) -> int:
    start = io.BytesIO(delta[:20])
    _number(start)  # The size of the base.
    return _number(start)


def _apply(base: bytes, delta: bytes) -> bytes:
    try:
        return b"".join(apply_delta(base, delta))
    except ApplyDeltaError:
        raise ValueError("the pack holds a delta that does not fit its base") from None


def _byte(stream: IO[bytes]) -> int:
    data = stream.read(1)
    if not data:
        raise ValueError(_DAMAGED)
    return data[0]


def _number(stream: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = _byte(stream)
        number |= (byte & 127) << shift
        if not byte & 128:
            return number
    raise ValueError("the pack holds an endless number")


def _inflate(pack: IO[bytes], size: int, call: Call) -> bytes | None:
    """Reads to the end of one object. Its content is None if it is past the limit."""
    inflater = zlib.decompressobj()
    content = io.BytesIO()
    seen = 0
    keep = size <= limits.BUNDLE_BYTES
    while not inflater.eof:
        call.check()
        compressed = pack.read(_STEP)
        try:
            piece = inflater.decompress(compressed)
        except zlib.error:
            raise ValueError(_DAMAGED) from None
        seen += len(piece)
        if not compressed or seen > size:
            raise ValueError(_DAMAGED)
        if keep:
            content.write(piece)
    pack.seek(-len(inflater.unused_data), io.SEEK_CUR)
    return content.getvalue() if keep else None


def read_object(store: DiskObjectStore, id: str) -> tuple[str, bytes] | None:
    """Returns the kind and content of an object on disk, or None if it is past the size limit."""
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
    """Tells whether the object, and each one that it is built from, is within the size limit."""
    offset = pack.index.object_offset(name)
    with open(pack.data.path, "rb") as file:  # noqa: PTH123
        for _ in range(_LONGEST_CHAIN):
            file.seek(offset)
            _, size, base = _read_header(file)
            if base is None:
                return size <= limits.BUNDLE_BYTES
            start = zlib.decompressobj().decompress(file.read(1024), 20)
            if max(size, _result_size(start)) > limits.BUNDLE_BYTES:
                return False
            offset = base if isinstance(base, int) else pack.index.object_offset(ObjectID(base.encode()))
    raise ValueError("the deltas of a pack form a loop")
