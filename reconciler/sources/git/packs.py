"""Unpacks what a server sends. dulwich's own reader would inflate a file of any size in memory."""

import io
import zlib
from collections import defaultdict
from typing import IO, NamedTuple

from dulwich.errors import ApplyDeltaError
from dulwich.pack import OFS_DELTA, REF_DELTA, apply_delta

from reconciler.api import limits
from reconciler.sources.git.cache import KINDS, Cache
from reconciler.sources.git.call import Call

_STEP = 4096  # zlib inflates at most about a thousandfold, so this bounds each piece too.
_DAMAGED = "the pack is cut short or damaged"


class Header(NamedTuple):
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
        offset, header = pack.tell(), read_header(pack)
        data = _inflate(pack, header.size, call)
        if data is None or (header.base is not None and result_size(data) > limits.BUNDLE_BYTES):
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
                delta = _inflate(pack, read_header(pack).size, call)
                assert delta is not None
                ready.append((offset, cache.add(kind, _apply(base, delta))))
    return oversized


def read_header(pack: IO[bytes]) -> Header:
    offset, first = pack.tell(), _byte(pack)
    kind, size = first >> 4 & 7, first & 15
    if first & 128:
        size |= _number(pack) << 4
    if kind == REF_DELTA:
        return Header(kind, size, pack.read(20).hex())
    if kind == OFS_DELTA:
        distance, byte = -1, 128
        while byte & 128 and distance < offset:
            byte = _byte(pack)
            distance = (distance + 1) << 7 | byte & 127
        return Header(kind, size, offset - distance)
    if not 0 < kind < len(KINDS):
        raise ValueError("the pack holds an object of no known kind")
    return Header(kind, size, None)


def result_size(delta: bytes) -> int:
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
    inflater, content, seen = zlib.decompressobj(), io.BytesIO(), 0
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
