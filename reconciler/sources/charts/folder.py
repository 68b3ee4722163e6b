"""Reads a chart that is a folder of a Git tree."""

import posixpath
from typing import NamedTuple

from reconciler.api import limits
from reconciler.api.errors import InputError
from reconciler.api.tree import Tree, broken_link, may_be_folder, refuse_link_as_text


class Folder(NamedTuple):
    tree: Tree
    path: str


def files_in(folder: Folder) -> dict[str, bytes]:
    """Every file below, through links, but for hidden ones, as in a bundle."""
    files: dict[str, bytes] = {}
    pending, entries, size = [""], 0, 0
    while pending:
        name = pending.pop()
        path = posixpath.join(folder.path, name)
        found = folder.tree.resolve(path)
        if found and found[1].kind == "dir":
            listing = folder.tree.objects.listing(found[1].id)
            pending += [posixpath.join(name, child) for child in listing if not child.startswith(".")]
            entries += len(listing)
        elif found:
            files[name] = folder.tree.objects.blob(found[1].id)
            size += len(files[name])
            refuse_link_as_text(files[name], path, folder.tree)
        elif name and (may_be_folder(name) or name.endswith((".yaml", ".yml", ".json", ".tpl", ".tgz"))):
            raise broken_link(path)
        if entries > limits.BUNDLE_FILES or size > limits.BUNDLE_BYTES:
            problem = f"the chart passes {limits.BUNDLE_FILES:,} files or {limits.BUNDLE_BYTES >> 20} MiB"
            raise InputError(folder.path, None, problem, remedy="split it")
    return files
