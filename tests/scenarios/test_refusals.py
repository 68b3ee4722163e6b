"""What the server refuses: immutable fields, repeated keys, kinds that it lacks, and Secrets."""

import base64
import json

from reconciler.api.data import deep_merge
from tests.support import objects as o
from tests.support.admission import webhook
from tests.support.app import OURS, container
from tests.support.wait import until

RECREATE = {OURS + "recreate": "true"}


def test_a_repeated_variable_takes_its_last_value_and_other_repeats_are_named_once(app):
    env = [{"name": "MODE", "value": "first"}, {"name": "MODE", "value": "last"}]
    ports = [{"containerPort": 80, "protocol": "TCP"}] * 2
    mark = app.server.audit_mark()
    said = app.sync(
        o.deployment("env", container={"env": env}),
        o.deployment("ports", container={"ports": ports}),
        status=1,
    )

    assert container(app.get("Deployment", "env"))["env"] == env[1:]
    assert "sets the variable MODE more than once" in said
    assert f"Deployment {app.namespace}/ports" in said and "containerPort=80" in said
    assert len([request for request in app.server.writes(mark) if request.name == "ports"]) == 1


def test_an_immutable_field_is_named_and_only_an_opt_in_recreates_the_object_once(app, tmp_path):
    app.sync(o.job("migrate", image="app:1"))
    first = app.uid("Job", "migrate")
    assert "spec.template: field is immutable" in app.sync(o.job("migrate", image="app:2"), status=1)
    assert app.uid("Job", "migrate") == first

    mark = app.server.audit_mark()
    app.sync(o.job("migrate", image="app:2", annotations=RECREATE))
    assert container(app.get("Job", "migrate"))["image"] == "app:2"
    app.assert_quiet(tmp_path)
    assert [request.name for request in app.server.writes(mark) if request.verb == "delete"] == ["migrate"]


def test_recreation_covers_every_wording_but_spares_data_and_needs_a_valid_replacement(app):
    def objects(new):
        word, marks = ("new" if new else "old"), {"annotations": RECREATE}
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": word}
        labels = {
            "selector": {"matchLabels": {"app": word}},
            "template": {"metadata": {"labels": {"app": word}}},
        }
        service = {
            "type": "NodePort",
            "clusterIP": f"10.96.0.{201 + new}",
            "ports": [{"port": 80, "nodePort": 30017}],
        }
        recreated = [
            o.config_map("frozen", key=word, **marks) | {"immutable": True},
            o.secret("typed", **marks) | {"type": f"example.com/{word}"},
            o.manifest("rbac.authorization.k8s.io/v1", "RoleBinding", "bound", roleRef=role, **marks),
            deep_merge(o.deployment("web", **marks), {"spec": labels}),
            deep_merge(o.service("web", **marks), {"spec": service}),
        ]
        spared = [
            deep_merge(o.pvc("data", **marks), {"spec": {"storageClassName": word}}),
            deep_merge(o.deployment("db", **marks), {"kind": "StatefulSet", "spec": {"serviceName": word}}),
            o.config_map("invalid", data={"not a key" if new else "key": word}, **marks)
            | {"immutable": True},
            o.config_map("wordy", labels={"a": "field is immutable" if new else "b"}, **marks),
            o.job("broken", image="" if new else "app:1", **marks),
        ]
        return recreated, spared

    def uids(group):
        return [app.uid(obj["kind"], obj["metadata"]["name"]) for obj in group]

    recreated, spared = objects(False)
    app.sync(*recreated, *spared)
    old_recreated, old_spared = uids(recreated), uids(spared)
    app.sync(*(obj for group in objects(True) for obj in group), status=1)

    assert uids(spared) == old_spared
    assert [new not in (None, old) for new, old in zip(uids(recreated), old_recreated, strict=True)] == [
        True
    ] * 5


def test_a_headless_service_does_not_silently_stay_so(app):
    app.sync(deep_merge(o.service("db"), {"spec": {"clusterIP": "None"}}))
    app.commit(o.service("db"))
    assert "headless" in app.cli("diff", status=1)
    assert "spec.clusterIP: field is immutable" in app.cli("sync", status=1)
    app.sync(o.service("db", annotations=RECREATE))
    assert app.get("Service", "db", "spec", "clusterIP").startswith("10.")


def test_a_map_of_a_custom_resource_can_be_emptied_or_dropped(app, tmp_path):
    group = f"{app.namespace}.example.com"
    crd, texts = o.crd("Bag", group), {"type": "object", "additionalProperties": {"type": "string"}}
    spec = {"type": "object", "properties": {"values": texts}}
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] = {"type": "object", "properties": {"spec": spec}}
    app.server.create(crd)
    until(lambda: "bags" in app.server.kubectl("api-resources", f"--api-group={group}"))
    later = {"emptied": {"values": {}}, "nulled": {"values": None}, "dropped": {}}

    app.sync(*(o.manifest(f"{group}/v1", "Bag", name, spec={"values": {"a": "1"}}) for name in later))
    app.sync(*(o.manifest(f"{group}/v1", "Bag", name, spec=spec) for name, spec in later.items()))

    assert [name for name in later if app.get(f"Bag.{group}", name, "spec", "values")] == []
    assert all(app.get(f"Bag.{group}", name) for name in later)
    app.assert_quiet(tmp_path)


def test_a_job_that_its_ttl_removed_runs_again_only_when_git_changes_it(app, tmp_path):
    def job(image):
        return deep_merge(o.job("once", image=image), {"spec": {"ttlSecondsAfterFinished": 0}})

    app.commit(job("app:1"), o.job("plain"))
    app.run(state="NotReady")
    uid = app.uid("Job", "plain")
    app.server.delete(
        "Job", "once", app.namespace, propagationPolicy="Foreground"
    )  # As the TTL controller does.
    app.server.delete("Job", "plain", app.namespace, propagationPolicy="Background")
    until(lambda: app.uid("Job", "plain") not in (None, uid))
    app.until("NotReady")
    app.patch("Job", "once", {"metadata": {"finalizers": None}})
    app.daemon.stop()
    app.assert_quiet(tmp_path)
    assert app.get("Job", "once") is None
    app.sync(job("app:2"), o.job("plain"))
    assert app.get("Job", "once")


def test_a_resource_listed_before_its_crd_is_previewed_applied_and_then_quiet(app, tmp_path):
    group = f"{app.namespace}.example.com"
    crd = o.crd("Gadget", group)
    fields = {
        "operator": {"type": "string", "enum": ["EQUALS"]},
        "replicas": {"type": "integer"},
        "note": {"type": "string"},
    }
    schema = {"type": "object", "properties": {"spec": {"type": "object", "properties": fields}}}
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] = schema

    def commit(**spec):
        gadget = o.manifest(f"{group}/v1", "Gadget", "g", app.namespace, spec={"operator": "=", **spec})
        app.repo.commit(
            {
                "a.yaml": gadget,
                "b.yaml": json.dumps(crd, indent=1).replace('"EQUALS"', "=").join(("# \n", "")),
            }
        )

    app.unconfine()
    commit(note=None, replicas=3)
    mark = app.server.audit_mark()
    assert f"create Gadget {app.namespace}/g" in app.cli("diff", status=1)
    assert app.server.writes(mark) == []
    app.cli("sync", "--wait")
    app.assert_quiet(tmp_path)

    fields["added"] = {"type": "string"}
    commit(added="with its schema")
    app.cli("diff", status=1)
    app.cli("sync")
    assert app.get(f"Gadget.{group}", "g", "spec") == {"operator": "=", "added": "with its schema"}


def test_a_resource_follows_a_crd_from_elsewhere_and_the_loss_of_that_stays_local(app):
    group = f"{app.namespace}.example.com"
    app.commit(o.manifest(f"{group}/v1", "Gizmo", "g"), o.config_map("a"))
    assert "install its CRD" in app.run(state="ErrApplied")["message"]
    assert app.get("ConfigMap", "a")

    crd = app.server.create(o.crd("Gizmo", group))
    app.until("Ready")
    app.deploy(o.config_map("a"))
    until(lambda: app.get(f"Gizmo.{group}", "g") is None)

    mark = app.server.audit_mark()
    app.server.delete(crd["kind"], crd["metadata"]["name"])
    until(lambda: any(request.code == 404 for request in app.server.requests(mark)))
    app.deploy(o.config_map("a", key="later"))
    assert "reconciler_cluster_unreachable{" not in app.daemon.metrics()


def test_a_refused_secret_is_named_but_never_quoted(app, tmp_path):
    marker = "s3cr3t-marker"
    refused = [
        o.secret("echoed", key=marker),
        o.secret("mistyped", key=marker) | {"immutable": marker},
        o.secret("registry", data={".dockerconfigjson": marker}) | {"type": "kubernetes.io/dockerconfigjson"},
    ]
    number = o.manifest("v1", "Secret", "number", stringData={"key": marker, "port": 5432})

    def echo(obj):
        return obj["metadata"]["name"] == "echoed" and f"{obj} {base64.b64decode(obj['data']['key'])}"

    with webhook(app.server, app.namespace, tmp_path, o.secret("probe"), echo):
        app.commit(*refused)
        said = app.cli("diff", status=1)
        message = app.run("--log-level", "debug", state="ErrApplied")["message"]
        assert all(f"Secret {app.namespace}/{obj['metadata']['name']}" in message for obj in refused)
        said += json.dumps(app.daemon.status())
        app.commit(number)
        until(lambda: "Secret number" in json.dumps(app.daemon.status()))
    said += json.dumps(app.daemon.status()) + app.daemon.metrics() + app.daemon.log
    assert marker not in said and base64.b64encode(marker.encode()).decode()[:16] not in said
