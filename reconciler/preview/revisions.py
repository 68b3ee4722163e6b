"""Stands in for the pipeline's sources, so that it sees first the base revision and then the head."""

import contextlib
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from reconciler.api.config import GitRepo
from reconciler.api.data import digest
from reconciler.api.errors import UsageError
from reconciler.api.tree import Objects, Snapshot, Tree, TreeEntry
from reconciler.sources import urls
from reconciler.sources.git.checkout import Checkout
from reconciler.sources.source import Secrets, Source, open_source

Opener = Callable[[GitRepo], Source]


class BaseAndHead:
    def __init__(self, subject: str, base: str, head: str) -> None:
        """`subject` is the SOURCE or the configuration. An empty `head` means the subject as it is now."""
        self.at_head = False
        self.passed_over: set[str] = set()  # GitRepos that follow another branch or a pinned revision.
        self._revisions = base, head
        self.branch = ""  # The one that the change is for, if that is known.
        self._subject: tuple[GitRepo, Opener] | None = None
        self._snapshots: dict[object, Snapshot] = {}
        self._checkout, self._addresses = _checkout_of(subject), {urls.normalise(subject)}
        if checkout := self._checkout:
            self._revisions = checkout.commit(base), head and checkout.commit(head)
            self.branch, self._addresses = checkout.branch(base), checkout.addresses()
        elif re.search(r"[~^]|@\{", f"{base} {head}"):
            raise UsageError(
                "a remote has only branches, tags and full commit ids; name one, or use a checkout"
            )
        self._on_disk = not urls.is_url(subject)

    def open(
        self, repo: GitRepo, secrets: Callable[[], Secrets], cache_dir: Path, ignore: Sequence[Path] = ()
    ) -> Source:
        """Like `open_source`. The pipeline opens the subject first."""
        opener = partial(open_source, secrets=secrets, cache_dir=cache_dir, ignore=ignore)
        spec, is_subject = repo.spec, self._subject is None
        self._subject = self._subject or (repo, opener)
        if is_subject:
            self.branch = spec.branch or self.branch
        if not urls.is_url(spec.repo):
            opener(repo)  # Refuses what a folder cannot have, such as a branch.
            if self._checkout and (path := self._checkout.within(spec.repo)) is not None:
                return _StandIn(partial(self._folder, repo, opener, path))
        elif is_subject or urls.normalise(spec.repo) in self._addresses:
            other_branch = spec.branch and self.branch not in ("", spec.branch)
            if is_subject or not (spec.revision or other_branch):
                return _StandIn(self._whole)
            self.passed_over.add(repo.name)
        return _StandIn(partial(self._read, repo, opener))

    async def commit(self) -> str:
        """Of the side that is being shown. Empty for the working tree."""
        return (await self._whole()).commit if self._revisions[self.at_head] or not self._on_disk else ""

    async def lacks(self, address: str) -> bool:
        """Whether the base has nothing at that place in the checkout."""
        path = self._checkout.within(address) if self._checkout and self._on_disk else None
        return path is not None and (await self._whole()).tree.resolve(path) is None

    async def _whole(self) -> Snapshot:
        assert self._subject
        (repo, opener), revision = self._subject, self._revisions[self.at_head]
        update: dict[str, object] = {"branch": "", "revision": revision} if revision else {}
        if self._checkout and self._on_disk:
            root = self._checkout.root
            update["repo"] = root.as_uri() if revision else str(root)
        return await self._read(repo.model_copy(update={"spec": repo.spec.model_copy(update=update)}), opener)

    async def _folder(self, repo: GitRepo, opener: Opener, path: str) -> Snapshot:
        if not self._revisions[self.at_head]:
            return await self._read(repo, opener)
        whole = await self._whole()
        return replace(whole, tree=_subtree(whole.tree, path, Path(repo.spec.repo).name))

    async def _read(self, repo: GitRepo, opener: Opener) -> Snapshot:
        """Once, so that a push between the two sides is not taken for a part of the change."""
        key = repo.ref, repo.spec.repo, repo.spec.branch, repo.spec.revision
        if key not in self._snapshots:
            source = opener(repo)
            try:
                self._snapshots.setdefault(key, await source.poll())
            finally:
                await source.close()
        return self._snapshots[key]


def working_tree_opener(config: str) -> Callable[..., Source]:
    """Where configuration is in a checkout, a GitRepo that follows the checkout's remote is read from disk."""
    with contextlib.suppress(UsageError):
        if config and not urls.is_url(config):
            revisions = BaseAndHead(config, "HEAD", "")
            revisions.at_head, revisions.branch = True, ""
            return revisions.open
    return open_source


def _checkout_of(subject: str) -> Checkout | None:
    if not urls.is_url(subject):
        return Checkout.holding(Path(subject).expanduser())
    address = urls.parse(subject)
    return Checkout.holding(Path(address.path)) if address.scheme == "file" else None


@dataclass(frozen=True, slots=True)
class _StandIn:
    read: Callable[[], Awaitable[Snapshot]]

    async def poll(self) -> Snapshot:
        return await self.read()

    async def watch(self, changed: Callable[[], None]) -> None:
        """A revision does not change."""

    async def close(self) -> None:
        """Nothing is open between polls."""


@dataclass(frozen=True, slots=True)
class _WithFolder:
    """Objects, and one more folder."""

    objects: Objects
    id: str
    entries: Mapping[str, TreeEntry]

    def listing(self, id: str) -> Mapping[str, TreeEntry]:
        return self.entries if id == self.id else self.objects.listing(id)

    def blob(self, id: str) -> bytes:
        return self.objects.blob(id)


def _subtree(tree: Tree, path: str, name: str) -> Tree:
    """What a plain folder would give for `path`: a single file stands alone in a folder."""
    found = tree.resolve(path)
    if found and found[1].kind == "dir":
        return Tree(tree.objects, found[1].id)
    id = digest(name, found and found[1].id)
    return Tree(_WithFolder(tree.objects, id, {name: found[1]} if found else {}), id)
