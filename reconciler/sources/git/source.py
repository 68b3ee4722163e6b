"""A configured Git remote as a Source."""

import asyncio
from collections.abc import Callable, Mapping
from pathlib import Path

from reconciler.api.config import GitRepo, SecretData
from reconciler.api.data import digest
from reconciler.api.errors import TransientError
from reconciler.api.tree import Lineage, Snapshot, Tree
from reconciler.sources import urls
from reconciler.sources.git import signatures
from reconciler.sources.git.credentials import credentials_of, named_secret
from reconciler.sources.git.mirror import Mirror
from reconciler.sources.git.objects import Commit, GitObjects
from reconciler.sources.git.revisions import Wanted
from reconciler.sources.git.submodules import Submodules


class GitSource:
    def __init__(
        self, repo: GitRepo, secrets: Callable[[], Mapping[str, SecretData]], cache_dir: Path
    ) -> None:
        self._repo, self._secrets = repo, secrets
        self._address = urls.parse(repo.spec.repo)
        self._mirror = Mirror(self._address, cache_dir, _owner(repo))
        self._submodules = Submodules(cache_dir, _owner(repo, "submodule"))
        self._polling = asyncio.Lock()
        self._verified: tuple[str, SecretData] | None = None
        self._last: tuple[object, Snapshot] | None = None

    async def poll(self) -> Snapshot:
        async with self._polling:
            secrets = self._secrets()
            credentials = credentials_of(self._repo, secrets)
            commit = await self._mirror.fetch(Wanted.by(self._repo), credentials)
            await self._verify(commit, secrets)
            objects = await self._submodules.join(self._address, commit, credentials)
            readable = {id for id, tree in objects.submodules.items() if isinstance(tree, str)}
            state = commit.id, set(objects.caches), readable, self._mirror.branch
            if self._last is None or self._last[0] != state:
                self._last = state, _snapshot(commit, objects, self._mirror.branch)
            return self._last[1]

    async def watch(self, changed: Callable[[], None]) -> None:
        """A remote tells of a push by webhook, or not at all."""

    async def close(self) -> None:
        await self._submodules.close()
        self._mirror.close()

    async def _verify(self, commit: Commit, secrets: Mapping[str, SecretData]) -> None:
        if self._repo.spec.verify is None:
            return
        trusted = dict(named_secret(secrets, self._repo.spec.verify.secret_name, "verify.secretName"))
        if self._verified != (commit.id, trusted):
            try:
                await signatures.verify(commit, trusted)
            except OSError as error:
                raise TransientError(f"cannot check the signature of {commit.id[:12]}: {error}") from None
            self._verified = commit.id, trusted


async def fetch_named(
    address: urls.Address, revision: str, repo: GitRepo, secrets: Mapping[str, SecretData], cache_dir: Path
) -> Snapshot:
    credentials = credentials_of(repo, secrets)
    mirror = Mirror(address, cache_dir, _owner(repo, "named", revision))
    submodules = Submodules(cache_dir, _owner(repo, "submodule of named"))
    try:
        commit = await mirror.fetch(Wanted(revision=revision.strip()), credentials.towards(address))
        return _snapshot(commit, await submodules.join(address, commit, credentials))
    finally:
        await submodules.close()
        mirror.close()


def _owner(repo: GitRepo, *purpose: str) -> str:
    return digest(repo.ref, urls.normalise(repo.spec.repo), purpose)


def _snapshot(commit: Commit, objects: GitObjects, branch: str = "") -> Snapshot:
    return Snapshot(Tree(objects, commit.tree), commit.id, commit.time, Lineage(branch=branch))
