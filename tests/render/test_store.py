"""The store is a cache: whatever happens to its files, it never gives a wrong answer."""

import os

import pytest

from reconciler.render.store import Store
from reconciler.runtime.files import write_atomically


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_equal_content_is_stored_once_and_only_for_the_user(tmp_path):
    store = Store(tmp_path / "state" / "store")
    store.put("east", b"same")
    store.put("west", b"same")

    assert (store.get("east"), store.get("west"), store.get("north")) == (b"same", b"same", None)
    assert len(files(tmp_path / "state" / "store" / "blobs")) == 1
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.rglob("*"))


@pytest.mark.parametrize("folder", ["blobs", "references"])
@pytest.mark.parametrize("damage", [b"", b"other", b"\xff\xfe", b"../references/one", b"\0"])
def test_a_damaged_file_is_a_miss_and_is_made_again(tmp_path, folder, damage):
    store = Store(tmp_path)
    store.put("one", b"content")
    files(tmp_path / folder)[0].write_bytes(damage)

    assert store.get("one") is None
    store.put("one", b"content")
    assert store.get("one") == b"content"


def test_collection_spares_what_is_in_use_or_new(tmp_path):
    store = Store(tmp_path)
    for reference, data in (("used", b"shared"), ("unused", b"shared"), ("old", b"old")):
        store.put(reference, data)
    (tmp_path / "blobs" / ".half-written").touch()
    for path in files(tmp_path):
        os.utime(path, (0, 0))
    store.put("new", b"new")

    store.collect({"used"}, grace_seconds=60)

    assert [store.get(name) for name in ("used", "unused", "old", "new")] == [b"shared", None, None, b"new"]
    assert len(files(tmp_path)) == 4


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    (tmp_path / "store").touch()
    store = Store(tmp_path / "store")
    store.put("one", b"1")
    store.put("two", b"2")
    store.collect(set(), grace_seconds=0)

    assert store.get("one") is None and len(caplog.records) == 1


def test_a_write_that_fails_leaves_the_old_content_and_nothing_else(tmp_path):
    write_atomically(tmp_path / "file", b"old")
    with pytest.raises(TypeError):
        write_atomically(tmp_path / "file", "not bytes")

    assert [path.read_bytes() for path in files(tmp_path)] == [b"old"]
