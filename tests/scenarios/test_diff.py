"""`diff` says what `sync` would do."""

from tests.support import objects as o


def test_a_hold_that_only_the_live_object_shows_and_a_misnamed_kind(app):
    app.sync(o.config_map("stays"), o.config_map("guarded"), o.config_map("goes"))
    app.patch(
        "ConfigMap", "guarded", {"metadata": {"annotations": {"reconciler.gitops/allow-deletion": "false"}}}
    )
    app.commit(
        o.config_map("stays"),
        o.manifest("extensions/v1beta1", "Ingress", "a"),
        o.manifest("v1", "Configmap", "b"),
    )

    printed = app.cli("diff", status=2)
    assert f"hold ConfigMap {app.namespace}/guarded" in printed
    assert f"delete ConfigMap {app.namespace}/goes" in printed
    assert "use networking.k8s.io/v1" in printed
    assert "use v1 and ConfigMap" in printed


def test_a_new_object_that_the_server_would_refuse_is_marked(app):
    typo = o.deployment("web")
    typo["spec"]["replica"] = 2
    app.unconfine()
    app.commit(typo, o.config_map("early", f"{app.namespace}-later"))

    printed = app.cli("diff", status=1)
    assert printed.count("it would be refused") == 1
    assert ".spec.replica: field not declared" in printed
    assert f"create ConfigMap {app.namespace}-later/early" in printed
