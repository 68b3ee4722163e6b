"""What stands in for a file's content fails the bundle that would read it."""

import pytest

from reconciler.api.errors import InputError
from tests.support.chart_servers import chart_files, under
from tests.support.objects import config_map

PLACEHOLDERS = {
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 3\n",
    "git-annex pointer": "/annex/objects/SHA256E-s3--ab\n",
    "only NUL bytes": b"\0" * 32,
}
READS_A_FILE = (
    "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\ndata: {a: {{ .Files.Get `f.txt` | quote }} }"
)
READERS = {
    "a.yaml": {},
    "a.json": {"nested/fleet.yaml": ""},
    "fleet.yaml": {},
    ".fleetignore": {"a.yaml": config_map("a")},
    "v.yaml": {"fleet.yaml": "helm: {valuesFiles: [v.yaml]}"},
    "overlays/x/a.yaml": {"fleet.yaml": "yaml: {overlays: [x]}"},
    "resource.yaml": {"kustomization.yaml": "resources: [resource.yaml]"},
    "data.bin": {"kustomization.yaml": "configMapGenerator: [{name: a, files: [data.bin]}]"},
    "app.tgz": {"fleet.yaml": "helm: {chart: app.tgz}"},
    "values.yaml": chart_files({}),
    "templates/_helpers.tpl": chart_files({}),
    "charts/sub.tgz": chart_files({}),
    "f.txt": chart_files({"templates/t.yaml": READS_A_FILE}),
}


@pytest.mark.parametrize("path", READERS)
def test_a_placeholder_fails_whatever_reads_it(shop, path):
    for message, content in PLACEHOLDERS.items():
        with pytest.raises(InputError, match=f"^{path}.*{message}"):
            shop.render(READERS[path] | {path: content})


def test_a_pointer_that_nothing_reads_does_no_harm(shop, tools):
    files = chart_files({"templates/t.yaml": config_map("a"), "logo.png": PLACEHOLDERS["Git LFS pointer"]})
    assert list(shop.objects(files)) == ["a"]


LINKS = {
    "app/more": {"app/fleet.yaml": ""},
    "app/a.yaml": {"app/fleet.yaml": ""},
    "app/templates": under("app", chart_files({})),
    "app/charts/sub": under("app", chart_files({})),
    "app/data.txt": {"app/kustomization.yaml": "configMapGenerator: [{name: a, files: [data.txt]}]"},
}


@pytest.mark.parametrize("path", LINKS)
def test_a_link_that_was_committed_as_text_fails_its_bundle(shop, path):
    shop.configure(paths=["app"])
    files = LINKS[path] | {"shared/a.yaml": config_map("a"), path: "../" * path.count("/") + "shared"}
    with pytest.raises(InputError, match="symbolic link"):
        shop.render(files, "shop-app")


def test_a_short_file_is_not_taken_for_a_link(shop):
    files = {"v1/a.yaml": config_map("a"), "VERSION": "v1", "OWNER": "team/platform", "PATH": "./v1\n"}
    assert list(shop.objects(files)) == ["a"]


@pytest.mark.parametrize("name", ["more", "conf.d", "example.com", "b.yaml", ".fleetignore"])
@pytest.mark.parametrize("target", ["gone", "/srv/manifests"])
def test_a_link_that_cannot_be_followed_fails_its_bundle(shop, name, target):
    shop.link(name, target)
    with pytest.raises(InputError, match=f"^{name}: .* leads (nowhere|outside)"):
        shop.render({"a.yaml": config_map("a")})


def test_a_broken_link_in_a_dependency_fails_its_chart(shop):
    shop.configure(paths=["app"])
    shop.link("lib/templates", "../gone")
    app = chart_files({}, dependencies=[{"name": "lib", "repository": "file://../lib"}])
    with pytest.raises(InputError, match="lib/templates: this symbolic link leads nowhere"):
        shop.render(under("app", app) | under("lib", chart_files({}, name="lib")), "shop-app")


@pytest.mark.parametrize("damage", [{"shared": None}, {"apps/linked": "../shared"}])
def test_a_matching_path_that_was_a_link_is_unknown_and_fails_alone(shop, damage):
    shop.configure(paths=["apps/*"])
    shop.link("apps/linked", "../shared")
    shop.link("apps/README.md", "../gone.md")
    assert len(shop.scan({"shared/a.yaml": config_map("a"), "apps/own/a.yaml": config_map("b")}).bundles) == 2
    if "apps/linked" in damage:
        (shop.repo.path / "apps/linked").unlink()
    scan = shop.scan(damage)
    assert (list(scan.bundles), list(scan.failures)) == (["shop-apps-own"], ["shop-apps-linked"])
    assert ["symbolic link" in str(error) for error in scan.errors] == [True]


def test_a_submodule_that_cannot_be_fetched_fails_its_bundle(shop, tmp_path):
    shop.scan(
        {"a.yaml": config_map("a"), ".gitmodules": f'[submodule "m"]\npath = m\nurl = {tmp_path}/gone\n'}
    )
    (shop.repo.path / "m").mkdir()
    shop.repo.git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},m")
    scan = shop.scan()
    assert not scan.bundles and "submodule 'm'" in str(scan.failures["shop"].error)
