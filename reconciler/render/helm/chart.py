"""Loads charts, and renders them with the real helm."""

import asyncio
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from reconciler.api.data import digest
from reconciler.api.fleet import Helm
from reconciler.api.tree import Tree
from reconciler.render.helm import portable
from reconciler.render.helm.command import run_helm
from reconciler.render.helm.dependencies import Assembler
from reconciler.render.helm.sealed import Chart, seal
from reconciler.render.job import Access, Context, Rendered
from reconciler.render.scratch import Scratch
from reconciler.runtime.single_flight import Shared
from reconciler.sources.charts.fetcher import ChartFetcher
from reconciler.sources.charts.files import Folder
from reconciler.sources.charts.logins import Keyring
from reconciler.sources.charts.reference import parse_reference

__all__ = ["Chart", "Charts"]

_SHARING_SECONDS = 60  # For a commit to reach every cluster of a large fleet.


class Charts:
    def __init__(self, state_dir: Path) -> None:
        self._scratch = Scratch(state_dir)
        self._fetcher = ChartFetcher(state_dir / "charts")
        self._renders: Shared[Rendered] = Shared(_SHARING_SECONDS)

    async def close(self) -> None:
        await self._renders.close()
        await self._fetcher.close()

    async def load(
        self, files: Mapping[str, bytes] | None, helm: Helm, *, tree: Tree, directory: str, access: Access
    ) -> Chart:
        """`files` are those of the chart in `directory`, or None if the bundle there names a remote one."""
        assembler = Assembler(self._fetcher, Keyring(access.repo, access.secrets, directory), tree)
        if files is None:
            package = await assembler.fetch(
                parse_reference(helm, posixpath.join(directory, "fleet.yaml")), directory
            )
        else:
            package = await assembler.read(files, directory, Folder(tree, directory))
        if not helm.disable_dependency_update:
            await assembler.complete(package)
        return await asyncio.to_thread(seal, package, floating=assembler.floating, reads=assembler.reads)

    async def template(self, chart: Chart, helm: Helm, context: Context) -> Rendered:
        if not (chart.portable and portable.are_portable(context.values)):
            return await self._run(chart, helm, context)
        cluster = context.cluster and (context.cluster.version, list(context.cluster.api_versions))
        options = helm.skip_schema_validation, context.release_name, context.values, context.upgrade
        anywhere = replace(context, namespace=portable.STAND_IN)
        key = digest(chart.digest, dict(chart.origins), options, cluster)
        rendered = await self._renders.get(key, lambda: self._run(chart, helm, anywhere))
        return await asyncio.to_thread(portable.placed, rendered, context.namespace)

    async def _run(self, chart: Chart, helm: Helm, context: Context) -> Rendered:
        files = await asyncio.to_thread(chart.files)
        async with self._scratch.folder({f"chart/{name}": data for name, data in files.items()}) as folder:
            return await run_helm(chart, helm, context, folder)
