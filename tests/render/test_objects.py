import pytest

from reconciler.api.annotations import read_hook
from reconciler.api.errors import InputError
from reconciler.render.objects import read_objects

HEAD = "apiVersion: v1\nkind: ConfigMap\n"


@pytest.mark.parametrize(
    "text",
    [
        "# nothing\n---\n",
        "name: CI\non: [push]\njobs: {}",
        "kind: pipeline\nname: drone\nsteps: []",
        "replicas: 2\nmetadata: {labels: {}}",
        "apiVersion: 1\ndatasources: []",
        "- {op: remove, path: /spec}",
        "apiVersion: skaffold/v4beta1\nkind: Config",
        HEAD + "metadata: {name: a, annotations: {config.kubernetes.io/local-config: 'true'}}",
    ],
)
def test_other_yaml_is_passed_over(text):
    assert read_objects(text.encode(), "a.yaml") == []


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("kind: ConfigMap\nmetadata: {name: a}", "no apiVersion"),
        ("apiversion: v1\nkind: ConfigMap", "no apiVersion"),
        ("piVersion: v1\nKind: ConfigMap", "no apiVersion"),
        ("metadata: {name: a}\nspec: {}", "no apiVersion"),
        ("apiVersion: v1\nmetadata: {name: a}", "no kind"),
        (HEAD + "metadata: {}", "no metadata.name"),
        (HEAD + "metadata: {name: 5}", "should be text"),
        (HEAD + "metadata: {generateName: a-}", "replace generateName"),
        ("apiVersion: v1\nkind: List\nitems: [{metadata: {name: a}}]", "no kind"),
        ("apiVersion: v1\nkind: List\nitems: [1]", "no apiVersion"),
        ("- {apiVersion: v1, kind: ConfigMap}", "bare list"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 3\n", "LFS"),
        ("../shared/map.yaml", "plain text"),
        ("404: Not Found", "failed download"),
        ("apiVersion: kustomize.config.k8s.io/v1beta1\nkind: Kustomization", "kustomization.yaml"),
    ],
)
def test_a_damaged_manifest_is_an_error(text, problem):
    with pytest.raises(InputError, match=rf"a\.yaml:\d+: .*{problem}"):
        read_objects(text.encode(), "a.yaml")


def test_lists_are_expanded_and_their_items_keep_their_lines():
    text = "apiVersion: v1\nkind: ConfigMapList\nitems:\n- metadata: {name: a}\n- metadata: {name: b}\n"
    text += "---\napiVersion: v1\nkind: List\nitems:\n---\napiVersion: v1\nkind: List\n"
    found = read_objects(text.encode(), "a.yaml")
    assert [(d.value["kind"], d.value["metadata"]["name"], d.line) for d in found] == [
        ("ConfigMap", "a", 4),
        ("ConfigMap", "b", 5),
    ]


@pytest.mark.parametrize(
    "annotations",
    [
        "{helm.sh/hook: pre-upgrade, helm.sh/hook-delete-policy: hook-succeeded}",
        "{argocd.argoproj.io/hook: PreSync, argocd.argoproj.io/hook-delete-policy: HookSucceeded}",
    ],
)
def test_a_hook_with_generate_name_gets_a_steady_name_and_can_run_again(annotations):
    text = f"{HEAD}metadata: {{generateName: seed-, annotations: {annotations}}}\n"
    found = read_objects(f"{text}---\n{text}---\n{text}data: {{a: b}}".encode(), "a.yaml")
    first, same, other = (document.value["metadata"] for document in found)
    assert first["name"] == same["name"] != other["name"]
    assert first["name"][:-5] == "seed-"
    assert read_hook(first).delete_before and read_hook(first).delete_on_success
