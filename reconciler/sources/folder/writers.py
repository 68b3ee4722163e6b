"""Signs that somebody is halfway through changing a folder."""

import contextlib
import os
import stat
from collections.abc import Set
from pathlib import Path

from reconciler.sources.folder.worktree import enclosing_worktree, git_dir_of


def checkout_lock(root: str, changed_ns: int) -> Path | None:
    """Git's lock on the working tree around `root`, if files have changed since it was taken."""
    top = enclosing_worktree(Path(root))
    git_dir = top and git_dir_of(top)
    with contextlib.suppress(OSError):
        if git_dir and (git_dir / "index.lock").stat().st_mtime_ns <= changed_ns:
            return git_dir / "index.lock"
    return None


def open_for_writing(locations: Set[str]) -> set[str]:
    """Those that a process holds open to write, as far as Linux shows us."""
    found: set[str] = set()
    if not locations:
        return found
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError), os.scandir(process / "fd") as descriptors:
            for link in descriptors:
                with contextlib.suppress(OSError):
                    target = str(Path(link).readlink())
                    if target in locations and link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        found.add(target)
    # After `reconciler plan . > plan.json`, that file could not be closed before the command has read it.
    return found - {os.path.realpath(f"/proc/self/fd/{stream}") for stream in (1, 2)}
