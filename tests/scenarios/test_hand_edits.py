"""A hand edit that is committed belongs to Git from then on, and goes when it leaves Git."""

import json
import shutil
import subprocess

import pytest

from reconciler.api.data import deep_merge
from tests.support import objects as o
from tests.support.app import pod_spec
from tests.support.wait import until

MODE = {"name": "MODE", "value": "1"}
DEBUG = {"name": "DEBUG", "value": "1"}
SIDECAR = {"name": "sidecar", "image": "proxy:1", "ports": [{"containerPort": 81}]}
PROBE = {"livenessProbe": {"httpGet": {"port": 80}}}


def changed_lines(printed):
    """The lines that `diff` shows as removed or added."""
    lines = [line for line in printed.splitlines() if not line.startswith(("---", "+++"))]
    return sorted(line[0] + line[1:].strip() for line in lines if line.startswith(("-", "+")))


def requests_for(app, name, action):
    mark = app.server.audit_mark()
    action()
    return [request.verb for request in app.server.requests(mark) if request.name == name]


def test_map_keys_go_whichever_kubectl_command_set_them_and_uncommitted_ones_stay(
    app, tools, environment, state_dir, tmp_path
):
    editor = tmp_path / "editor"
    editor.write_text('#!/bin/sh\nsed -i "s/^data:/data:\\n  fix: x\\n  mine: x/" "$1"\n')
    editor.chmod(0o755)
    names = ["edit", "patch", "label", "annotate", "client", "server", "replace"]
    plain = [o.config_map(name, key="git") for name in names]
    app.sync(*plain)

    def edited(name):
        return json.dumps(o.config_map(name, key="git", fix="x", mine="x"))

    edit = ["kubectl", "edit", "configmap/edit", "--namespace", app.namespace]
    subprocess.run(edit, env=environment({"KUBE_EDITOR": editor}), check=True)
    app.kubectl("patch", "configmap/patch", "-p", '{"data": {"fix": "x", "mine": "x"}}')
    app.kubectl("label", "configmap/label", "fix=x", "mine=x")
    app.kubectl("annotate", "configmap/annotate", "fix=x", "mine=x")
    app.kubectl("apply", "-f", "-", input=edited("client"))
    app.kubectl("apply", "--server-side", "-f", "-", input=edited("server"))
    replacement = deep_merge(app.get("ConfigMap", "replace"), {"data": {"fix": "x", "mine": "x"}})
    app.kubectl("replace", "-f", "-", input=json.dumps(replacement))
    sections = dict.fromkeys(names, "data") | {"label": "labels", "annotate": "annotations"}
    app.sync(*(o.config_map(name, key="git", **{sections[name]: {"fix": "x"}}) for name in names))
    app.assert_quiet(tmp_path)
    shutil.rmtree(state_dir)

    app.commit(*plain)
    mark = app.server.audit_mark()
    assert changed_lines(app.cli("diff", status=1)) == ["-fix: x"] * len(names)
    assert app.server.writes(mark) == []
    app.cli("sync")

    for name, section in sections.items():
        live = app.get("ConfigMap", name)
        values = (live | live["metadata"])[section]
        assert "fix" not in values and values["mine"] == "x", name
    app.assert_quiet(tmp_path)


@pytest.mark.parametrize("commit_between", [False, True])
def test_list_items_and_structures_go_with_the_defaults_that_the_edit_brought(app, commit_between):
    def version(*, fixed, image="web:1"):
        fields = {"env": [MODE, DEBUG]} | PROBE if fixed else {"env": [MODE]}
        obj = o.deployment("web", image=image, container=fields)
        if fixed:
            pod_spec(obj)["containers"].append(SIDECAR)
        return obj

    app.sync(version(fixed=False))
    app.kubectl("set", "env", "deployment/web", "MINE=1")
    before = pod_spec(app.get("Deployment", "web"))
    app.kubectl("set", "env", "deployment/web", "DEBUG=1")
    edit = {"spec": {"template": {"spec": {"containers": [{"name": "app"} | PROBE, SIDECAR]}}}}
    app.kubectl("patch", "deployment/web", "-p", json.dumps(edit))
    app.sync(version(fixed=True))
    if commit_between:
        app.sync(version(fixed=True, image="web:2"))

    app.commit(version(fixed=False))
    printed = app.cli("diff", status=1)
    app.cli("sync")

    assert pod_spec(app.get("Deployment", "web")) == before
    shown = changed_lines(printed)
    assert {"-- name: DEBUG", "-livenessProbe:", "-name: sidecar"} <= set(shown)
    assert [line for line in shown if line.startswith("+")] == ["+image: web:1"] * commit_between
    assert "refused" not in printed and not any("MINE" in line for line in shown)


def test_the_daemon_pays_for_a_committed_edit_once_and_never_for_an_uncommitted_one(app):
    def deploy(**data):
        return requests_for(app, "a", lambda: app.deploy(o.config_map("a", **data)))

    app.commit(o.config_map("a", key="1"))
    app.run("--resync", "300ms")
    app.kubectl("patch", "configmap/a", "-p", '{"data": {"fix": "x", "mine": "x"}}')
    assert deploy(key="2") == ["patch"]
    assert deploy(key="2", fix="x") == ["patch"]
    assert [r.uri for r in app.after_full_checks() if r.verb not in ("list", "watch")] == []

    app.daemon.stop()
    app.run()
    assert deploy(key="2") == ["get", "patch", "patch"]
    assert app.get("ConfigMap", "a", "data") == {"key": "2", "mine": "x"}
    assert deploy(key="3") == ["patch"]


def test_applying_the_manifest_by_hand_does_not_pin_its_fields(app):
    app.commit(o.config_map("a", x="1", y="2"))
    app.run()
    app.kubectl("apply", "--server-side", "-f", "-", input=json.dumps(o.config_map("a", x="1", y="2")))
    app.deploy(o.config_map("a", x="1"))
    app.until_data("a", {"x": "1"})


def test_a_field_that_a_controller_also_owns_stays(app):
    app.sync(o.config_map("a", key="git"))
    app.patch("ConfigMap", "a", {"data": {"updated": "x"}}, manager="an-operator")
    app.kubectl("patch", "configmap/a", "-p", '{"data": {"applied": "x", "fix": "x"}}')
    app.server.apply(o.config_map("a", app.namespace, applied="x"), manager="another-operator")
    app.sync(o.config_map("a", key="git", updated="x", applied="x", fix="x"))

    app.commit(o.config_map("a", key="git"))
    assert changed_lines(app.cli("diff", status=1)) == ["-fix: x"]
    app.cli("sync")
    assert app.get("ConfigMap", "a", "data") == {"key": "git", "updated": "x", "applied": "x"}


def test_replicas_that_were_set_by_hand_and_committed_do_not_fall_to_one(app):
    names = ("scaled", "patched")
    app.sync(*(o.deployment(name, replicas=2) for name in names))
    app.kubectl("scale", "deployment/scaled", "--replicas=5")
    app.kubectl("patch", "deployment/patched", "-p", '{"spec": {"replicas": 5}}')
    app.sync(*(o.deployment(name, replicas=5) for name in names))

    app.commit(*(o.deployment(name, replicas=None) for name in names))
    app.cli("diff")
    app.cli("sync")
    assert [app.get("Deployment", name, "spec", "replicas") for name in names] == [5, 5]


@pytest.mark.parametrize("keeps_rule", [True, False])
def test_values_that_were_only_copied_for_an_ignore_rule_stay(app, keeps_rule):
    rule = {"kind": "ConfigMap", "name": "a", "jsonPointers": ["/data"]}

    def sync(labels, rules, **data):
        app.commit(o.config_map("a", labels=labels, **data), options={"diff": {"comparePatches": rules}})
        app.cli("sync")

    sync({}, [rule], key="1")
    app.kubectl("patch", "configmap/a", "-p", '{"data": {"mine": "x"}, "metadata": {"labels": {"fix": "x"}}}')
    sync({"fix": "x"}, [rule], key="1")
    sync({}, [rule] if keeps_rule else [], key="2")

    assert app.get("ConfigMap", "a", "data") == {"key": "2", "mine": "x"}
    assert "fix" not in app.get("ConfigMap", "a", "metadata", "labels")


def test_a_custom_resource_loses_a_map_that_only_held_the_edit(app):
    group = f"{app.namespace}.example.com"
    definition = o.crd("Widget", group)
    settings = {"type": "object", "additionalProperties": {"type": "string"}}
    spec = {"type": "object", "properties": {"size": {"type": "integer"}, "settings": settings}}
    schema = {"type": "object", "properties": {"spec": spec}}
    definition["spec"]["versions"][0]["schema"] = {"openAPIV3Schema": schema}
    app.server.create(definition)
    until(lambda: "widgets" in app.server.kubectl("api-resources", f"--api-group={group}"))

    def widget(**spec):
        return o.manifest(f"{group}/v1", "Widget", "a", spec={"size": 1} | spec)

    app.sync(widget())
    app.patch(f"Widget.{group}", "a", {"spec": {"settings": {"fix": "x"}}}, manager="kubectl-edit")
    app.sync(widget(settings={"fix": "x"}))
    app.commit(widget())
    assert changed_lines(app.cli("diff", status=1)) == ["-fix: x", "-settings:"]
    app.cli("sync")
    assert app.get(f"Widget.{group}", "a", "spec") == {"size": 1}
