"""`healthCheckExprs`, `diff.ignore` and Flux's mark that turns drift detection off, on a real server."""

from tests.support import objects as o
from tests.support.wait import until

MARK = "helm.toolkit.fluxcd.io/driftDetection"


def checking(**expressions):
    return {"healthCheckExprs": [{"apiVersion": "apps/v1", "kind": "Deployment", **expressions}]}


def test_health_follows_the_expressions_and_a_change_to_them_writes_no_object(app):
    def until_message(text):
        until(lambda: text in str(app.daemon.status()), describe=app.daemon.status)

    web = o.deployment("web")
    app.commit(web, options=checking(current="status.replicas == 2", failed="status.replicas == 3"))
    app.run(state="NotReady")
    app.patch("Deployment", "web", {"status": {"replicas": 3}}, subresource="status")
    until_message("failed is true")
    app.patch("Deployment", "web", {"status": {"replicas": 2}}, subresource="status")
    app.until("Ready")

    version = app.get("Deployment", "web", "metadata", "resourceVersion")
    app.commit(web, options=checking(current="status.replicas == 5"))
    until_message("current is false")
    app.commit(web, options=checking(current="status.replicas + 1 == 3"))
    app.until("Ready")
    assert app.get("Deployment", "web", "metadata", "resourceVersion") == version
    app.daemon.stop()
    app.cli("sync", "--wait")


def test_a_bad_expression_fails_the_bundle_before_anything_is_applied(app, cli):
    app.commit(o.config_map("a"), options=checking(current="status.a =="))
    for command in ("sync", "diff"):
        done = cli(command, *app.source)
        assert done.returncode
        assert "healthCheckExprs[0].current is not valid CEL" in done.stdout + done.stderr
    assert app.get("ConfigMap", "a") is None


def test_plan_shows_a_change_to_the_options(app, cli):
    app.commit(o.config_map("a"))
    base = app.repo.head
    app.commit(o.config_map("a"), options=checking(current="true") | {"diff": {"ignore": [{"paths": [""]}]}})
    done = cli("plan", app.repo.url, "--base", base)
    assert "healthCheckExprs" in done.stdout, done.stderr
    assert "ignoreRules" in done.stdout


def test_ignored_drift_stays_until_git_changes(app, tmp_path):
    rules = [
        {"paths": ["/data/a"], "target": {"labelSelector": "tuned"}},
        {"paths": [""], "target": {"name": "whole|gone"}},
    ]

    def objects(value):
        return (
            o.config_map("whole", a=value),
            o.config_map("gone", a=value),
            o.config_map("marked", annotations={MARK: "disabled"}, a=value),
            o.config_map("field", labels={"tuned": "yes"}, a=value, b="git"),
        )

    def values():
        return [app.get("ConfigMap", name, "data", "a") for name in ("whole", "gone", "marked", "field")]

    app.commit(*objects("git"), options={"diff": {"ignore": rules}})
    app.run()
    app.delete("ConfigMap", "gone")
    for name in ("whole", "marked"):
        app.patch("ConfigMap", name, {"data": {"a": "live"}})
    app.patch("ConfigMap", "field", {"data": {"a": "live", "b": "live"}})
    app.until_data("field", {"a": "live", "b": "git"})
    app.until("Ready")
    app.daemon.stop()
    app.assert_quiet(tmp_path)
    assert values() == ["live", None, "live", "live"]

    app.commit(*objects("new"))
    app.cli("diff", status=1)
    app.run()
    assert values() == ["new"] * 4

    app.patch("ConfigMap", "whole", {"data": {"a": "live"}})
    app.commit(*objects("new"), options={"diff": {"ignore": []}})
    app.until_data("whole", {"a": "new"})


def test_a_label_on_the_live_object_stops_repairs_while_it_is_there(app):
    app.commit(o.config_map("a", key="git"), o.config_map("witness", key="git"))
    app.run()
    app.patch("ConfigMap", "a", {"metadata": {"labels": {MARK: "disabled"}}, "data": {"key": "live"}})
    app.patch("ConfigMap", "witness", {"data": {"key": "live"}})
    app.until_data("witness", {"key": "git"})
    app.cli("diff")
    assert app.get("ConfigMap", "a", "data") == {"key": "live"}
    app.patch("ConfigMap", "a", {"metadata": {"labels": {MARK: None}}})
    app.until_data("a", {"key": "git"})
