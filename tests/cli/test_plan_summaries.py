"""A big plan can be read: CRDs are summed up, and the Markdown leads with what matters."""

import copy
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.cli.plan_brief import image_changes
from reconciler.preview.crd_summary import summarise
from tests.support import objects as o
from tests.support.repo import write_files


def crd(properties, *, versions=("v1",), required=()):
    made = o.crd(versions=versions)
    spec = {"type": "object", "properties": properties, "required": list(required)}
    for version in made["spec"]["versions"]:
        version["schema"]["openAPIV3Schema"] = {"type": "object", "properties": {"spec": copy.deepcopy(spec)}}
    return made


def release(version, definition, *more):
    labels = {"helm.sh/chart": f"shop-{version}"}
    dashboard = "\n".join(f"panel {number} of {version}" for number in range(500))
    web = o.deployment("web", image=f"example.org/web:{version}", labels=labels)
    web["spec"]["template"]["metadata"]["labels"] |= labels
    maps = [o.config_map(f"map-{number}", labels=labels) for number in range(40)]
    return {"all.yaml": [*maps, o.config_map("board", labels=labels, json=dashboard), web, definition, *more]}


def test_an_upgrade_is_summed_up_and_json_keeps_everything(cli, repo):
    def described(text):
        return {f"field{number}": {"type": "string", "description": text} for number in range(300)}

    old = described("old words") | {"legacy": {"type": "string"}, "port": {"type": "string"}}
    new = described("new words") | {"size": {"type": "integer"}, "port": {"type": "integer"}}
    repo.commit(release(1, crd(old, versions=("v1beta1", "v1", "v1alpha1")), o.service("gone")))
    upgraded = crd(new, versions=("v1", "v1beta1", "v2"), required=["size"])
    upgraded["spec"]["versions"][1]["served"] = False
    write_files(repo.path, release(2, upgraded, o.config_map("rules", text="rule\n" * 900)))

    text, as_json, comment = (
        cli("plan", repo.path, "--base", "HEAD", "-o", form).stdout for form in ("text", "json", "markdown")
    )

    for line in (
        "version removed: v1alpha1",
        "version no longer served: v1beta1",
        "version added: v2",
        "stored version: v1beta1 -> v1",
        "v1: 1 field removed: spec.legacy",
        "v1: 1 field newly required: spec.size",
        "v1: 1 field changed in type: spec.port (string -> integer)",
        "v1: 1 field added: spec.size",
        "v1: 300 descriptions changed",
    ):
        assert line in text and line in comment
    assert "new words" in as_json and "new words" not in text + comment
    assert "panel 7 of 2" in text and "panel 7" not in comment
    assert (
        comment.index("delete Service")
        < comment.index("web:1 -> example.org/web:2")
        < comment.index("# bundle")
    )
    assert comment.count("helm.sh/chart") == 1 and "Pod templates of Deployment default/web" in comment
    assert "data.json: 500 lines added and 500 removed" in comment
    assert "create ConfigMap default/rules (9" in comment
    assert len(comment.splitlines()) < 70
    assert len(json.loads(as_json)["bundles"][0]["groups"][0]["changes"]) == 45


def test_images_are_found_in_replaced_lists_and_in_an_operators_flags():
    def pods(version, *more):
        arguments = [
            "--log=debug",
            f"--reloader=example.org/reloader:{version}",
            "--docs=https://example.org/a:1",
        ]
        return [{"image": f"web:{version}", "args": arguments}, {"image": "same:1"}, *more]

    fields = [
        {"path": "spec.containers", "before": pods(1), "after": pods(2, {"image": "proxy:1"})},
        {"path": "spec.image", "before": "(hidden)", "after": "(hidden)"},
    ]
    assert sorted(image_changes({"kind": "Pod", "action": "update", "fields": fields})) == [
        ("", "proxy:1"),
        ("example.org/reloader:1", "example.org/reloader:2"),
        ("web:1", "web:2"),
    ]


keywords = st.sampled_from(
    ["properties", "items", "additionalProperties", "required", "type", "description", "a"]
)
schemas = st.recursive(
    st.sampled_from(["a", "object", True, 1]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keywords, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(schemas, schemas)
def test_any_two_schemas_are_summed_up_and_adding_mirrors_removing(one, other):
    def changes(old, new):
        versions = summarise(crd({"x": old}), crd({"x": new}))["versions"]
        return versions.get("v1", {"added": [], "removed": [], "retyped": []})

    forth, back = changes(one, other), changes(other, one)
    assert (forth["added"], forth["removed"]) == (back["removed"], back["added"])
    assert len(forth["retyped"]) == len(back["retyped"])
    assert not any(changes(one, one).values())
