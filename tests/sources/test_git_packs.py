"""Damaged packs and objects are reported in words that say what is damaged."""

import io

import pytest

from reconciler.api.errors import ReconcilerError
from reconciler.sources.git import packs
from reconciler.sources.git.call import Call
from reconciler.sources.git.store import Cache, children, read_commit
from tests.fuzz.targets.pack import as_pack

ONE_OBJECT = b"PACK\0\0\0\2\0\0\0\1"
DAMAGED = {
    "no object": (ONE_OBJECT, "cut short"),
    "an unfinished size": (ONE_OBJECT + b"\xb0", "cut short"),
    "an unfinished offset": (ONE_OBJECT + b"\x60", "cut short"),
    "a wrong checksum": (as_pack(b"\3text")[:-1] + b"!", "damaged"),
    "an empty delta": (as_pack(b"\3text\n==\n\6"), "cut short"),
    "a delta for another base": (as_pack(b"\3text\n==\n\6\x10\3\3new"), "does not fit its base"),
    "a delta that copies too much": (as_pack(b"\3text\n==\n\6\4\3\x90\x40"), "does not fit its base"),
}


@pytest.fixture
def cache(git_cache):
    return Cache(git_cache / "remote")


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_pack_is_refused(cache, name):
    pack, message = DAMAGED[name]
    with pytest.raises(ValueError, match=message):
        packs.unpack(io.BytesIO(pack), cache, Call(0))


@pytest.mark.parametrize("tag", [b"", b"object " + b"1" * 40])
def test_a_tag_of_nothing_is_malformed(cache, tag):
    with pytest.raises(ReconcilerError, match="malformed"):
        read_commit(cache, cache.add("tag", tag))


def test_a_malformed_tree_is_named_during_a_fetch():
    with pytest.raises(ReconcilerError, match=r"Git object [0-9a-f]{40} is malformed"):
        list(children("tree", b"no entry"))
