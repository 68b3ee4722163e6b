"""Finds a bundle's chart, and reads its files if they are in the repository."""

import posixpath
import re
from dataclasses import dataclass, field

from reconciler.api.errors import InputError
from reconciler.api.fleet import Bundle, Options
from reconciler.api.tree import refuse_link_as_text, refuse_placeholder
from reconciler.render.folders import FLEET_FILES, ByteBudget, Folder, Walker, join
from reconciler.render.job import options_error, values_paths
from reconciler.render.sops import sops_format

_REMOTE_CHART = re.compile(r"\w+::|[\w+]+://|[\w.-]+@[\w.-]+:|(github\.com|gitlab\.com|bitbucket\.org)/")


@dataclass(frozen=True, slots=True)
class ChartFiles:
    directory: str
    files: dict[str, bytes] | None = field(repr=False)  # None for a remote chart.


def find_chart(walker: Walker, root: Folder, bundle: Bundle, options: Options) -> ChartFiles | None:
    named = options.helm.chart.strip()
    path = join(root.path, named)
    if options.helm.repo or (_REMOTE_CHART.match(named) and walker.open(path) is None):
        return ChartFiles(root.path, None)
    folder = walker.open(path) if named else root
    if folder and folder.is_chart:
        return ChartFiles(path, _chart_files(walker, folder, bundle))
    if not named:
        return None
    if (archive := walker.reads.read(path)) is not None:
        from reconciler.sources.charts.files import unpack_chart

        refuse_placeholder(archive, path)
        return ChartFiles(path, unpack_chart(archive, path))
    problem = f"helm.chart is set, but {path or '.'} has no Chart.yaml"
    raise options_error(bundle, problem, remedy="correct the path, or set helm.repo for a remote chart")


def _chart_files(walker: Walker, folder: Folder, bundle: Bundle) -> dict[str, bytes]:
    """Reads a local chart, without the bundle's options and values files."""
    left_out = values_paths(bundle) | {bundle.options_path, *(join(folder.path, n) for n in FLEET_FILES)}
    defaults = join(folder.path, "values.yaml")
    if defaults not in {join(bundle.directory, name) for name in bundle.spec.helm.values_files}:
        left_out.discard(defaults)  # If only a customization lists it, the other clusters still need it.
    budget = ByteBudget()
    files = {}
    for path, id in walker.files(folder, skip=left_out):
        data = budget.spend(path, walker.reads.tree.objects.blob(id))
        refuse_link_as_text(data, path, walker.reads.tree)
        if path == defaults and sops_format(data, path):
            remedy = "list it under the top-level helm.valuesFiles"
            raise InputError(path, None, "a chart's own values are not decrypted", remedy=remedy)
        files[posixpath.relpath(f"/{path}", f"/{folder.path}")] = data
    return files
