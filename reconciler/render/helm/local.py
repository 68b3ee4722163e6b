"""Finds a bundle's chart, and reads its files if they are in the repository."""

import posixpath
import re
from dataclasses import dataclass, field

from reconciler.api.errors import InputError
from reconciler.api.fleet import Bundle, Options
from reconciler.api.tree import refuse_placeholder
from reconciler.render.folders import FLEET_FILES, Folder, Walker, join
from reconciler.render.job import blocks_of, options_error, values_paths
from reconciler.render.sops import sops_format

_DEFAULTS = "values.yaml"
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


def _chart_files(walker: Walker, root: Folder, bundle: Bundle) -> dict[str, bytes]:
    """Reads a local chart as helm does, but without the files that are the bundle's or in `.fleetignore`."""
    from reconciler.sources.charts import ignore

    tree = walker.reads.tree
    helmignore = b""
    if ignore.HELMIGNORE in walker.with_hidden(root).entries:
        walker.reads.resolve(join(root.path, ignore.HELMIGNORE))  # It may be a link, and ignore itself.
        helmignore = ignore.read_helmignore(tree, root.path)
    files = ignore.FolderFiles(helmignore, root.path)
    left_out = values_paths(bundle) | {bundle.options_path, *(join(root.path, n) for n in FLEET_FILES)}
    left_out.discard(join(root.path, _DEFAULTS))
    pending = [("", root)]
    while pending:
        above, folder = pending.pop()
        folder = walker.with_hidden(folder)
        for child, entry in sorted(folder.entries.items()):
            name = posixpath.join(above, child)
            path = posixpath.join(folder.path, child)
            if path in left_out or child == ".fleetignore":
                continue
            if not files.admits(name, is_folder=ignore.leads_to_folder(tree, path, entry)):
                continue
            with files.reading(name):
                found = walker.descend(folder, child)
                if isinstance(found, Folder):
                    pending.append((name, found))
                elif found:
                    files.read(name, tree, found.id)
    if _DEFAULTS in files and not _serves_as_defaults(files[_DEFAULTS], join(root.path, _DEFAULTS), bundle):
        del files[_DEFAULTS]
    return files


def _serves_as_defaults(data: bytes, path: str, bundle: Bundle) -> bool:
    """Returns whether helm gets the chart's own `values.yaml`, which `helm.valuesFiles` may list as well.

    If it does, the file stays in the chart, since a null removes only a default. The exception is a file that is
    not final as it stands, whose raw text would show through.
    """
    listed = path in {join(bundle.directory, name) for name in bundle.spec.helm.values_files}
    encrypted = sops_format(data, path) is not None
    if encrypted and not listed:
        remedy = "list it under the top-level helm.valuesFiles"
        raise InputError(path, None, "a chart's own values are not decrypted", remedy=remedy)
    templated = b"${" in data or any(block.helm.template_values for _, block in blocks_of(bundle.spec))
    return not (listed and (encrypted or templated))
