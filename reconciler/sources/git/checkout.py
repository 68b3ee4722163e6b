"""A repository on this machine, as its user sees it: names of commits, and remotes."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from dulwich.errors import NotGitRepository
from dulwich.objects import ObjectID
from dulwich.objectspec import AmbiguousShortId, parse_commit, parse_object, parse_ref
from dulwich.refs import HEADREF
from dulwich.repo import Repo

from reconciler.api.errors import UsageError
from reconciler.api.tree import Lineage
from reconciler.sources import urls
from reconciler.sources.git.revisions import HEADS

_LONGEST_HISTORY = 2000  # Commits that are read in search of the first.


def lineage_of(folder: Path) -> Lineage:
    """Which project, and which of its branches, is checked out in or around a folder. Empty if none is."""
    try:
        with Repo.discover(os.path.realpath(folder)) as repo:
            head = repo.refs.follow(HEADREF)[0][-1].decode(errors="replace")
            branch = head.removeprefix(HEADS) if head.startswith(HEADS) else ""
            return Lineage(next(_remote_urls(repo), "") or _first_commit(repo.path, repo.head()), branch)
    except Exception:  # dulwich's errors share no base class, and a folder is a source without its `.git`.
        return Lineage()


def _remote_urls(repo: Repo) -> Iterator[str]:
    """Normalised, with that of `origin` first."""
    config = repo.get_config()
    remotes = sorted(section for section in config.sections() if section[0] == b"remote")
    for section in ((b"remote", b"origin"), *remotes):
        with contextlib.suppress(KeyError, UsageError):
            yield urls.normalise(config.get(section, b"url").decode(errors="replace"))


@lru_cache(maxsize=256)
def _first_commit(checkout: str, id: ObjectID) -> str:
    with Repo(checkout) as repo:
        for _ in range(_LONGEST_HISTORY):
            parents = repo.get_parents(id)
            if not parents:
                return "" if id in repo.get_shallow() else id.decode()
            id = parents[0]
    return ""


@dataclass(frozen=True, slots=True)
class Checkout:
    root: Path

    @classmethod
    def holding(cls, path: Path) -> "Checkout":
        try:
            with Repo.discover(os.path.realpath(path)) as repo:
                return cls(Path(repo.path).resolve())
        except NotGitRepository:
            raise UsageError(
                f"{path} is not in a Git checkout, so it has no revisions; give a checkout or a URL"
            ) from None

    def within(self, path: str) -> str | None:
        """The way from the root to `path`, if it is inside."""
        real = Path(os.path.realpath(path))
        return real.relative_to(self.root).as_posix() if real.is_relative_to(self.root) else None

    def addresses(self) -> set[str]:
        """Its own and its remotes', normalised."""
        with Repo(self.root) as repo:
            return {urls.normalise(str(self.root)), *_remote_urls(repo)}

    def branch(self, revision: str) -> str:
        """The branch that `revision` names, without its remote, if it names one."""
        with Repo(self.root) as repo, contextlib.suppress(KeyError, ValueError):
            ref = parse_ref(repo.refs, revision).decode()
            found = re.fullmatch(r"refs/(?:heads|remotes/[^/]+)/(.+)", ref)
            return found[1] if found and found[1] != "HEAD" else ""
        return ""

    def commit(self, revision: str) -> str:
        # Step by step, since dulwich misreads a chain such as `main^~1`.
        name, *steps = re.split(r"(?=[~^])", revision)
        with Repo(self.root) as repo:
            try:
                start = parse_object(repo, name).id if "@{" in name else "HEAD" if name == "@" else name
                found = parse_commit(repo, start).id
                for step in (step for step in steps if step not in ("^{}", "^{commit}")):
                    found = parse_commit(repo, parse_object(repo, found + step.encode()).id).id
                return found.decode()
            except AmbiguousShortId:
                raise UsageError(f"several commits start with {name}; give more digits") from None
            except (KeyError, ValueError, AssertionError):
                shallow = "this clone is shallow, so fetch more of its history"
                remedy = shallow if repo.get_shallow() else "check the name, or run `git fetch`"
                raise UsageError(f"{self.root} has no revision {revision!r}; {remedy}") from None
