import pytest

from reconciler.api.errors import InputError
from tests.support.objects import config_map, deployment, secret, service

CHART = "apiVersion: v2\nname: app\nversion: 1.0.0\n"
TEMPLATE = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: '{{ .Values.name }}'}\n"


def maps(*paths):
    return {path: config_map(path) for path in paths}


@pytest.fixture
def no_programs(monkeypatch):
    monkeypatch.setattr("reconciler.runtime.programs.find", lambda name: pytest.fail(f"{name} was wanted"))


def test_which_files_are_manifests(shop, no_programs):
    used = ["a.yaml", "deep/B.YML", "templates/plain.yaml", "deep/overlays/c.yaml"]
    unused = [".hidden.yaml", ".d/a.yaml", "a.txt", "overlays/x/a.yaml", "nested/a.yaml", "values.yaml"]
    files = maps(*used, *unused) | {
        "nested/fleet.yaml": "",
        "fleet.yaml": "helm: {valuesFiles: [values.yaml]}",
    }
    assert set(shop.objects(files)) == set(used)


def test_fleetignore_matches_names_within_its_own_subtree(shop):
    kept = ["app2/a.yaml", "app/keep/b.yaml", "app/slash/c.yaml"]
    dropped = ["app/a.yaml", "app/x/a.yaml", "app/x/tmp/b.yaml", "app/*.yaml"]
    rules = "# note\n\na.y?ml  \ntmp/*\nslash/c.yaml\n\\*.yaml\n"
    rendered = shop.render(maps(*kept, *dropped) | {"app/.fleetignore": rules})
    assert {document.path for document in rendered.objects} == set(kept)
    assert [warning.split(": ")[0] for warning in rendered.warnings] == ["app/.fleetignore:5"]


@pytest.mark.parametrize("files", [{"fleet.yaml": ""}, {"a.yaml": "# kind: ConfigMap\n"}])
def test_an_emptied_bundle_renders_nothing(shop, files):
    assert shop.objects(files) == {}


@pytest.mark.parametrize("marker", ["kustomization.yaml", "kustomization.yml", "Kustomization", "Chart.yaml"])
def test_the_insides_of_a_kustomization_or_chart_are_never_raw(shop, marker):
    with pytest.raises(InputError, match="--path app"):
        shop.render({f"app/{marker}": "{}", **maps("app/a.yaml")})
    beside_a_bundle = shop.render({"other/fleet.yaml": ""})
    assert not beside_a_bundle.objects
    assert "--path app" in beside_a_bundle.warnings[0]


def test_a_new_kustomization_in_a_subfolder_cannot_drop_its_objects(shop):
    with pytest.raises(InputError, match="--path app"):
        shop.render(maps("a.yaml", "app/b.yaml") | {"app/kustomization.yaml": "", "other/fleet.yaml": ""})


@pytest.mark.parametrize("options", [{"kustomize": {"dir": "prod"}}, {"helm": {"chart": "./prod"}}])
def test_a_configured_path_must_exist(shop, options):
    with pytest.raises(InputError, match="is set, but prod has no"):
        shop.render(maps("prod/a.yaml"), **options)


def test_links_resolve_in_the_repository_and_a_bad_one_fails_only_its_user(shop, tmp_path):
    (tmp_path / "outside.yaml").write_text("never read")
    shop.configure(paths=["good", "bad"])
    shop.link("good/one.yaml", "../shared/a.yaml")
    shop.link("good/more", "../shared/folder")
    shop.link("good/loop", "..")
    shop.link("good/README.md", tmp_path / "outside.yaml")
    shop.link("bad/b.yaml", tmp_path / "outside.yaml")
    files = maps("shared/a.yaml", "shared/folder/b.yaml") | {"bad/fleet.yaml": ""}
    assert set(shop.objects(files, "shop-good")) == {"shared/a.yaml", "shared/folder/b.yaml"}
    with pytest.raises(InputError, match=r"bad/b\.yaml: this path leads outside"):
        shop.render(bundle="shop-bad")
    with pytest.raises(InputError, match="good/more: this symbolic link leads nowhere"):
        shop.render({"shared/folder": None}, "shop-good")


def test_a_recipe_follows_what_it_read_and_nothing_else(shop):
    shop.link("a/linked.yaml", "../.shared.yaml")
    first = shop.prepare(maps("a/m.yaml", ".shared.yaml") | {"a/fleet.yaml": ""}, "shop-a")
    shop.scan({"b/README": "x"})
    assert first.current(shop.tree)
    shop.repo.move("a", "c")
    moved = shop.prepare({"c/README.md": "x", "c/overlays/x/m.yaml": ""}, "shop-c")
    assert (first.current(shop.tree), moved.digest, moved.uses_helm) == (False, first.digest, False)
    assert shop.prepare({".shared.yaml": ""}, "shop-c").digest != first.digest
    assert not moved.current(shop.tree)


def test_a_broken_bundle_may_contain_only_names_in_its_text(shop):
    recipe = shop.prepare({"a.yaml": "name: basket\nbroken: [".encode("utf-16")})
    assert (recipe.may_contain(shop.tree, "basket"), recipe.may_contain(shop.tree, "till")) == (True, False)


def test_overlays_add_replace_and_patch_in_order(shop, no_programs):
    files = maps("gone.yaml", "overlays/one/new.yaml") | {
        "d/a.yaml": config_map("a", x="0", y="0"),
        "overlays/one/gone.yaml": "",
        "overlays/one/new_patch.yaml": "metadata: {name: renamed}",
        "overlays/one/d/a_patch.yaml": {"data": {"x": "1", "y": None, "z": "1"}},
        "overlays/two/d/a_patch.yaml": "- {op: replace, path: /data/z, value: '2'}",
    }
    found = shop.objects(files, yaml={"overlays": ["one", "two"]})
    assert (set(found), found["a"]["data"]) == ({"a", "renamed"}, {"x": "1", "z": "2"})
    assert "no overlay 'typo'" in shop.render(yaml={"overlays": ["typo"]}).warnings[0]


def test_patching_a_file_of_several_documents_loses_none(shop):
    patches = [
        {"spec": {"replicas": 3}},
        {"kind": "Service", "metadata": {"name": "b"}, "spec": {"type": "NodePort"}},
    ]
    files = {"all.yaml": [deployment("a"), service("b"), service("c")], "overlays/x/all_patch.yaml": patches}
    found = shop.objects(files, yaml={"overlays": ["x"]})
    assert found["a"]["spec"]["replicas"] == 3
    assert (found["b"]["spec"]["type"], found["c"]) == ("NodePort", service("c"))


@pytest.mark.parametrize(
    ("name", "patch", "problem"),
    [
        ("b_patch.yaml", "{}", "no b.yaml to patch"),
        ("a_patch.yaml", "metadata: {name: absent}", "fits 0 documents"),
        ("a_patch.yaml", "- {op: remove, path: /data/absent/x}", "operation 1 fails"),
        ("a_patch.yaml", "- {op: test, path: /data/key, value: x}", "operation 1 fails"),
        ("a_patch.yaml", "- 3", "operation 1 fails"),
        ("a_patch.yaml", "text", "not a patch"),
        ("a_patch.yaml", "kind: null", "no kind"),
    ],
)
def test_a_bad_patch_is_an_error_that_quotes_no_value(shop, name, patch, problem):
    files = {"a.yaml": [secret("a", key="marker"), service("b")], f"overlays/x/{name}": patch}
    with pytest.raises(InputError, match=problem) as error:
        shop.render(files, yaml={"overlays": ["x"]})
    assert "bWFya2Vy" not in str(error.value)


def test_top_level_templates_go_through_helm(shop, tools):
    files = {"templates/t.yaml": TEMPLATE, "raw.yaml": config_map("raw", a="{{ kept }}")}
    found = shop.objects(files | {"fleet.yaml": "helm: {values: {name: filled}}"})
    assert (set(found), found["raw"]["data"]) == ({"filled", "raw"}, {"a": "{{ kept }}"})


def test_a_root_chart_keeps_its_defaults_beside_values_files_of_the_same_name(shop, tools):
    fleet = {
        "helm": {"valuesFiles": ["prod/values.yaml"]},
        "targetCustomizations": [{"clusterName": "c", "helm": {"valuesFiles": ["values.yaml"]}}],
    }
    files = {"Chart.yaml": CHART, "values.yaml": "name: default", "prod/values.yaml": "other: 1"}
    assert list(shop.objects(files | {"templates/t.yaml": TEMPLATE, "fleet.yaml": fleet})) == ["default"]


def test_a_chart_and_its_dependency_may_be_elsewhere_in_the_repository(shop, tools):
    files = {
        "app/fleet.yaml": "helm: {chart: ../charts/app}",
        "charts/app/Chart.yaml": CHART + "dependencies: [{name: lib, repository: 'file://../lib'}]",
        "charts/lib/Chart.yaml": CHART.replace("app", "lib"),
        "charts/lib/templates/t.yaml": TEMPLATE,
        ".values.yaml": "name: linked",
    }
    shop.link("charts/lib/values.yaml", "../../.values.yaml")
    assert list(shop.objects(files, "shop-app")) == ["linked"]
    recipe = shop.prepare(bundle="shop-app")
    shop.scan({".values.yaml": "name: changed"})
    assert not recipe.current(shop.tree)


def test_a_cluster_gets_the_raw_files_when_only_others_get_a_kustomization_or_chart(shop):
    others = [{"clusterName": "a", "kustomize": {"dir": "k"}}, {"clusterName": "b", "helm": {"chart": "c"}}]
    files = {"k/kustomization.yaml": "", "overlays/x/kustomization.yaml": "", "c/Chart.yaml": CHART}
    rendered = shop.render(
        files | maps("a.yaml", "k/b.yaml") | {"fleet.yaml": {"targetCustomizations": others}}
    )
    assert ([document.path for document in rendered.objects], rendered.warnings) == (["a.yaml"], ())
