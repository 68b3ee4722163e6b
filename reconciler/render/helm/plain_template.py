"""Runs `helm template` with no cluster and returns its text, for a caller that must pass on exactly that."""

import asyncio
from collections.abc import Sequence

from reconciler.api.data import Json
from reconciler.api.yaml_reader import read_documents
from reconciler.render.helm.chart import Chart
from reconciler.render.helm.command import explain_failure, read_output
from reconciler.render.helm.staging import CHART, staged_files
from reconciler.render.scratch import Scratch
from reconciler.runtime import programs


async def plain_template(
    chart: Chart, release_name: str, flags: Sequence[str], values_files: Sequence[bytes], scratch: Scratch
) -> bytes:
    """Renders a chart. With no `release_name`, helm chooses one. The values reach helm through named pipes."""
    files = await asyncio.to_thread(staged_files, chart, 1)
    values = {f"values/{index}.yaml": data for index, data in enumerate(values_files)}
    # After `--` nothing is a flag.
    positional = ["--", release_name, f"./{CHART}"] if release_name else ["--", f"./{CHART}"]
    arguments = ["template", *flags, *(f"--values={name}" for name in values), *positional]
    async with scratch.folder(files, secret=values) as folder:
        finished = await programs.run("helm", arguments, cwd=folder)
    if finished.status != 0:
        raise await asyncio.to_thread(lambda: explain_failure(finished.stderr, chart, _parsed(values_files)))
    # Reading the text refuses output that is past a limit, or in which one object overwrites another.
    await asyncio.to_thread(read_output, finished.stdout, chart, "")
    return finished.stdout


def _parsed(values_files: Sequence[bytes]) -> list[Json]:
    return [document.value for data in values_files for document in read_documents(data, "values")]
