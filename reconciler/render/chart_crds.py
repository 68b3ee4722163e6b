"""Chooses and annotates the objects of a chart's `crds/`, as `helm.crds` asks. `apply.chart_crds` acts on that."""

from collections.abc import Container
from dataclasses import replace

from reconciler.api.annotations import CHART_CRD, PREFIX
from reconciler.api.data import Object, dig
from reconciler.api.errors import location
from reconciler.api.fleet import CrdMode
from reconciler.api.kinds import group_of
from reconciler.api.release import Manifest, Release, make_release
from reconciler.api.yaml_reader import Document
from reconciler.render.job import Rendered

_NEVER_DELETED = {PREFIX + "deletion-strategy": "orphan"}
_NEVER_UPDATED = {PREFIX + "disable-updates": "true"}


def to_apply(rendered: Rendered, mode: CrdMode, warnings: list[str]) -> list[Document]:
    """Returns the objects of `crds/` that belong in the release, and adds to `warnings`.

    Subcharts often ship the same CRD. Helm applies one after the other, so the last counts.
    """
    if mode == "Skip" or not rendered.chart_crds:
        return []
    chosen: dict[object, Document] = {}
    for document in rendered.chart_crds:
        earlier = chosen.get(_identity(document))
        if earlier and earlier.value != document.value:
            warnings.append(_overridden(earlier, document))
        chosen[_identity(document)] = document
    for document in rendered.objects:
        if earlier := chosen.pop(_identity(document), None):
            warnings.append(_overridden(earlier, document))
    return [replace(document, value=_annotated(document.value, mode)) for document in chosen.values()]


def _identity(document: Document) -> tuple[str, ...]:
    obj = document.value
    namespace = str(dig(obj, "metadata", "namespace") or "")
    return group_of(obj["apiVersion"]), obj["kind"], namespace, obj["metadata"]["name"]


def _overridden(earlier: Document, later: Document) -> str:
    name = f"{earlier.value['kind']} {earlier.value['metadata']['name']}"
    problem = f"{name} gives way to another version of it at {location(later.path, later.line)}"
    return str(earlier.error((), problem, remedy="remove one of the two"))


def _annotated(obj: Object, mode: CrdMode) -> Object:
    given = obj["metadata"].get("annotations") or {}
    if not isinstance(given, dict):
        return obj  # The checks that follow refuse it.
    rules = {CHART_CRD: "true"} | _NEVER_DELETED | (_NEVER_UPDATED if mode == "Create" else {})
    return obj | {"metadata": obj["metadata"] | {"annotations": given | rules}}


def has_former_annotations(manifest: Manifest) -> bool:
    """Returns whether a manifest is annotated as `crds/` were before `helm.crds`. A template may be so too."""
    policy = manifest.policy
    return policy.disable_updates and policy.deletion_strategy == "orphan" and not policy.chart_crd


def brought_up_to_date(release: Release, in_crds_folder: Container[tuple[str, str]]) -> Release:
    """Returns a release from before `helm.crds` as it would be rendered now, without rendering it again.

    `in_crds_folder` has the kind and name of each object that the chart ships there.
    """
    mode = release.settings.crds
    objects = []
    for manifest in (*release.manifests, *release.hooks):
        obj = manifest.parse()
        if not (
            has_former_annotations(manifest) and (manifest.key.kind, manifest.key.name) in in_crds_folder
        ):
            objects.append(obj)
        elif mode != "Skip":
            obj["metadata"]["annotations"].pop(PREFIX + "disable-updates", None)
            objects.append(_annotated(obj, mode))
    return make_release(objects, release.settings)
