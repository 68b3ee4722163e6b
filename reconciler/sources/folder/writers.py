"""Signs that somebody is halfway through changing a folder."""

import contextlib
import os
import stat
from collections.abc import Set
from pathlib import Path


def checkout_lock(root: str, changed_ns: int) -> Path | None:
    """Git's lock on the working tree around `root`, if files have changed since it was taken."""
    for folder in (Path(root), *Path(root).parents):
        with contextlib.suppress(OSError, ValueError):
            git_dir = folder / ".git"
            if git_dir.is_file():  # A linked worktree or a submodule.
                git_dir = folder / git_dir.read_text().removeprefix("gitdir:").strip()
            if git_dir.is_dir():
                lock = git_dir / "index.lock"
                return lock if lock.exists() and lock.stat().st_mtime_ns <= changed_ns else None
    return None


def open_for_writing(locations: Set[str]) -> set[str]:
    """Those that a process holds open to write, as far as Linux shows us."""
    found = set()
    for process in Path("/proc").glob("[0-9]*") if locations else ():
        with contextlib.suppress(OSError), os.scandir(process / "fd") as descriptors:
            for link in descriptors:
                with contextlib.suppress(OSError):
                    target = str(Path(link).readlink())
                    if target in locations and link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        found.add(target)
    return found
