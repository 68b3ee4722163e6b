"""Finds files that still declare an object although they are no longer read.

A mistyped extension, a pattern in `.fleetignore` and a folder that has left the GitRepo's paths all make
objects vanish from a render. Nobody has removed those objects, so `plan.holds` holds them.
"""

import asyncio
import contextlib
import posixpath
import re
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Set

from reconciler.model import limits
from reconciler.model.data import dig, digest
from reconciler.model.errors import ReconcilerError
from reconciler.model.kinds import Key
from reconciler.model.ledger import Entry, Origin
from reconciler.model.quota import RepositoryQuota
from reconciler.model.tree import Entry as TreeEntry
from reconciler.model.tree import Tree
from reconciler.model.yaml_reader import read_documents
from reconciler.pipeline.revision import Revision, Variant
from reconciler.render.folders import CHART_FILE, KUSTOMIZATION_FILES
from reconciler.render.reads import join
from reconciler.render.recipe import Recipe
from reconciler.sources.charts.shared import Shared

Reasons = dict[Key, str]

_SHARING_SECONDS = 10  # For one commit to reach the clusters of a fleet.
_TEMPLATED_KIND = re.compile(rb"(?m)^kind: *[\"']?(\w+)")


class Leftovers:
    """Searches a tree once, however many clusters lose the same objects."""

    def __init__(self) -> None:
        self._searches: Shared[Reasons] = Shared(_SHARING_SECONDS)
        self._folders: Shared[dict[str, str]] = Shared(_SHARING_SECONDS)

    async def close(self) -> None:
        await self._searches.close()
        await self._folders.close()

    async def of_bundle(self, revision: Revision, variant: Variant, old: Origin, keys: Set[Key]) -> Reasons:
        """For the `keys` that a bundle which is still in Git no longer renders."""
        recipe, directory = variant.recipe, variant.bundle.directory
        assert recipe
        if old.style not in ("", "raw", recipe.style):
            reason = f"its folder was read by {old.style}, and is now read as {recipe.style}"
            return dict.fromkeys(keys, reason)
        if recipe.manifests or old.style == "raw":
            read = _paths_read(recipe)
            passed_over = _overlays_passed_over(revision.snapshot.tree, variant)
        elif recipe.chart:
            directory = join(recipe.chart.path, "templates")
            read = _paths_read(recipe)
            passed_over = set()
        else:
            return {}  # A kustomization names its files, so leaving one out is an edit.
        return await self._search(revision, directory, keys, read | passed_over, recipe.digest)

    async def of_departed(self, revision: Revision, entry: Entry) -> Reasons:
        """For a bundle that the scan no longer finds."""
        origin, tree = entry.origin, revision.snapshot.tree
        keys = entry.release.declared() if entry.release else set()
        if not origin.recipe:  # It never had a folder.
            return {}
        try:
            names = await asyncio.to_thread(tree.listing, origin.directory)
        except ReconcilerError:
            return dict.fromkeys(keys, f"its folder {origin.directory} cannot be read")
        if not names:
            moved_to = (await self._unread_folders(revision)).get(origin.folder)
            reason = f"its folder is still in the repository, as {moved_to}, but is no longer read"
            return dict.fromkeys(keys, reason) if moved_to else {}
        if origin.directory in _bundle_folders(revision):
            return {}  # Another bundle reads the folder now.
        if origin.style != "raw" and (name := next(filter(_starts_a_bundle, names), None)):
            path = join(origin.directory, name)
            return dict.fromkeys(keys, f"{path} is still in the repository, but is no longer read")
        return await self._search(revision, origin.directory, keys, frozenset(), "")

    async def _search(
        self, revision: Revision, directory: str, keys: Set[Key], skipped: Set[str], reader: str
    ) -> Reasons:
        tree = revision.snapshot.tree

        def search() -> Reasons:
            other_bundles = _bundle_folders(revision) - {directory}
            files = _walk(tree, directory, lambda path: path not in skipped and path not in other_bundles)
            with RepositoryQuota().for_bundle(directory, "scan"):
                return _declarations(tree, files, keys)

        key = digest(tree.id, directory, reader, sorted(each.id for each in keys))
        return await self._searches.get(key, lambda: asyncio.to_thread(search))

    async def _unread_folders(self, revision: Revision) -> Mapping[str, str]:
        """The path, by the id of its tree, of each folder that is no bundle."""
        tree, bundles = revision.snapshot.tree, _bundle_folders(revision)

        def index() -> dict[str, str]:
            everything = _walk(tree, "", lambda path: True)
            return {
                entry.id: path for path, entry in everything if entry.kind == "dir" and path not in bundles
            }

        return await self._folders.get(digest(tree.id, sorted(bundles)), lambda: asyncio.to_thread(index))


def _bundle_folders(revision: Revision) -> set[str]:
    failing = {failure.directory for failure in revision.scan.failures.values()}
    return failing | {bundle.directory for bundle in revision.scan.bundles.values()}


def _starts_a_bundle(name: str) -> bool:
    """It is also true of a mistyped `fleet.yaml`."""
    return name in (CHART_FILE, *KUSTOMIZATION_FILES) or name.lower().lstrip("._").startswith("fleet.")


def _paths_read(recipe: Recipe) -> set[str]:
    paths = set()
    if recipe.manifests:
        paths |= {file.path for stack in recipe.manifests.stacks.values() for file in stack}
    if recipe.chart:
        paths |= {recipe.chart.locate(name)[0] for name in recipe.chart.templates}
    return paths


def _overlays_passed_over(tree: Tree, variant: Variant) -> set[str]:
    """Overlays are there for other clusters, unless the bundle names one that does not exist."""
    overlays = join(variant.bundle.directory, "overlays")
    all_exist = all(tree.resolve(join(overlays, name)) for name in variant.options.yaml.overlays)
    return {overlays} if all_exist else set()


def _walk(tree: Tree, directory: str, wanted: Callable[[str], bool]) -> Iterator[tuple[str, TreeEntry]]:
    """Everything below a folder, hidden names too. It follows no link, and passes over what it cannot read."""
    folders, count = [directory], 0
    while folders and count < limits.BUNDLE_FILES:
        folder = folders.pop()
        with contextlib.suppress(ReconcilerError):
            for name, entry in tree.listing(folder).items():
                path = posixpath.join(folder, name)
                if not wanted(path):
                    continue
                count += 1
                yield path, entry
                if entry.kind == "dir":
                    folders.append(path)


def _declarations(tree: Tree, files: Iterator[tuple[str, TreeEntry]], keys: Collection[Key]) -> Reasons:
    kinds = {key.kind.encode() for key in keys}
    paths: dict[tuple[str, str | None], str] = {}  # By kind and name. A template's name is not known.
    budget = limits.BUNDLE_BYTES
    for path, entry in files:
        if entry.kind != "file" or budget < 0:
            continue
        with contextlib.suppress(ReconcilerError):
            data = tree.objects.blob(entry.id)
            budget -= len(data)
            paths.update(dict.fromkeys(_declared_in(path, data, kinds), path))
    return {
        key: f"{found} still declares it, but is no longer read"
        for key in keys
        if (found := paths.get((key.kind, key.name)) or paths.get((key.kind, None)))
    }


def _declared_in(path: str, data: bytes, kinds: Container[bytes]) -> Iterator[tuple[str, str | None]]:
    if b"{{" in data and "/templates/" in f"/{path}":
        if not posixpath.basename(path).startswith("_"):  # helm renders no object from a helper.
            yield from ((kind.decode(), None) for kind in _TEMPLATED_KIND.findall(data) if kind in kinds)
        return
    if b"kind" not in data.replace(b"\0", b""):  # UTF-16 text has a zero beside each letter.
        return
    for document in read_documents(data, path):
        items = dig(document.value, "items")
        for obj in items if isinstance(items, list) else [document.value]:
            yield str(dig(obj, "kind")), str(dig(obj, "metadata", "name"))
