"""A repository on this machine, as its user sees it: names of commits, and remotes."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from dulwich.errors import NotGitRepository
from dulwich.objectspec import AmbiguousShortId, parse_commit, parse_object, parse_ref
from dulwich.repo import Repo

from reconciler.model.errors import UsageError
from reconciler.sources import urls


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
        found = {urls.normalise(str(self.root))}
        with Repo(self.root) as repo:
            config = repo.get_config()
            for section in (section for section in config.sections() if section[0] == b"remote"):
                with contextlib.suppress(KeyError, UsageError):
                    found.add(urls.normalise(config.get(section, b"url").decode(errors="replace")))
        return found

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
