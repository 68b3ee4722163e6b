"""Limits add up over a bundle and over a repository, wherever YAML is read."""

import pytest

from reconciler.api import limits
from reconciler.api.errors import InputError, ReconcilerError
from reconciler.api.quota import RepositoryLimitError
from reconciler.sources.charts.index import read_versions
from tests.support.chart_servers import chart_files

# About 2.6 MiB, which is within the limit of one file.
ALIASES = f"a: &a {'x' * 1000}\nb: &b [{', '.join(['*a'] * 50)}]\nc: [{', '.join(['*b'] * 50)}]\n"
NAMES = [f"f{number}.yaml" for number in range(8)]


def heavy(name):
    return f"apiVersion: example.org/v1\nkind: Widget\nmetadata: {{name: {name}}}\n{ALIASES}"


def heavy_files(folder=""):
    return {folder + name: heavy(name) for name in NAMES}


PLACES = {
    "raw files": heavy_files(),
    "overlays": heavy_files("overlays/x/") | {"fleet.yaml": "yaml: {overlays: [x]}"},
    "values files": dict.fromkeys(NAMES, ALIASES) | {"fleet.yaml": {"helm": {"valuesFiles": NAMES}}},
    "kustomize": heavy_files() | {"kustomization.yaml": {"resources": NAMES}},
    "templates": chart_files(heavy_files("templates/")),
    "crds": chart_files(heavy_files("crds/")),
    "copies in a JSON patch": {
        "fleet.yaml": "yaml: {overlays: [x]}",
        "a.yaml": "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\nx: [1]",
        "overlays/x/a_patch.yaml": "- {op: copy, from: /x, path: /x/-}\n" * 60,
    },
}


@pytest.mark.parametrize("place", PLACES)
def test_aliases_add_up_over_a_bundle(shop, tools, place):
    with pytest.raises(InputError, match=r"the bundle's aliases .* limit of 16 MiB"):
        shop.render(PLACES[place])


MANY = "a: [" + "1, " * 400 + "]\n"
REPEATS = {
    "YAML files": dict.fromkeys(NAMES, MANY) | {"fleet.yaml": ""},
    "JSON files": dict.fromkeys(NAMES, '{"a": [' + "1, " * 400 + "1]}") | {"fleet.yaml": ""},
    "one values file": {"v.yaml": MANY, "fleet.yaml": {"helm": {"valuesFiles": ["v.yaml"] * 8}}},
    "patches of one object": {
        "fleet.yaml": "yaml: {overlays: [x]}",
        "a.yaml": "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n" + MANY,
        "overlays/x/a_patch.yaml": "b: 1\n---\n" * 8,
    },
}


@pytest.mark.parametrize("name", REPEATS)
def test_values_add_up_over_a_bundle(shop, monkeypatch, name):
    monkeypatch.setattr(limits, "BUNDLE_VALUES", 2000)
    with pytest.raises(InputError, match="the bundle passes its limit of 2,000 values"):
        shop.render(REPEATS[name])


def bundle(name):
    return {f"{name}/fleet.yaml": "", f"{name}/a.yaml": heavy(name)}


def test_bundles_add_up_over_commits_and_give_their_share_back(shop, monkeypatch):
    monkeypatch.setattr(limits, "REPOSITORY_ALIAS_BYTES", 6 * limits.MIB)
    for name in ("a", "b", "a", "b"):  # Rendering a bundle again costs nothing more.
        assert list(shop.objects(bundle(name), f"shop-{name}")) == [name]
    with pytest.raises(RepositoryLimitError, match=r"the repository's aliases .* limit of 6 MiB"):
        shop.render(bundle("c"), "shop-c")

    plain = {"d/fleet.yaml": "", "d/a.yaml": heavy("d").removesuffix(ALIASES)}
    assert list(shop.objects(plain, "shop-d")) == ["d"]
    assert list(shop.objects({"a": None}, "shop-c")) == ["c"]

    shop.prepare({"b/a.yaml": heavy("b").removesuffix(ALIASES)}, "shop-b")  # Its release may be cached.
    assert list(shop.objects(bundle("e"), "shop-e")) == ["e"]


def test_options_files_add_up_over_a_repository(shop):
    options = "helm:\n  values:\n" + "".join(f"    {line}\n" for line in ALIASES.splitlines())
    scan = shop.scan({f"app{number}/fleet.yaml": options for number in range(40)})
    assert len(scan.bundles) + len(scan.failures) == 40 and 20 < len(scan.bundles) < 30
    assert all("limit of 64 MiB" in str(failure.error) for failure in scan.failures.values())


def test_one_file_that_many_bundles_read_counts_for_each(shop, monkeypatch):
    monkeypatch.setattr(limits, "REPOSITORY_BYTES", 2 * limits.MIB)
    files = {f"app{number}/fleet.yaml": "helm: {valuesFiles: [../.values.yaml]}" for number in range(3)}
    scan = shop.scan(files | {".values.yaml": "a: " + "x" * 800_000})
    [failure] = scan.failures.values()
    assert "the repository passes its limit of 2 MiB" in str(failure.error)


def test_a_chart_index_expands_no_alias_and_has_a_limit_on_values(monkeypatch):
    bomb = "l0: &l0 [1]\n" + "".join(f"l{n + 1}: &l{n + 1} [*l{n}, *l{n}]\n" for n in range(100))
    index = (bomb + "entries: {app: [{version: 1.0.0, urls: [a.tgz], notes: *l100}]}").encode()
    assert list(read_versions(index, "app")) == ["1.0.0"]
    monkeypatch.setattr(limits, "INDEX_VALUES", 100)
    with pytest.raises(ReconcilerError, match="limit of 100 values"):
        read_versions(index, "app")


def test_the_patterns_that_apply_to_a_folder_add_up(shop):
    rules = "".join(f"name{number}\n" for number in range(600))
    files = {"fleet.yaml": "", "a/.fleetignore": rules, "b/.fleetignore": rules}
    assert shop.objects(files) == {}
    with pytest.raises(InputError, match=r"a/\.fleetignore:401: .* limit of 1,000 patterns"):
        shop.render({".fleetignore": rules})
