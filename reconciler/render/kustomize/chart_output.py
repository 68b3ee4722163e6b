"""Hands a chart's output to kustomize, and finds the chart's objects again in what kustomize prints.

The output stays as helm printed it, because kustomize types some scalars differently from kubectl. It lies in a
folder of its own, whose kustomization adds two annotations: kustomize's own mark for a chart's objects, which
keeps `namespace` from moving them, and our number for the chart.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from reconciler.api.data import Object
from reconciler.api.kinds import BUILT_IN_GROUPS, CLUSTER_SCOPED, group_of
from reconciler.api.yaml_reader import Document
from reconciler.api.yaml_writer import write_documents
from reconciler.render.folders import KUSTOMIZATION_FILES
from reconciler.render.kustomize.chart_entries import ChartEntry
from reconciler.render.kustomize.stage import COPY_MARK, ChartUse, Input

_OUTPUT = "output.yaml"
_FROM_HELM = "internal.config.kubernetes.io/helm-generated"
_NUMBER = "internal.config.kubernetes.io/chart-number"  # A JSON Patch leaves this prefix alone.

# `buildMetadata` asks for these two.
_ORIGIN = "config.kubernetes.io/origin"
_TRANSFORMATIONS = "alpha.config.kubernetes.io/transformations"
_OUR_TRANSFORMATION = re.compile(r"- configuredIn: .*\.staged/chart-\d+/.*\n(  .*\n)*")
_COPY = re.compile(re.escape(COPY_MARK) + r"\d+")


def wrappers(uses: Sequence[ChartUse]) -> dict[str, bytes]:
    """Returns the kustomizations that mark the charts' output, by their paths in the scratch folder."""
    return {f"{use.folder}/{KUSTOMIZATION_FILES[0]}": _wrapper(number) for number, use in enumerate(uses)}


def _wrapper(number: int) -> bytes:
    marking = {
        "apiVersion": "builtin",
        "kind": "AnnotationsTransformer",
        "metadata": {"name": "chart"},
        "annotations": {_FROM_HELM: "true", _NUMBER: str(number)},
        "fieldSpecs": [{"path": "metadata/annotations", "create": True}],
    }
    return write_documents([{"resources": [_OUTPUT], "transformers": [write_documents([marking])]}]).encode()


def as_inputs(uses: Sequence[ChartUse], outputs: Sequence[bytes]) -> dict[str, Input]:
    return {
        f"{use.folder}/{_OUTPUT}": Input(
            f"the output of chart {use.entry.settings.name}",
            output,
            "resource",
            encrypted=bool(use.encrypted),
        )
        for use, output in zip(uses, outputs, strict=True)
    }


def without_marks(objects: Sequence[Document], uses: Sequence[ChartUse], directory: str) -> list[Document]:
    """Removes the traces of staging from kustomize's output, and places each chart's objects at its entry."""
    entries = {str(number): (use.entry, use.entry.line) for number, use in enumerate(uses)}
    cleaned = []
    for document in objects:
        metadata = document.value["metadata"]
        annotations = metadata.get("annotations")
        if isinstance(annotations, dict):
            if found := entries.get(str(annotations.pop(_NUMBER, ""))):
                entry, line = found
                document = replace(document, path=entry.document.path, line=line)
                if _ORIGIN in annotations:
                    annotations[_ORIGIN] = _origin(entry, directory)
            annotations.pop(_FROM_HELM, None)  # Before 5.8, kustomize does not know it and leaves it in.
            _correct_build_metadata(annotations)
            if not annotations:
                del metadata["annotations"]
        cleaned.append(document)
    return cleaned


def _origin(entry: ChartEntry, directory: str) -> str:
    path = posixpath.relpath(f"/{entry.document.path}", f"/{directory}")
    name = f"  name: {entry.generator_name}\n" if entry.generator_name else ""
    return f"configuredIn: {path}\nconfiguredBy:\n  apiVersion: builtin\n  kind: HelmChartInflationGenerator\n{name}"


def _correct_build_metadata(annotations: Object) -> None:
    for key in (_ORIGIN, _TRANSFORMATIONS):
        if isinstance(text := annotations.get(key), str):
            annotations[key] = _COPY.sub("", _OUR_TRANSFORMATION.sub("", text))
            if not annotations[key]:
                del annotations[key]


def namespace_warnings(objects: Sequence[Document], uses: Sequence[ChartUse], default: str) -> Iterator[str]:
    """Warns of each chart that leaves out an object's namespace, since the object then misses the release's."""
    homeless = {(each.path, each.line): each.value for each in objects if _lacks_namespace(each.value)}
    for entry in (use.entry for use in uses):
        obj = homeless.get((entry.document.path, entry.line))
        if obj and entry.namespace not in ("", default):
            problem = (
                f"the chart gives {obj['kind']} {obj['metadata']['name']} no namespace and kustomize adds none, "
                f"so it goes to {default} and not to {entry.namespace}"
            )
            remedy = (
                f"set `defaultNamespace: {entry.namespace}` in fleet.yaml, or add the namespace with a patch"
            )
            yield str(entry.document.error(entry.at, problem, remedy=remedy))


def _lacks_namespace(obj: Object) -> bool:
    group = group_of(obj["apiVersion"])
    is_namespaced = group in BUILT_IN_GROUPS and (group, obj["kind"]) not in CLUSTER_SCOPED
    return is_namespaced and not obj["metadata"].get("namespace")
