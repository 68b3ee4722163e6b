"""Decides how a bundle is rendered, and collects its local chart. A path that is set must exist."""

import posixpath
import re
from dataclasses import dataclass, field

from reconciler.api.errors import InputError
from reconciler.api.fleet import Bundle, Options
from reconciler.api.placeholders import refuse_link_as_text, refuse_placeholder
from reconciler.render import raw, sops_files
from reconciler.render.folders import CHART_FILE, FLEET_FILES, KUSTOMIZATION_FILES, Budget, Folder, Walker
from reconciler.render.options_file import options_error, values_paths
from reconciler.render.reads import join

_REMOTE_CHART = re.compile(r"\w+::|[\w+]+://|[\w.-]+@[\w.-]+:|(github\.com|gitlab\.com|bitbucket\.org)/")


@dataclass(frozen=True, slots=True)
class ChartFiles:
    directory: str
    files: dict[str, bytes] | None = field(repr=False)  # None for a remote chart.


@dataclass(frozen=True, slots=True)
class Style:
    chart: ChartFiles | None
    kustomization: str | None  # Its folder.
    manifests: raw.Raw | None


def choose(walker: Walker, bundle: Bundle, options: Options) -> Style:
    root = walker.open(bundle.directory)
    if root is None:
        raise InputError(bundle.directory, None, "the bundle's folder is gone", remedy="restore it")
    chart, kustomization = (
        _chart(walker, root, bundle, options),
        _kustomization(walker, root, bundle, options),
    )
    if chart or kustomization is not None:
        if options.yaml.overlays:
            problem, remedy = "yaml.overlays has no effect on a chart or kustomization", "remove it"
            walker.warnings.append(str(options_error(bundle, problem, remedy=remedy)))
        return Style(chart, kustomization, None)
    manifests, templates = raw.split_templates(raw.gather(walker, root, bundle, options), walker, root)
    if templates:
        templates[CHART_FILE] = f"apiVersion: v2\nname: '{bundle.name}'\nversion: v0.0.0\n".encode()
    return Style(ChartFiles(root.path, templates) if templates else None, None, manifests)


def _kustomization(walker: Walker, root: Folder, bundle: Bundle, options: Options) -> str | None:
    named = options.kustomize.dir
    folder = walker.open(join(root.path, named)) if named else root
    if folder and folder.holds(*KUSTOMIZATION_FILES):
        return folder.path
    if named:
        problem = f"kustomize.dir is set, but {join(root.path, named) or '.'} has no kustomization.yaml"
        raise options_error(bundle, problem, remedy="add one, or correct the path")
    return None


def _chart(walker: Walker, root: Folder, bundle: Bundle, options: Options) -> ChartFiles | None:
    named = options.helm.chart.strip()
    path = join(root.path, named)
    if options.helm.repo or (_REMOTE_CHART.match(named) and walker.open(path) is None):
        return ChartFiles(root.path, None)
    folder = walker.open(path) if named else root
    if folder and folder.holds(CHART_FILE):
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
    left_out = values_paths(bundle) | {bundle.options_path, *(join(folder.path, n) for n in FLEET_FILES)}
    defaults = join(folder.path, "values.yaml")
    if defaults not in {join(bundle.directory, name) for name in bundle.spec.helm.values_files}:
        left_out.discard(defaults)  # That one customization lists it must not take it from the others.
    budget, files = Budget(), {}
    for path, id in walker.files(folder, skip=left_out):
        data = budget.spend(path, walker.reads.tree.objects.blob(id))
        refuse_link_as_text(data, path, walker.reads.tree)
        if path == defaults and sops_files.format_of(data, path):
            remedy = "list it under the top-level helm.valuesFiles"
            raise InputError(path, None, "a chart's own values are not decrypted", remedy=remedy)
        files[posixpath.relpath(f"/{path}", f"/{folder.path}")] = data
    return files
