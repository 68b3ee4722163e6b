"""Which objects of a chart's `crds/` a release gets."""

import json

from reconciler.api.release import Settings
from reconciler.render.job import Rendered
from reconciler.render.objects import read_objects
from reconciler.render.release import finish
from tests.support import objects as o


def finished(crds, templates=(), mode="Update"):
    def documents(objects, folder):
        files = ((json.dumps(obj).encode(), f"{folder}/{n}.yaml") for n, obj in enumerate(objects))
        return [document for file in files for document in read_objects(*file)]

    rendered = Rendered(objects=documents(templates, "templates"), chart_crds=documents(crds, "crds"))
    return finish(rendered, (), Settings(crds=mode), "fleet.yaml")


def test_the_last_of_several_versions_counts_and_only_a_difference_is_a_warning():
    last = o.crd(labels={"from": "last"})
    release, [warning] = finished([o.crd(), o.crd(), last])
    assert [m.parse()["metadata"]["labels"] for m in release.manifests] == [{"from": "last"}]
    assert warning.startswith("crds/1.yaml:1: ") and "crds/2.yaml" in warning


def test_a_files_annotations_cannot_make_it_a_hook_or_have_it_deleted():
    annotations = {"helm.sh/hook": "pre-install", "reconciler.gitops/deletion-strategy": "foreground"}
    [manifest] = finished([o.crd(annotations=annotations)])[0].manifests
    assert manifest.is_updated_chart_crd and manifest.policy.keep


def test_a_skipped_crd_still_tells_the_scope_of_its_kind():
    release, _ = finished([o.crd(scope="Cluster")], [o.manifest("example.com/v1", "Widget", "a")], "Skip")
    assert [str(manifest.key) for manifest in release.manifests] == ["Widget a"]
