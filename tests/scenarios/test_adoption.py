"""Taking over in place what other tools deployed."""

import json
import subprocess

from reconciler.api.data import deep_merge
from tests.support import objects as o
from tests.support.app import OURS, container
from tests.support.repo import write_files

ENV = [{"name": "KEPT", "value": "1"}, {"name": "LATER", "value": "2"}]


def application(name, *, trimmed=False):
    fields = {"env": ENV[:1]} if trimmed else {"env": ENV, "livenessProbe": {"httpGet": {"port": 80}}}
    data = {"x": "1"} if trimmed else {"x": "1", "y": "2"}
    return [
        o.config_map(name, data=data),
        o.deployment(name, container=fields),
        o.service(name),
        o.job(name),
        o.pvc(name),
    ]


def snapshot(app, objects):
    live = [app.get(obj["kind"], obj["metadata"]["name"]) for obj in objects]
    return [(obj["metadata"]["uid"], obj.get("spec"), obj.get("data")) for obj in live]


def assert_trimming_lands(app, names):
    app.sync(*(obj for name in names for obj in application(name, trimmed=True)))
    for name in names:
        assert app.get("ConfigMap", name, "data") == {"x": "1"}, name
        live = container(app.get("Deployment", name))
        assert live["env"] == ENV[:1] and "livenessProbe" not in live, name


def as_list(objects):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})


def test_what_kubectl_or_a_script_made_is_adopted_unchanged_and_removed_fields_go(app, tmp_path):
    ways = {
        "client": ["apply"],
        "server": ["apply", "--server-side"],
        "create": ["create"],
        "edited": ["apply"],
    }
    ways["script"] = ["create", "--field-manager=some-script"]
    for name, command in ways.items():
        app.kubectl(*command, "-f", "-", input=as_list(application(name, trimmed=name == "edited")))
        app.patch("ConfigMap", name, {"metadata": {"labels": {"theirs": "1"}}}, manager="a-controller")
        app.patch("PersistentVolumeClaim", name, {"spec": {"volumeName": name}}, manager="binder")
    app.kubectl("set", "env", "deployment/edited", "LATER=2")
    app.kubectl("patch", "configmap/edited", "-p", '{"data": {"y": "2"}}')
    probe = {
        "op": "add",
        "path": "/spec/template/spec/containers/0/livenessProbe",
        "value": {"httpGet": {"port": 80}},
    }
    app.patch("Deployment", "edited", [probe], type="json", manager="kubectl-edit")
    app.kubectl("rollout", "restart", "deployment/client")
    objects = [obj for name in ways for obj in application(name)]
    app.kubectl("create", "-f", "-", input=json.dumps(o.deployment("retagged", image="nginx")))
    app.kubectl("set", "image", "deployment/retagged", "app=nginx:1.27")
    objects.append(o.deployment("retagged"))
    before = snapshot(app, objects)

    app.commit(*objects)
    app.cli("diff")
    assert f"adopted ConfigMap {app.namespace}/client" in app.cli("sync")

    assert snapshot(app, objects) == before
    assert "last-applied" not in json.dumps(app.get("ConfigMap", "client"))
    app.assert_quiet(tmp_path)
    assert_trimming_lands(app, ways)
    assert all(app.get("ConfigMap", name, "metadata", "labels", "theirs") for name in ways)


def test_diff_shows_what_adoption_will_remove_and_data_given_by_hand_stays(app):
    app.kubectl("apply", "-f", "-", input=json.dumps(o.config_map("applied", x="1", stale="2")))
    app.kubectl("create", "configmap", "typed", "--from-literal=x=1", "--from-literal=precious=2")
    app.commit(o.config_map("applied", x="1"), o.config_map("typed", x="1"))

    shown = app.cli("diff", status=1)
    assert "-  stale:" in shown and "precious" not in shown
    app.cli("sync")
    assert app.get("ConfigMap", "applied", "data") == {"x": "1"}
    assert app.get("ConfigMap", "typed", "data") == {"x": "1", "precious": "2"}


def test_a_helm_release_is_named_and_handed_over_by_approval(app, tools, environment, tmp_path):
    ways = {"server-side": "true", "client-side": "false"}
    for name, server_side in ways.items():
        chart = {"apiVersion": "v2", "name": name, "version": "1.0.0"}
        write_files(tmp_path / name, {"Chart.yaml": chart, "templates/all.yaml": application(name)})
        install = [
            tools / "helm",
            "install",
            name,
            tmp_path / name,
            "-n",
            app.namespace,
            f"--server-side={server_side}",
        ]
        subprocess.run(install, env=environment(), check=True, capture_output=True)
    objects = [obj for name in ways for obj in application(name)]
    before = snapshot(app, objects)

    mark = app.server.audit_mark()
    said = app.sync(*objects, status=1)
    assert all(f"Helm release {app.namespace}/{name}" in said for name in ways)
    assert {request.resource for request in app.server.writes(mark) if request.code < 300} == {"secrets"}

    app.cli("sync", "--approve")
    assert snapshot(app, objects) == before
    assert_trimming_lands(app, ways)


def test_objects_of_fleet_flux_and_argo_cd_are_named_and_handed_over_by_opt_in(app):
    flux = {
        "kustomize.toolkit.fluxcd.io/name": "apps",
        "kustomize.toolkit.fluxcd.io/namespace": app.namespace,
    }
    release = {"meta.helm.sh/release-name": "shop", "meta.helm.sh/release-namespace": app.namespace}
    tools = {
        "fleetagent": (
            {"annotations": release | {"objectset.rio.cattle.io/id": "default-shop"}},
            "Fleet (default-shop)",
        ),
        "kustomize-controller": ({"labels": flux}, f"Flux's Kustomization {app.namespace}/apps"),
        "argocd-controller": (
            {"annotations": {"argocd.argoproj.io/tracking-id": "shop:/ConfigMap:a/b"}},
            "application shop",
        ),
        "argocd-application-controller": (
            {"labels": {"app.kubernetes.io/instance": "old"}},
            "application old",
        ),
    }
    record = {"owner": "helm", "name": "shop", "status": "deployed"}
    app.server.create(o.secret("sh.helm.release.v1.shop.v1", app.namespace, labels=record))
    for manager, (marks, _) in tools.items():
        for obj in application(manager):
            marked = deep_merge(obj, {"metadata": marks | {"namespace": app.namespace}})
            (app.server.apply if manager == "kustomize-controller" else app.server.create)(
                marked, manager=manager
            )
    objects = [obj for manager in tools for obj in application(manager)]
    before = snapshot(app, objects)

    said = app.sync(*objects, status=1)
    assert [claim for _, claim in tools.values() if claim not in said] == []

    app.sync(*(deep_merge(obj, {"metadata": {"annotations": {OURS + "adopt": "true"}}}) for obj in objects))
    assert snapshot(app, objects) == before
    assert "fluxcd" not in json.dumps(app.get("ConfigMap", "kustomize-controller"))
    assert_trimming_lands(app, tools)


def test_a_controllers_child_is_claimed_and_an_uninstalled_release_claims_nothing(app):
    parent = app.server.create(o.service("parent", app.namespace))
    owner = {
        "apiVersion": "v1",
        "kind": "Service",
        "name": "parent",
        "uid": parent["metadata"]["uid"],
        "controller": True,
    }
    app.server.create(
        deep_merge(o.config_map("child", app.namespace), {"metadata": {"ownerReferences": [owner]}})
    )
    release = {"meta.helm.sh/release-name": "gone", "meta.helm.sh/release-namespace": app.namespace}
    app.server.create(o.config_map("left", app.namespace, annotations=release), manager="helm")

    assert "controlled by Service parent" in app.sync(
        o.config_map("child", x="1"), o.config_map("left", x="1"), status=1
    )
    assert [app.get("ConfigMap", name, "data") for name in ("child", "left")] == [None, {"x": "1"}]
