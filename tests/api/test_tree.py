import pytest

from reconciler.api.errors import InputError
from reconciler.api.tree import Tree, TreeEntry


class Memory:
    """Objects from nested dicts: bytes are a file, and text is a link's target."""

    def __init__(self):
        self._contents = []

    def add(self, node):
        kind = {dict: "dir", bytes: "file", str: "link"}[type(node)]
        if kind == "dir":
            node = {name: self.add(child) for name, child in node.items()}
        self._contents.append(node.encode() if kind == "link" else node)
        return TreeEntry(kind, str(len(self._contents) - 1))

    def listing(self, id):
        return self._contents[int(id)]

    blob = listing


@pytest.fixture
def tree():
    objects = Memory()
    links = {"deep": "base/inner", "loop": "loop", "up": "..", "absolute": "/base", "dangling": "nothing"}
    root = {"base": {"a": b"A", "inner": {"b": b"B", "back": "../a"}}, "a": b"root", **links}
    return Tree(objects, objects.add(root).id)


@pytest.mark.parametrize("path", ["base/a", "./base//a", "base/inner/../a", "deep/back", "deep/../a"])
def test_paths_resolve_as_on_a_file_system(tree, path):
    assert (tree.resolve(path)[0], tree.read(path)) == ("base/a", b"A")


@pytest.mark.parametrize("path", ["nothing", "dangling", "a/b", "base", ""])
def test_what_is_not_a_file_reads_as_none(tree, path):
    assert tree.read(path) is None


def test_only_a_folder_has_entries(tree):
    assert tree.listing("deep").keys() == {"b", "back"}
    assert tree.listing("a") == tree.listing("nothing") == {}


@pytest.mark.parametrize("path", ["..", "base/../../a", "up/a", "absolute/a"])
def test_no_path_leads_outside(tree, path):
    with pytest.raises(InputError, match="outside the repository"):
        tree.read(path)


def test_a_loop_of_links_is_an_error(tree):
    with pytest.raises(InputError, match="form a loop"):
        tree.read("loop")
