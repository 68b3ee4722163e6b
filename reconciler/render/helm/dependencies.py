"""Finds a chart, and fills in the dependencies that its `charts/` folder lacks."""

import asyncio
import posixpath
from collections.abc import Mapping

from reconciler.api.errors import InputError, ReconcilerError
from reconciler.api.tree import Tree
from reconciler.render.helm.package import Allowance, Dependency, Package, read_package
from reconciler.sources.charts.fetcher import ChartFetcher
from reconciler.sources.charts.files import Folder, files_in
from reconciler.sources.charts.logins import Keyring
from reconciler.sources.charts.reference import Reference, parse_dependency
from reconciler.sources.semver import newest


class Assembler:
    """Puts one chart together, noting what that took."""

    def __init__(self, fetcher: ChartFetcher, keyring: Keyring, tree: Tree) -> None:
        self._fetcher, self._keyring, self._tree = fetcher, keyring, tree
        self._allowance = Allowance()
        self.floating = False
        self.reads: set[str] = set()

    async def read(
        self, files: Mapping[str, bytes], path: str, home: Folder | None, depth: int = 0
    ) -> Package:
        return await asyncio.to_thread(read_package, files, path, home, self._allowance, depth)

    async def fetch(self, reference: Reference, into: str, depth: int = 0) -> Package:
        fetched = await self._fetcher.fetch(reference, self._keyring)
        self.floating |= not reference.pinned
        return await self.read(fetched.files, posixpath.join(into, reference.label), fetched.home, depth)

    async def complete(self, package: Package, depth: int = 0) -> None:
        vendored = {subchart.name for subchart in package.subcharts}
        for dependency in package.dependencies:
            if dependency.name in vendored:
                continue
            subchart = await self._obtain(package, dependency, depth + 1)
            # Aliases name one chart several times.
            if all((s.name, s.version) != (subchart.name, subchart.version) for s in package.subcharts):
                package.subcharts.append(subchart)
        for subchart in package.subcharts:
            if subchart.home:  # A packaged chart holds all that its author meant it to.
                await self.complete(subchart, depth + 1)

    async def _obtain(self, parent: Package, dependency: Dependency, depth: int) -> Package:
        path = posixpath.join(parent.path, "Chart.yaml")
        if not dependency.repository.startswith("file://"):
            version = await asyncio.to_thread(_locked_version, parent, dependency)
            reference = parse_dependency(dependency.name, dependency.repository, version, path)
            return await self.fetch(reference, posixpath.join(parent.path, "charts"), depth)
        relative = dependency.repository.removeprefix("file://")
        if parent.home is None or relative.startswith("/"):
            problem = f"dependency {dependency.name} lies outside the repository or archive"
            raise InputError(path, None, problem, remedy="use a relative path, or put the chart in charts/")
        folder = Folder(parent.home.tree, posixpath.normpath(posixpath.join(parent.home.path, relative)))
        files = await asyncio.to_thread(files_in, folder)
        if "Chart.yaml" not in files:
            problem = f"dependency {dependency.name} is not at {folder.path}"
            raise InputError(path, None, problem, remedy="correct its repository")
        if folder.tree is self._tree:
            self.reads.add(folder.path)
        return await self.read(
            files, posixpath.normpath(posixpath.join(parent.path, relative)), folder, depth
        )


def _locked_version(parent: Package, dependency: Dependency) -> str:
    """The version in Chart.lock, unless Chart.yaml has since been edited to rule it out."""
    locked = [
        entry.version
        for entry in parent.locked
        if (entry.name, entry.repository.rstrip("/")) == (dependency.name, dependency.repository.rstrip("/"))
    ]
    try:
        return (newest(locked, dependency.version) if locked else None) or dependency.version
    except ReconcilerError:
        return dependency.version  # Fetching explains what is wrong with it.
