"""Recognises what stands where a file's content should be. That content is unknown, and never empty."""

import posixpath
import re

from reconciler.api.errors import InputError
from reconciler.api.tree import Tree

_LFS_POINTER = re.compile(rb"version https?://(git-lfs\.github\.com|hawser\.github\.com|git-media\.io)/")
_ANNEX_POINTER = re.compile(rb"(/|(\.\./)*+\.git/)annex/objects/")
_RELATIVE_PATH = re.compile(rb"[\w.@+ -]++(/++[\w.@+ -]*+)++")
_LONGEST_PATH = 4096
_FILE_EXTENSIONS = frozenset({
    "adoc", "bak", "bash", "cfg", "conf", "css", "csv", "gif", "go", "gz", "html", "ini", "jpeg", "jpg", "js",
    "json", "lock", "log", "md", "mk", "nix", "orig", "pdf", "png", "py", "rst", "sh", "sock", "svg", "tf",
    "tfvars", "tgz", "toml", "tpl", "ts", "txt", "xml", "yaml", "yml", "zip",
})  # fmt: skip


class PlaceholderError(InputError):
    """Nothing can be said about what the file should hold, not even that it is no manifest."""


def refuse_placeholder(data: bytes, path: str) -> None:
    if _LFS_POINTER.match(data):
        problem = "this is a Git LFS pointer, not the file's content"
        raise PlaceholderError(path, 1, problem, remedy="commit the file itself, without LFS")
    if _ANNEX_POINTER.match(data):
        problem = "this is a git-annex pointer, not the file's content"
        raise PlaceholderError(path, 1, problem, remedy="commit the file itself, without git-annex")
    if data.startswith(b"\0") and data.count(0) == len(data):
        problem = "the file holds only NUL bytes, as a crash can leave it"
        raise PlaceholderError(path, None, problem, remedy="restore it")


def looks_like_link_target(data: bytes) -> bool:
    """Git stores a link as its target, without a newline."""
    return len(data) <= _LONGEST_PATH and bool(_RELATIVE_PATH.fullmatch(data))


def refuse_link_as_text(data: bytes, path: str, tree: Tree) -> None:
    """Where links are not supported, Git and zip tools write a file that holds the link's target."""
    if not looks_like_link_target(data):
        return
    try:
        found = tree.resolve(posixpath.join(posixpath.dirname(path), data.decode()))
    except InputError:
        return
    if found:
        problem = "this is a symbolic link that was saved as a text file"
        raise PlaceholderError(path, None, problem, remedy="make it a link again, with core.symlinks=true")


def may_be_folder(name: str) -> bool:
    """For a link that cannot be followed. `conf.d` and `v1.2` may have led to manifests, unlike `README.md`."""
    return posixpath.splitext(name)[1][1:].lower() not in _FILE_EXTENSIONS


def broken_link(path: str) -> PlaceholderError:
    return PlaceholderError(path, None, "this symbolic link leads nowhere", remedy="correct or remove it")
