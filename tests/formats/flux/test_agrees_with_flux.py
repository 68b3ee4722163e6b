"""`render` against the real `flux build kustomization --dry-run --recursive`, on generated repositories."""

import random
import subprocess

import pytest

from reconciler.api.yaml_reader import read_documents
from reconciler.api.yaml_writer import write_documents
from tests.support import flux
from tests.support import objects as o
from tests.support.git_servers import program

TEXTS = ["${A}", "x-${B:=none}", "$${A}", "${A^^}-${B/b/c}", "${UNSET}.", "$A", "${N} items", "plain"]


def generated_repository(seed):
    """Returns files in which Kustomizations nest, and use each field that changes what is built."""
    rng = random.Random(seed)
    files = {
        "parts/extra/kustomization.yaml": {
            "apiVersion": "kustomize.config.k8s.io/v1alpha1",
            "kind": "Component",
            "configMapGenerator": [{"name": "extra", "literals": ["a=${A}"]}],
        }
    }

    def maybe(value):
        return value if rng.random() < 0.5 else None

    def add(name, depth):
        folder = f"apps/{name}"
        settings = o.config_map(name, name, data={f"key{n}": f"<{rng.choice(TEXTS)}>" for n in range(4)})
        if rng.random() < 0.2:
            settings["metadata"]["annotations"] = {"kustomize.toolkit.fluxcd.io/substitute": "disabled"}
        own = {"settings.yaml": settings, "sub/web.yml": o.deployment(name, name, replicas="${N:=2}")}
        children = [add(f"{name}{n}", depth + 1) for n in range(rng.randint(0, 2) if depth < 2 else 0)]
        if children:
            own["children.yaml"] = children
        if rng.random() < 0.5:
            images = [{"name": "nginx", "newName": "mirror/nginx", "newTag": "1"}]
            own["kustomization.yaml"] = {"resources": sorted(own), "images": images}
        files.update({f"{folder}/{path}": content for path, content in own.items()})
        files[f"{folder}/notes.txt"] = "Not a manifest."
        add_label = '[{"op": "add", "path": "/metadata/labels", "value": {"patched": "yes"}}]'
        for_children = kustomization_patch(nameSuffix="-inherited")
        spec = {
            "targetNamespace": None if children else maybe(f"to-{name}"),
            "namePrefix": None if children else maybe("pre-"),
            "components": None if children else maybe(["../../parts/extra"]),
            "images": maybe([{"name": "nginx", "newName": "other/nginx", "newTag": "2"}]),
            "commonMetadata": maybe({"labels": {"team": name}, "annotations": {"note": "common"}}),
            "patches": maybe([{"patch": add_label, "target": {"kind": "Deployment"}}, for_children]),
            "postBuild": maybe({"substitute": {"A": f"{name}-a", "B": "abb", "N": "3"}}),
        }
        if spec["components"]:
            spec["targetNamespace"] = f"to-{name}"
        return flux.kustomization(name, f"./{folder}", **{key: value for key, value in spec.items() if value})

    files[f"{flux.ENTRY}/apps.yaml"] = [add(name, 0) for name in "abc"]
    return files


def kustomization_patch(**spec):
    patch = o.manifest("kustomize.toolkit.fluxcd.io/v1", "Kustomization", "any", spec=spec)
    return {"patch": write_documents([patch]), "target": {"kind": "Kustomization"}}


def applied(text):
    """Returns the objects other than Flux's own, without the labels by which Flux claims them."""
    found = []
    for document in read_documents(text.encode(), "output"):
        obj = document.value
        labels = {k: v for k, v in obj["metadata"].pop("labels", {}).items() if "toolkit.fluxcd.io" not in k}
        if "fluxcd" not in obj["apiVersion"]:
            found.append(obj | {"labels": labels})
    return sorted(found, key=lambda obj: (obj["kind"], obj["metadata"]["namespace"], obj["metadata"]["name"]))


@pytest.mark.parametrize("seed", range(6))
def test_render_gives_the_objects_that_flux_builds(tools, cli, repo, tmp_path, seed):
    repo.commit(generated_repository(seed))
    entry = tmp_path / "entry.yaml"
    entry.write_text(write_documents([flux.kustomization("flux-system", flux.ENTRY)]))
    options = ["--path", flux.ENTRY, "--kustomization-file", entry, "--dry-run", "--recursive"]
    sources = ["--local-sources", "GitRepository/flux-system/flux-system=."]
    command = [program("flux", "flux"), "build", "kustomization", "flux-system", *options, *sources]
    theirs = subprocess.run(command, cwd=repo.path, capture_output=True, text=True)
    assert theirs.returncode == 0, theirs.stderr

    ours = cli("render", repo.url, *flux.SOURCE)
    assert ours.returncode == 0
    assert applied(ours.stdout) == applied(theirs.stdout)
    assert len(applied(ours.stdout)) >= 6
