import random

import pytest

from reconciler.api import limits
from reconciler.api.errors import ReconcilerError
from reconciler.api.tree import Snapshot, Tree, TreeEntry
from reconciler.formats.fleet import search
from reconciler.formats.fleet.scan import FleetScanner
from tests.support.objects import config_map

MAP = config_map("a")


class Watched:
    """Counts what is read from a real tree, and can make one folder unreadable."""

    def __init__(self, tree, broken=None):
        self.real, self.broken, self.reads = tree.objects, broken, 0

    def listing(self, id):
        self.reads += 1
        if id == self.broken:
            raise ReconcilerError("the submodule is unreachable")
        return self.real.listing(id)

    def blob(self, id):
        self.reads += 1
        return self.real.blob(id)


def test_the_root_and_each_folder_with_a_fleet_file_are_bundles(shop):
    scan = shop.scan(
        {"x/map.yaml": MAP, "a/fleet.yaml": "", "a/b/fleet.yml": "name: mine", "c/fleet.yaml": "# empty"}
    )
    found = {name: bundle.directory for name, bundle in scan.bundles.items()}
    assert found == {"shop": "", "shop-a": "a", "mine": "a/b", "shop-c": "c"}


@pytest.mark.parametrize(
    ("files", "is_bundle"),
    [
        ({".github/ci.yaml": MAP, "mkdocs.yml": "site_name: x", "package.json": "{}"}, False),
        ({"tsconfig.json": '{\n// a comment\n"a": [,]}'}, False),
        ({"map.yaml": MAP, ".fleetignore": "map.*"}, False),
        ({"map.yaml": "# kind: ConfigMap"}, True),
        ({"map.yaml": "a: [broken"}, True),
        ({"map.json": '{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}}'}, True),
    ],
)
def test_a_root_beside_bundles_is_one_only_if_it_may_hold_manifests(shop, files, is_bundle):
    scan = shop.scan({"app/fleet.yaml": "", "app/map.yaml": MAP, **files})
    assert ("shop" in scan.bundles, scan.failures) == (is_bundle, {})


def test_paths_are_go_globs_and_only_a_literal_one_must_exist(shop):
    shop.configure(paths=["/apps/[^b]*", "apps/a", "none/*", "gone", "apps/file.yaml"])
    scan = shop.scan(
        {"apps/a/m.yaml": MAP, "apps/b/m.yaml": MAP, "apps/c/m.yaml": MAP, "apps/file.yaml": MAP}
    )
    assert list(scan.bundles) == ["shop-apps-a", "shop-apps-c"]
    assert [str(error).split(":")[0] for error in scan.errors] == ["gone", "apps/file.yaml"]
    assert scan.warnings == ["the path none/* matches no folder"]


def test_listed_bundles_share_a_base_and_are_not_searched(shop):
    shop.configure(
        bundles=[
            {"base": "web"},
            {"base": "web", "options": "env/a.yaml"},
            {"base": "web", "options": "b.yaml"},
        ]
    )
    scan = shop.scan(
        {"web/env/a.yaml": "helm: {valuesFiles: [v.yaml]}", "web/v.yaml": "a: 1", "web/in/fleet.yaml": ""}
    )
    assert list(scan.bundles) == ["shop-web", "shop-web-env-a"]
    assert scan.bundles["shop-web-env-a"].spec.helm.values == {"a": 1}
    assert "web/b.yaml: this options file does not exist" in str(scan.failures["shop-web-b"].error)


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("a: [", "before", "invalid YAML"),
        ("name: other\nnamespaec: x", "other", "a/fleet.yaml:2: unknown key"),
        ("helm:\n  valuesFiles:\n  - v.yaml", "shop-a", "a/fleet.yaml:3: the values file a/v.yaml does not"),
        ("helm: {valuesFiles: [../../v.yaml]}", "shop-a", "outside the repository"),
    ],
)
def test_a_bad_bundle_fails_by_name_and_alone(shop, text, name, message):
    shop.scan({"a/fleet.yaml": "name: before", "b/fleet.yaml": ""})
    scan = shop.scan({"a/fleet.yaml": text})
    assert list(scan.bundles) == ["shop-b"]
    assert scan.failures[name].directories == ("a",)
    assert message in str(scan.failures[name].error)


def test_bundles_that_share_a_name_all_fail(shop):
    scan = shop.scan({"a/b/fleet.yaml": "", "a-b/fleet.yaml": "", "c/fleet.yaml": "name: shop-a-b"})
    assert (scan.bundles, list(scan.failures)) == ({}, ["shop-a-b"])


def test_values_files_beat_inline_values_and_are_followed_outside_the_bundle(shop):
    fleet = {
        "helm": {"values": {"a": {"x": 0, "y": 0}}, "valuesFiles": ["one.yaml", "../.two.yaml"]},
        "targetCustomizations": [
            {"clusterName": "c", "helm": {"values": {"b": 0}, "valuesFiles": ["c.yaml"]}}
        ],
    }
    files = {
        "a/fleet.yaml": fleet,
        "a/one.yaml": "a: {x: 1, z: 1}",
        ".two.yaml": "a: {z: 2}",
        "a/c.yaml": "b: 3",
    }
    spec = shop.scan(files).bundles["shop-a"].spec
    assert spec.helm.values == {"a": {"x": 1, "y": 0, "z": 2}}
    assert spec.target_customizations[0].helm.values == {"b": 3}
    assert shop.scan({".two.yaml": "a: {z: 4}"}).bundles["shop-a"].spec.helm.values["a"]["z"] == 4
    assert "shop-a" in shop.scan({".two.yaml": None}).failures
    assert "shop-a" in shop.scan({".two.yaml": ""}).bundles


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_fleet_files_are_read_however_they_were_saved(shop, encoding):
    files = {"fleet.yaml": "name: mine\r\n", ".fleetignore": "b.yaml\r\n", "b.yaml": "broken: ["}
    files["a.yaml"] = "apiVersion: v1\r\nkind: Namespace\r\nmetadata:\r\n  name: a\r\n"
    assert list(shop.objects({name: text.encode(encoding) for name, text in files.items()}, "mine")) == ["a"]


def test_only_what_changed_is_read_again(shop):
    before = shop.scan({f"apps/{i}/{name}": "" for i in range(200) for name in ("fleet.yaml", "x/m.yaml")})
    shop.repo.commit({"apps/7/x/m.yaml": MAP})
    tree = shop.run(shop.source.poll()).tree
    watched = Watched(tree)
    after = shop.run(shop.scanner.scan(Snapshot(Tree(watched, tree.id), "")))
    assert [n for n, bundle in after.bundles.items() if bundle is not before.bundles[n]] == ["shop-apps-7"]
    assert watched.reads < 25


def test_bundles_in_an_unreadable_folder_are_unknown_until_it_is_back(shop):
    shop.scan({"sub/a/fleet.yaml": "", "b/fleet.yaml": ""})
    shop.repo.commit({"sub/note": ""})
    tree = shop.run(shop.source.poll()).tree
    scan = shop.run(shop.scanner.scan(Snapshot(Tree(Watched(tree, tree.resolve("sub")[1].id), tree.id), "")))
    assert list(scan.bundles) == ["shop-b"]
    assert "shop-sub-a" in scan.failures
    assert "unreachable" in str(scan.errors[0])
    scan = shop.run(shop.scanner.scan(Snapshot(tree, "")))
    assert (set(scan.bundles), scan.failures, scan.errors) == ({"shop-b", "shop-sub-a"}, {}, [])


@pytest.mark.parametrize("leaf", ["fleet.yaml", "other.txt"])
def test_a_tree_that_names_one_folder_a_billion_times_is_refused(shop, leaf, monkeypatch):
    monkeypatch.setattr(search, "_MOST_BUNDLES", 2000)
    monkeypatch.setattr(limits, "BUNDLE_FILES", 2000)

    class Repeating:
        def listing(self, id):
            if id == "0":
                return {leaf: TreeEntry("file", "empty")}
            return {name: TreeEntry("dir", str(int(id) - 1)) for name in "abcdefghij"}

        def blob(self, id):
            return b""

    scan = shop.run(shop.scanner.scan(Snapshot(Tree(Repeating(), "9"), "")))
    assert not scan.bundles
    assert scan.errors or scan.failures


def test_warnings_last_as_long_as_their_cause(shop):
    first = shop.scan({"a/fleet.yaml": "targetCustomizations:\n- name: all"}).warnings
    assert first[0].startswith("a/fleet.yaml:2: this entry matches no cluster")
    assert shop.scan({"README": ""}).warnings == first
    assert shop.scan({"a/fleet.yaml": ""}).warnings == []


def outcome(scan):
    """Returns what a scan found. A failure is known by its folder, since it keeps the name that it last had."""
    bundles = {name: (bundle.directory, bundle.spec.helm.values) for name, bundle in scan.bundles.items()}
    failures = {(failure.directories, str(failure.error)) for failure in scan.failures.values()}
    return bundles, failures, sorted(scan.warnings), [str(error) for error in scan.errors]


@pytest.mark.parametrize("paths", [["apps"], ["", "apps/*"]])
def test_a_scan_that_follows_others_finds_what_a_first_scan_finds(shop, paths):
    chance = random.Random(len(paths))
    contents = [
        "",
        "name: twin",
        "helm: {valuesFiles: [../../values.yaml]}",
        "targetCustomizations: [{name: all}]",
        "name: broken\npaused: perhaps",
    ]
    shop.configure(paths=paths)
    shop.scan({f"apps/{index}/fleet.yaml": "" for index in range(20)} | {"values.yaml": "round: 0"})
    for round in range(16):
        folder = chance.choice(["apps/1", "apps/2", "apps/19", "apps/1/inner", "apps/new", "apps"])
        path = f"{folder}/fleet.yaml"
        removed = (shop.repo.path / path).exists() and chance.random() < 0.4
        files = {path: None if removed else chance.choice(contents), "values.yaml": f"round: {round // 3}"}
        following = shop.scan(files | {"README": str(round)})
        assert outcome(following) == outcome(
            shop.run(FleetScanner(shop.access).scan(Snapshot(shop.tree, "")))
        ), round
