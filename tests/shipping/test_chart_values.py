"""What the chart renders and refuses, with no cluster."""

import json
import re
import tomllib

import pytest
import yaml

from tests.support.shipped import CHART, ROOT

REPO = {"repo": "https://git.example.org/platform.git"}
FLEET = {"config": {"existingSecret": "fleet"}}
LEAKY = {
    "apiVersion": "v1",
    "kind": "GitRepo",
    "metadata": {},
    "spec": {"repo": "https://me:hunter2@a.test/a"},
}


@pytest.fixture
def render(helm):
    def run(values, name="gitops"):
        documents = filter(None, yaml.safe_load_all(helm("template", name, CHART, values=values).stdout))
        return {(each["kind"], each["metadata"]["name"]): each for each in documents}

    return run


def test_the_chart_lints_and_renders_the_same_every_time(helm, render):
    helm("lint", "--strict", CHART, values=REPO)
    objects = render(REPO)

    assert objects == render(REPO)
    assert "data" not in objects["Secret", "gitops-reconciler-token"]
    assert "Namespace" not in {kind for kind, _ in objects}
    [daemon] = objects["StatefulSet", "gitops-reconciler"]["spec"]["template"]["spec"]["containers"]
    assert "--listen=0.0.0.0:8080" in daemon["args"]
    assert daemon["ports"] == [{"name": "http", "containerPort": 8080}]
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert daemon["image"].endswith(f":{version}")


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({}, "--set repo=URL"),
        (REPO | FLEET, "exactly one"),
        ({"repo": "--config=/etc"}, "/repo"),
        ({"repo": "https://me:hunter2@git.example.org/a.git"}, "git.existingSecret"),
        ({"config": {"documents": [LEAKY]}}, "config.existingSecret"),
        (REPO | {"replica": 2}, "'replica' not allowed"),
        (REPO | {"interval": "often"}, "/interval"),
        (REPO | {"rbac": {"scope": "namespaced"}}, "/rbac/scope"),
        (REPO | {"rbac": {"namespace": "shop"}}, "rbac.scope=namespace"),
        (REPO | {"shards": 2}, "need config"),
        (FLEET | {"shards": 0}, "/shards"),
        (FLEET | {"branch": "main"}, "each GitRepo"),
        (FLEET | {"pull": {"cluster": "edge", "homeSecret": "home"}}, "pull.homeNamespace"),
        (
            {"config": {"documents": [{"apiVersion": "v1", "kind": "Secret", "metadata": {}}]}},
            "existingSecret",
        ),
    ],
)
def test_bad_values_are_refused(helm, values, complaint):
    done = helm("template", "gitops", CHART, values=values, check=False)
    assert done.returncode != 0
    assert complaint in done.stderr
    assert "hunter2" not in done.stderr


def test_ssh_gets_a_key_and_host_keys(render):
    objects = render({"repo": "git@git.example.org:platform.git", "git": {"existingSecret": "git"}})
    [daemon] = objects["StatefulSet", "gitops-reconciler"]["spec"]["template"]["spec"]["containers"]
    assert "--git-secret=/etc/reconciler/git" in daemon["args"]


def test_monitoring_carries_the_shipped_rules_and_dashboard(render):
    wanted = {"serviceMonitor": True, "rules": True, "dashboard": True, "labels": {"release": "prometheus"}}
    objects = render(REPO | {"monitoring": wanted}, "reconciler")

    rules, monitor = objects["PrometheusRule", "reconciler"], objects["ServiceMonitor", "reconciler"]
    assert rules["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert rules["metadata"]["labels"]["release"] == monitor["metadata"]["labels"]["release"] == "prometheus"
    dashboard = objects["ConfigMap", "reconciler-dashboard"]["data"]["reconciler.json"]
    assert json.loads(dashboard) == json.loads((CHART / "files/dashboard.json").read_text())
    selector = monitor["spec"]["selector"]["matchLabels"].items()
    scraped = [
        n
        for (kind, n), o in objects.items()
        if kind == "Service" and selector <= o["metadata"]["labels"].items()
    ]
    assert scraped == ["reconciler-pods"]


def test_the_image_pins_every_dependency_and_names_no_host():
    pinned = (ROOT / "requirements.txt").read_text()
    for dependency in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        name = re.match(r"[\w-]+", dependency)[0].lower()
        assert re.search(rf"^{name}==.*\n +--hash=", pinned, re.M), (
            f"{name} is missing; run `make requirements`"
        )
    assert "://" not in pinned


def test_a_pulling_cluster_without_a_home_runs_alone(render):
    spec = render(FLEET | {"pull": {"cluster": "edge"}})["StatefulSet", "gitops-reconciler"]["spec"]
    arguments = spec["template"]["spec"]["containers"][0]["args"]
    assert spec["replicas"] == 1
    assert [word for word in arguments if word.startswith(("--pull", "--home"))] == ["--pull=edge"]
