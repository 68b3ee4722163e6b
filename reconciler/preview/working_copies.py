"""Reads a GitRepo from a clone that is at hand, so that a preview shows what has not been pushed yet."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from reconciler.api.config import Configuration, GitRepo, Ref
from reconciler.sources import urls
from reconciler.sources.git.checkout import Checkout, lineage_of
from reconciler.sources.source import Secrets, Source, open_source

log = logging.getLogger(__name__)


class WorkingCopies:
    """Opens the sources of one configuration, the first of which is the configuration's own.

    The clones at hand are the one that holds the configuration and the one that the process runs in. A GitRepo
    that is pinned to a revision is always fetched. GitRepos that share a clone share its source.
    """

    def __init__(self, config: str) -> None:
        self.used: dict[Ref, Checkout] = {}
        self._checkouts = [each for each in (Checkout.around(config), Checkout.around(".")) if each]
        if urls.is_url(config):  # The user has asked for that repository's commits.
            self._checkouts = [each for each in self._checkouts if not each.is_clone_of(config)]
        self._config = config
        self._is_config_open = False
        self._passed_over: set[Ref] = set()
        self._sources: dict[Checkout, Source] = {}

    def choose_branch(self, config: Configuration) -> Configuration:
        """Passes over the GitRepos of other branches, where a clone's GitRepos follow several."""
        for checkout in self._checkouts:
            repos = [repo for repo in config.repos.values() if self._clone_of(repo) == checkout]
            default = checkout.default_branch()
            branches = {repo.ref: repo.spec.branch or default for repo in repos}
            followed = set(branches.values())
            if len(followed) > 1:
                current = lineage_of(checkout.root).branch
                meant = current if current in followed else default
                for ref in (ref for ref, branch in branches.items() if branch != meant):
                    log.info("GitRepo %s follows another branch, so it is fetched", ref[1])
                    self._passed_over.add(ref)
        return config

    def open(
        self, repo: GitRepo, secrets: Callable[[], Secrets], cache_dir: Path, ignore: Sequence[Path] = ()
    ) -> Source:
        """Takes the place of `open_source`."""
        source = open_source(repo, secrets, cache_dir, ignore)
        checkout = self._clone_of(repo) if self._is_config_open else None
        self._is_config_open = True
        if checkout is None:
            return source
        log.info("GitRepo %s is read from the working copy in %s", repo.name, checkout.root)
        self.used[repo.ref] = checkout
        if checkout not in self._sources:
            ignore = (*ignore, *foreign_checkout(self._config, checkout))
            self._sources[checkout] = open_source(
                read_from(str(checkout.root), repo), secrets, cache_dir, ignore
            )
        return self._sources[checkout]

    def _clone_of(self, repo: GitRepo) -> Checkout | None:
        if repo.spec.revision or repo.ref in self._passed_over or not urls.is_url(repo.spec.repo):
            return None
        return next((each for each in self._checkouts if each.is_clone_of(repo.spec.repo)), None)


def read_from(address: str, repo: GitRepo) -> GitRepo:
    """Returns the GitRepo with a place on this machine for its URL, and without what only its remote needs."""
    update = {"repo": address, "branch": "", "revision": "", "verify": None, "client_secret_name": ""}
    return repo.model_copy(update={"spec": repo.spec.model_copy(update=update)})


def foreign_checkout(config: str, clone: Checkout) -> tuple[Path, ...]:
    """Returns the configuration's checkout if it lies inside the clone without being part of it, as in CI."""
    own = Checkout.around(config)
    path = clone.within(str(own.root)) if own and own != clone else None
    return (own.root,) if own and path and not clone.tracks(path) else ()
