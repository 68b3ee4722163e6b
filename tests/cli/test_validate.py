"""`validate`, and the schemas that editors use."""

import json
from pathlib import Path

import jsonschema
import pytest

from reconciler.api.yaml_reader import read_documents
from reconciler.config import schemas
from tests.support import objects as o
from tests.support.fleets import document
from tests.support.repo import write_files

ROOT = Path(__file__).parents[2]
CHART = {"apiVersion": "v2", "name": "web", "version": "1.0.0"}


def problems(done):
    return {(p["severity"], p["file"], p["line"]): p["message"] for p in json.loads(done.stdout)["problems"]}


def test_every_problem_is_reported_at_once(cli, tools, repo):
    repo.git("remote", "add", "origin", "https://git.example.org/shop")
    source = document("GitRepo", "shop", repo="https://git.example.org/shop.git", paths=["apps"])
    source["spec"]["targets"] = [{"clusterSelector": {}}]
    repo.commit(
        {"fleet/all.yaml": [document("Cluster", "a", {"env": "dev"}), document("Cluster", "b"), source]}
    )
    unmatched = "targetCustomizations:\n- clusterName: later\n  helm: {values: {broken: true}}\n"
    files = {
        "typo/fleet.yaml": "\ndefaultNamespase: x\nkeepResorces: true\n",
        "syntax/fleet.yaml": "colour: red\n",
        "syntax/a.yaml": "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a, labels: {n: 1}}\n",
        "one/fleet.yaml": "name: one\ndependsOn:\n- name: two\n- name: twoo\n",
        "one/a.yaml": [o.config_map("both"), o.namespace("anyone")],
        "two/fleet.yaml": "name: two\ndependsOn:\n- name: one\n- name: only-a\n",
        "two/a.yaml": [o.config_map("both"), o.namespace("anyone")],
        "only/fleet.yaml": "name: only-a\noverrideTargets: [{clusterName: a}]\n",
        "only/a.yaml": o.config_map("only"),
        "chart/fleet.yaml": unmatched,
        "chart/Chart.yaml": CHART,
        "chart/templates/a.yaml": '{{ if .Values.broken }}{{ fail "unfit" }}{{ end }}',
        "labels/fleet.yaml": {"helm": {"values": {"env": "${ .ClusterLabels.env }"}}},
        "labels/Chart.yaml": CHART,
    }
    write_files(repo.path / "apps", files)

    done = cli("validate", "--config", repo.path / "fleet", "-o", "json")

    expected = {
        ("error", "apps/typo/fleet.yaml", 2): "defaultNamespace",
        ("error", "apps/typo/fleet.yaml", 3): "keepResources",
        ("warning", "apps/syntax/fleet.yaml", 1): "colour",
        ("error", "apps/syntax/a.yaml", 3): "should be text",
        ("error", "apps/one/fleet.yaml", 2): "one -> two -> one",
        ("error", "apps/one/fleet.yaml", 4): "did you mean two?",
        ("error", "apps/two/fleet.yaml", 4): "cluster b does not get",
        ("error", "apps/two/fleet.yaml", None): "both declare ConfigMap default/both",
        ("error", "apps/chart/templates/a.yaml", 1): "unfit",
        ("error", "apps/labels/fleet.yaml", None): "for cluster b",
    }
    found = problems(done)
    assert (done.returncode, done.stderr) == (1, "")
    assert found.keys() == expected.keys()
    assert all(words in found[place] for place, words in expected.items())


def test_configuration_mistakes_are_findings_and_option_mistakes_are_usage(cli, tmp_path):
    write_files(
        tmp_path / "fleet",
        {"a.yaml": document("Cluster", "a", contxt="x"), "b.yaml": document("GitRepo", "b")},
    )
    done = cli("validate", "--config", "fleet", "-o", "json")
    assert done.returncode == 1
    assert [file for _, file, _ in problems(done)] == ["a.yaml", "b.yaml"]
    assert cli("validate", "nowhere").returncode == 2


def test_the_samples_are_valid(cli, tools):
    done = cli("validate", ROOT / "samples", "--path", "apps", "--strict")
    assert (done.returncode, done.stdout) == (0, "0 errors, 0 warnings.\n")


@pytest.mark.parametrize("name", ["fleet", "config"])
def test_the_committed_schemas_are_current(name):
    committed = json.loads((ROOT / "schemas" / f"{name}.schema.json").read_text())
    assert committed == getattr(schemas, name)(), (
        f"run: reconciler schema {name} > schemas/{name}.schema.json"
    )
    jsonschema.Draft7Validator.check_schema(committed)


def test_the_schemas_accept_what_is_read_and_refuse_mistakes():
    fleet, config = (jsonschema.Draft7Validator(schema) for schema in (schemas.fleet(), schemas.config()))
    for validator, paths in (
        (fleet, ROOT.glob("samples/apps/*/fleet.yaml")),
        (config, [ROOT / "samples/config.yaml"]),
    ):
        for path in paths:
            for each in read_documents(path.read_bytes(), path.name):
                validator.validate(each.value)
    fleet.validate(
        {
            "helm": {"version": 1.2, "maxHistory": 3},
            "diff": None,
            "rolloutStrategy": {"progressDeadline": "5m"},
        }
    )
    for mistake in (
        {"helm": {"vaules": {}}},
        {"paused": "yes"},
        {"rolloutStrategy": {"progressDeadline": 5}},
    ):
        assert not fleet.is_valid(mistake)
    for mistake in (document("GitRepo", "a"), document("Cluster", "a", contxt="x"), document("Clustr", "a")):
        assert not config.is_valid(mistake)
