"""The ledger's stored form, which docs/ledger.md describes. Released formats must stay readable."""

import gzip
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict

import orjson

from reconciler.model.data import Object, encode_to_keep
from reconciler.model.fleet import Dependency
from reconciler.model.kinds import Key
from reconciler.model.ledger import Entry, Origin, Tombstone
from reconciler.model.release import restore_release
from reconciler.model.rollout import Strategy

FORMAT = 1
PAGE_BYTES = 128 * 1024  # Before compression. A change rewrites one page, so they are kept small.
INLINE_BYTES = 48 * 1024
SLICE_BYTES = 768 * 1024  # After compression. A Secret holds 1 MiB.

UNREADABLE = (KeyError, TypeError, ValueError, AttributeError, EOFError, OSError, zlib.error)


def encode_entry(entry: Entry) -> bytes:
    stored = {
        "release": entry.release and entry.release.stored(),
        "previous": entry.previous and entry.previous.stored(),
        "origin": entry.origin,
        "commit": entry.commit,
        "previous_commit": entry.previous_commit,
        "released_at": entry.released_at,
        "strategy": entry.strategy and entry.strategy.model_dump(exclude_unset=True),
        "paused": entry.paused,
        "labels": entry.labels,
        "depends_on": [dependency.model_dump(exclude_defaults=True) for dependency in entry.depends_on],
        "clusters": entry.clusters,
        "serial": entry.serial,
        "event": entry.event,
        "notes": entry.notes,
        "tombstones": [asdict(stone) | {"key": list(stone.key)} for stone in entry.tombstones.values()],
    }
    return encode_to_keep(stored)


def decode_entries(stored: Object) -> dict[str, Entry]:
    return {name: _decode_entry(entry) for name, entry in stored.items()}


def _decode_entry(stored: Object) -> Entry:
    stones = [Tombstone(**stone | {"key": Key(*stone["key"])}) for stone in stored["tombstones"]]
    return Entry(
        release=stored["release"] and restore_release(stored["release"]),
        previous=stored["previous"] and restore_release(stored["previous"]),
        origin=Origin(**stored["origin"]),
        commit=stored["commit"],
        previous_commit=stored["previous_commit"],
        released_at=stored["released_at"],
        strategy=None if stored["strategy"] is None else Strategy.model_validate(stored["strategy"]),
        paused=stored["paused"],
        labels=stored["labels"],
        depends_on=tuple(map(Dependency.model_validate, stored["depends_on"])),
        clusters=stored["clusters"],
        serial=stored["serial"],
        event=stored["event"],
        notes=stored["notes"],
        tombstones={stone.key: stone for stone in stones},
    )


def embed(encoded: Mapping[str, bytes]) -> Object:
    return {name: orjson.Fragment(entry) for name, entry in encoded.items()}


def compress(value: Object) -> bytes:
    return gzip.compress(orjson.dumps(value), compresslevel=3, mtime=0)


def expand(data: bytes) -> Object:
    value: Object = orjson.loads(gzip.decompress(data))
    return value


def cut(data: bytes) -> list[bytes]:
    return [data[start : start + SLICE_BYTES] for start in range(0, len(data), SLICE_BYTES)]


def lay_out(
    changed_pages: Iterable[Mapping[str, bytes]], loose: Mapping[str, bytes]
) -> tuple[list[Mapping[str, bytes]], Mapping[str, bytes]]:
    """The pages to write, and the entries to keep in the head.

    Entries keep their page until it has doubled or almost emptied, so that one change rewrites one page.
    """
    pages: list[Mapping[str, bytes]] = []
    pool = dict(loose)
    for page in changed_pages:
        if INLINE_BYTES // 2 < _size(page) <= 2 * PAGE_BYTES:
            pages.append(page)
        else:
            pool |= page
    return (pages, pool) if _size(pool) <= INLINE_BYTES else ([*pages, *_pack(pool)], {})


def _size(page: Mapping[str, bytes]) -> int:
    return sum(map(len, page.values()))


def _pack(entries: Mapping[str, bytes]) -> Iterator[Mapping[str, bytes]]:
    page: dict[str, bytes] = {}
    size = 0
    for name in sorted(entries):
        if page and size + len(entries[name]) > PAGE_BYTES:
            yield page
            page, size = {}, 0
        page[name] = entries[name]
        size += len(entries[name])
    yield page
