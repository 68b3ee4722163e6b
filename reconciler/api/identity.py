"""The name under which clusters know a repository. It is stored on them, so it must never change."""

import re
from dataclasses import dataclass
from pathlib import Path

from reconciler.api.config import GitRepo
from reconciler.api.data import digest


@dataclass(frozen=True, slots=True, kw_only=True)
class Identity:
    """A repository, as clusters know it."""

    label: str  # Unique, and fit for a label value.
    workspace: str
    name: str
    url: str  # Normalised, without credentials.

    @property
    def manager(self) -> str:
        return f"reconciler/{self.label}"

    @property
    def sharing_label(self) -> str:
        """Shows that it declares a Namespace which carries another repository's marks."""
        return f"shared.reconciler.gitops/{self.label}"


def identify(repo: GitRepo, url: str, *, with_paths: bool) -> Identity:
    """`url` is the GitRepo's, normalised. With `with_paths`, other paths make it another repository."""
    unique = digest(repo.workspace, repo.name, url, normalised_paths(repo) if with_paths else [])[:10]
    readable = re.sub("[^a-z0-9]+", "-", repo.name.lower())[:40].strip("-")
    return Identity(label=f"{readable or 'repo'}-{unique}", workspace=repo.workspace, name=repo.name, url=url)


def normalised_paths(repo: GitRepo) -> list[str]:
    return sorted({str(Path(path.strip("/") or ".")) for path in repo.spec.paths} - {"."})
