"""Turns a survey into an immutable tree, with the ids that Git would give it."""

import os
import stat
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from reconciler.api import limits
from reconciler.api.data import digest
from reconciler.api.errors import TransientError
from reconciler.api.tree import Entry, Tree
from reconciler.sources.entries import object_id, safe_name, too_large
from reconciler.sources.folder.survey import Item

# Past these a file is neither hashed nor held. It is read when asked for, provided it is unchanged.
HELD_FILE_BYTES = 4 * limits.MIB
_HELD_BYTES = 256 * limits.MIB


class Content(NamedTuple):
    item: Item
    id: str
    data: bytes | None


@dataclass(frozen=True, slots=True)
class FolderObjects:
    listings: dict[str, Mapping[str, Entry]] = field(default_factory=dict, repr=False)
    contents: dict[str, Content] = field(default_factory=dict, repr=False)

    def listing(self, id: str) -> Mapping[str, Entry]:
        if id not in self.listings:
            raise _unreadable(self.contents[id].item)
        return self.listings[id]

    def blob(self, id: str) -> bytes:
        item, _, data = self.contents[id]
        if data is None and item.size > limits.BUNDLE_BYTES:
            raise too_large(item.location)
        if data is None and not item.problem:
            item, data = _read(item)
        if data is None:
            raise _unreadable(item)
        return data


def read_contents(items: Mapping[str, Item], known: Mapping[str, Content]) -> dict[str, Content]:
    """Reads only what differs from `known`."""
    contents, room = {}, _HELD_BYTES
    for path, item in items.items():
        content = known.get(path)
        if content is None or content.item != item:
            wanted = not item.problem and item.size <= min(HELD_FILE_BYTES, room)
            item, data = _read(item) if wanted else (item, None)
            content = Content(item, digest(ascii(item)) if data is None else object_id("blob", data), data)
        contents[path] = content
        room -= len(content.data or b"")
    return contents


def build_tree(contents: Mapping[str, Content]) -> Tree:
    objects = FolderObjects(contents={content.id: content for content in contents.values()})
    folders: defaultdict[str, dict[str, tuple[bytes, Entry]]] = defaultdict(dict)
    for path, content in contents.items():
        parent, _, name = path.rpartition("/")
        folders[parent][name] = _entry(content)
        while parent and (parent := parent.rpartition("/")[0]) not in folders:
            folders[parent] = {}
    for path in sorted(folders.keys() - {""}, key=len, reverse=True):  # Each before its parent.
        parent, _, name = path.rpartition("/")
        folders[parent][name] = b"40000", Entry("dir", _add_listing(objects, folders[path]))
    return Tree(objects, _add_listing(objects, folders[""]))


def _entry(content: Content) -> tuple[bytes, Entry]:
    mode = content.item.mode
    if stat.S_ISDIR(mode):
        return b"40000", Entry("dir", content.id)
    if stat.S_ISLNK(mode):
        return b"120000", Entry("link", content.id)
    return b"100755" if mode & stat.S_IXUSR else b"100644", Entry("file", content.id)


def _add_listing(objects: FolderObjects, entries: Mapping[str, tuple[bytes, Entry]]) -> str:
    rows = [(os.fsencode(name), mode, entry) for name, (mode, entry) in entries.items()]
    rows.sort(key=lambda row: row[0] + b"/" if row[2].kind == "dir" else row[0])
    id = object_id("tree", b"".join(b"%s %s\0%s" % (m, raw, bytes.fromhex(e.id)) for raw, m, e in rows))
    objects.listings[id] = {name: entry for raw, _, entry in rows if (name := safe_name(raw))}
    return id


def _read(item: Item) -> tuple[Item, bytes | None]:
    """The content, if this is still the very file that was surveyed. If not, the item says why."""
    try:
        if stat.S_ISLNK(item.mode):
            data = os.readlink(os.fsencode(item.location))  # noqa: PTH115 (a Path would tidy the target)
            after = os.lstat(item.location)
        else:
            # Without O_NONBLOCK, a pipe put in the file's place would never open.
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with os.fdopen(os.open(item.location, flags), "rb") as file:
                data, after = file.read(item.size), os.fstat(file.fileno())
    except OSError as error:
        return _failed(item, str(error.strerror)), None
    return (item, data) if Item.of(item.location, after) == item else (being_written(item), None)


def being_written(item: Item) -> Item:
    return _failed(item, "it is being written")


def _failed(item: Item, problem: str) -> Item:
    """Without times or size, so that its id stays the same for as long as the problem lasts."""
    return Item(item.location, item.mode, problem=problem)


def _unreadable(item: Item) -> TransientError:
    return TransientError(f"cannot read {item.location!r}: {item.problem}")
