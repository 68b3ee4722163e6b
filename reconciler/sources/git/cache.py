"""The Git objects of one remote, in one file that only ever grows.

Bytes that a fetch has finished with never change, and a reader holds the file open, so a Snapshot
outlives the file's deletion or replacement. One process locks the file, and any other works in a
nameless one. A Git repository on disk gives none of this: its collector deletes under its readers.
"""

import contextlib
import fcntl
import os
import shutil
import struct
import tempfile
import time
import weakref
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from reconciler.api import limits
from reconciler.api.errors import TransientError
from reconciler.sources.entries import object_id

KINDS = ("tip", "commit", "tree", "blob", "tag")  # As numbered in a pack. A tip ends a complete fetch.
SLACK_BYTES = 2 * limits.MIB
_DAY_SECONDS = 24 * 3600
_UNUSED_DAYS = 30
_CHECKSUM = struct.Struct(">I")  # Of the rest of the record: its header, and its compressed content.
_HEADER = struct.Struct(">B20sI")  # Kind, id, length.
_PREFIX = _CHECKSUM.size + _HEADER.size


class Cache:
    """One thread at a time may write, while any number read."""

    def __init__(self, folder: Path) -> None:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        os.utime(folder)
        _remove_unused(folder.parent, int(time.time() // _DAY_SECONDS))
        self._path = folder / "objects-1"
        self._fd, self._named = _claim(self._path)
        weakref.finalize(self, os.close, self._fd)
        self._places: dict[str, tuple[int, int]] = {}
        self._size = self._first_size = self._settled_size = 0
        self._pending: list[str] = []
        self.tips: list[str] = []  # Commits and tags that are here with their whole tree, newest last.
        self.damaged = False
        self._load()

    def __contains__(self, id: str) -> bool:
        return id in self._places

    def is_new(self, id: str) -> bool:
        """Whether the fetch in progress added it. Raises KeyError if it is not here at all."""
        return self._places[id][0] >= self._settled_size

    @property
    def worn(self) -> bool:
        """Whether the file has been deleted, or is mostly history."""
        return self._deleted() or self._size > 2 * self._first_size + SLACK_BYTES

    def read(self, id: str) -> tuple[str, bytes]:
        """An object's kind and content. Raises KeyError if it was never stored."""
        record = self._record(id)
        return KINDS[record[_CHECKSUM.size]], zlib.decompress(record[_PREFIX:])

    def add(self, kind: str, data: bytes) -> str:
        id = object_id(kind, data)
        if id not in self._places:
            self._append(id, _pack(kind, id, zlib.compress(data, 1)))
        return id

    def copy(self, id: str, other: "Cache") -> None:
        self._append(id, other._record(id))

    @contextlib.contextmanager
    def fetching(self, tip: str) -> Iterator[None]:
        """Keeps all that is added within, or nothing."""
        try:
            yield
            self._write(_pack("tip", tip, b""))
        except BaseException:
            self._cut()
            raise
        self._finish(tip)

    def release(self) -> None:
        """Lets another writer have the file."""
        fcntl.flock(self._fd, fcntl.LOCK_UN)

    def discard(self) -> None:
        if self._named and not self._deleted():
            self._path.unlink(missing_ok=True)

    def _deleted(self) -> bool:
        return self._named and os.fstat(self._fd).st_nlink == 0

    def _record(self, id: str) -> bytes:
        offset, length = self._places[id]
        with contextlib.suppress(OSError):
            record = os.pread(self._fd, length, offset)
            if len(record) == length and _intact(record) and _header(record)[1] == id:
                return record
        self.damaged = True
        raise TransientError(f"the Git cache {self._path} is damaged, and the next poll replaces it")

    def _append(self, id: str, record: bytes) -> None:
        self._write(record)
        self._note(id, len(record))

    def _write(self, record: bytes) -> None:
        while record:  # A full disk first shows as a short write.
            written = os.pwrite(self._fd, record, self._size)
            self._size += written
            record = record[written:]

    def _note(self, id: str, length: int) -> None:
        self._places[id] = self._size - length, length
        self._pending.append(id)

    def _finish(self, tip: str) -> None:
        self._pending.clear()
        self.tips.append(tip)
        self._settled_size = self._size
        self._first_size = self._first_size or self._size

    def _cut(self) -> None:
        while self._pending:
            self._places.pop(self._pending.pop(), None)
        self._size = self._settled_size
        os.ftruncate(self._fd, self._size)

    def _load(self) -> None:
        """Keeps every complete fetch up to the first damaged or unfinished one."""
        end = os.fstat(self._fd).st_size
        with open(self._fd, "rb", closefd=False) as file:
            while len(prefix := file.read(_PREFIX)) == _PREFIX:
                kind, id, length = _header(prefix)
                if length > end - self._size or not _intact(prefix + file.read(length)):
                    break
                self._size += _PREFIX + length
                if KINDS[kind] == "tip":
                    self._finish(id)
                else:
                    self._note(id, _PREFIX + length)
        self._cut()


def _pack(kind: str, id: str, compressed: bytes) -> bytes:
    body = _HEADER.pack(KINDS.index(kind), bytes.fromhex(id), len(compressed)) + compressed
    return _CHECKSUM.pack(zlib.crc32(body)) + body


def _header(record: bytes) -> tuple[int, str, int]:
    kind, id, length = _HEADER.unpack_from(record, _CHECKSUM.size)
    return kind, id.hex(), length


def _intact(record: bytes) -> bool:
    return record.startswith(_CHECKSUM.pack(zlib.crc32(memoryview(record)[_CHECKSUM.size :])))


def _claim(path: Path) -> tuple[int, bool]:
    """A descriptor that nobody else writes to, and whether it is that of `path`."""
    try:
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return os.dup(file.fileno()), True
    except OSError:
        with tempfile.TemporaryFile(dir=path.parent) as nameless:
            return os.dup(nameless.fileno()), False


@lru_cache(maxsize=64)  # Once a day.
def _remove_unused(cache_dir: Path, today: int) -> None:
    """Repositories leave the configuration. Removing a cache that is in use only costs a fetch."""
    for file in cache_dir.glob("*/objects-1"):
        with contextlib.suppress(OSError):
            if max(file.stat().st_mtime, file.parent.stat().st_mtime) < (today - _UNUSED_DAYS) * _DAY_SECONDS:
                shutil.rmtree(file.parent)
