"""Decides which repository the revisions of a plan belong to: the configuration's, or an application's."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from reconciler.api.config import Configuration, GitRepo, Ref
from reconciler.api.errors import UsageError
from reconciler.config.current import Role
from reconciler.config.inputs import Inputs
from reconciler.controllers.manager import running
from reconciler.preview.selection import suggestion
from reconciler.preview.working_copies import foreign_checkout
from reconciler.sources import urls
from reconciler.sources.git.checkout import Checkout


@dataclass(frozen=True, slots=True, kw_only=True)
class Subject:
    """The repository whose two revisions a plan compares."""

    address: str  # A URL, or a path in a checkout.
    is_given: bool = True  # It holds the SOURCE or the configuration, which is then read at both revisions.
    repos: frozenset[Ref] = frozenset()  # If there are any, the plan covers only these GitRepos.
    is_named: bool = False  # They get the two revisions, whichever branch or revision they follow.
    ignore: tuple[Path, ...] = ()  # These folders are in its working tree, but no part of it.

    def narrow(self, config: Configuration) -> Configuration:
        if not self.repos:
            return config
        return replace(config, repos={ref: repo for ref, repo in config.repos.items() if ref in self.repos})


async def find_subject(inputs: Inputs, base: str, repo_name: str) -> Subject:
    """Returns the subject. `repo_name` is the value of `--repo`. Raises UsageError if several could be meant."""
    if not inputs.config:
        if repo_name:
            raise UsageError("--repo goes with --config; a SOURCE is the only repository")
        return Subject(address=inputs.source)
    given = Subject(address=inputs.config)
    home = Checkout.around(inputs.config)
    here = Checkout.around(".")
    has_revisions = home is not None or urls.is_url(inputs.config)
    is_at_home = here and (here == home or (urls.is_url(inputs.config) and here.is_clone_of(inputs.config)))
    if is_at_home and not repo_name:
        return given
    try:
        repos = await _declared(inputs)
    except UsageError:
        if has_revisions and not repo_name:
            return given  # The plan reports the mistake, if its head has it too.
        raise
    if repo_name:
        repos = _named(repos, repo_name)
    beside = [repo for repo in repos if _is_beside(repo, inputs.config, home)]
    cloned = [repo for repo in repos if here and repo not in beside and _is_in(repo, here)]
    if here and cloned:
        return Subject(
            address=str(here.root),
            is_given=False,
            repos=_refs(cloned),
            is_named=bool(repo_name) or len(repos) == 1,
            ignore=foreign_checkout(inputs.config, here),
        )
    if repo_name and beside:
        return replace(given, repos=_refs(beside), is_named=True)
    if not repo_name and has_revisions and (beside or home is None or _has(home, base)):
        return given
    if not repo_name and len(repos) != 1:
        lack = f"has no revision {base!r}" if home else "is in no Git checkout"
        names = ", ".join(sorted(repo.name for repo in repos)[:10])
        remedy = f"name the GitRepo that is meant with --repo, such as {names}" if repos else "add a GitRepo"
        raise UsageError(f"the configuration {lack}; {remedy}")
    return Subject(address=repos[0].spec.repo, is_given=False, repos=_refs(repos), is_named=True)


async def _declared(inputs: Inputs) -> list[GitRepo]:
    role = Role(contacts_clusters=False, writes=False, follows_repos=False)
    async with running(replace(inputs, clusters=()), role, lambda stores: ()) as (stores, _):
        return list(stores.config.documents.repos.values())


def _named(repos: Collection[GitRepo], name: str) -> list[GitRepo]:
    found = [repo for repo in repos if name in (repo.name, "/".join(repo.ref))]
    if not found:
        remedy = suggestion(name, {repo.name for repo in repos}, "GitRepo")
        raise UsageError(f"there is no GitRepo named {name}; {remedy}")
    if len({urls.normalise(repo.spec.repo) for repo in found}) > 1:
        choices = " or ".join(sorted("/".join(repo.ref) for repo in found))
        raise UsageError(f"several workspaces have a GitRepo {name}; write --repo {choices}")
    return found


def _is_beside(repo: GitRepo, config: str, home: Checkout | None) -> bool:
    """Returns whether the GitRepo's files are in the same repository as the configuration."""
    if urls.is_url(config):
        return urls.normalise(config) == urls.normalise(repo.spec.repo)
    return home is not None and _is_in(repo, home)


def _is_in(repo: GitRepo, checkout: Checkout) -> bool:
    return Checkout.around(repo.spec.repo) == checkout or checkout.is_clone_of(repo.spec.repo)


def _has(checkout: Checkout, revision: str) -> bool:
    with contextlib.suppress(UsageError):
        return bool(checkout.commit(revision))
    return False


def _refs(repos: Collection[GitRepo]) -> frozenset[Ref]:
    return frozenset(repo.ref for repo in repos)
