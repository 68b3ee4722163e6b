"""The Patch pseudo-resource, which edits an object that something else owns."""

from tests.support import objects as o
from tests.support.app import OURS
from tests.support.wait import until


def patch(name, *ops, kind="ConfigMap", api_version="reconciler.gitops/v1", **metadata):
    return o.manifest(
        api_version, "Patch", name, patch={"apiVersion": "v1", "kind": kind, "ops": list(ops)}, **metadata
    )


def add(path, value):
    return {"op": "add", "path": path, "value": value}


def test_a_patch_is_sent_only_to_change_something_and_its_removal_changes_nothing(app, tmp_path):
    for name in ("theirs", "guarded"):
        app.server.create(o.config_map(name, app.namespace, key="theirs"))
    app.server.create(o.service_account("robot", app.namespace) | {"imagePullSecrets": [{"name": "old"}]})
    app.sync(
        o.config_map("ours"),
        patch("theirs", add("/data/added", "1"), api_version="eno.azure.io/v1"),
        patch("guarded", {"op": "test", "path": "/data/key", "value": "other"}, add("/data/added", "1")),
        patch("absent", add("/data", {})),
        patch("robot", add("/imagePullSecrets/-", {"name": "new"}), kind="ServiceAccount"),
    )
    app.assert_quiet(tmp_path)
    app.sync(o.config_map("ours"))

    assert app.get("ConfigMap", "theirs", "data") == {"key": "theirs", "added": "1"}
    assert app.get("ConfigMap", "theirs", "metadata", "labels") is None
    assert app.get("ConfigMap", "guarded", "data") == {"key": "theirs"}
    assert app.get("ConfigMap", "absent") is None
    assert app.get("ServiceAccount", "robot", "imagePullSecrets") == [{"name": "old"}, {"name": "new"}]


def test_a_patch_reaches_a_target_that_comes_later_and_is_made_again_if_undone(app):
    checks = {OURS + "readiness": "self.data.added == '1'", OURS + "reconcile-interval": "1s"}
    app.server.create(o.config_map("undone", app.namespace, key="theirs"))
    app.commit(
        patch("late", add("/data/added", "1")), patch("undone", add("/data/added", "1"), annotations=checks)
    )
    app.run()
    app.server.create(o.config_map("late", app.namespace, key="theirs"))
    app.patch("ConfigMap", "undone", {"data": {"added": None}})
    for name in ("late", "undone"):
        app.until_data(name, {"key": "theirs", "added": "1"})


def test_a_deleting_patch_is_held_and_an_approval_covers_one_uid(app, cli):
    def held():
        return [request["id"] for request in app.daemon.targets()[0]["held"]]

    app.server.create(o.config_map("doomed", app.namespace))
    app.commit(patch("doomed", add("/metadata/deletionTimestamp", "now")))
    app.run("--resync", "300ms", state="Modified")
    first = until(held)
    assert app.get("ConfigMap", "doomed")
    assert cli("approve", "--yes").returncode == 0
    until(lambda: app.get("ConfigMap", "doomed") is None)

    app.server.create(o.config_map("doomed", app.namespace))
    until(lambda: held() not in ([], first))
    assert app.get("ConfigMap", "doomed")
