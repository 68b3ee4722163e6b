"""Hooks behave as they do under Helm and Argo CD: their order, their namespaces, and the words that Helm ignores."""

import subprocess

from tests.support import objects as o
from tests.support.bundles import Space, chart, hook, raw, until_message
from tests.support.wait import until

HOOK = "helm.sh/hook"
WAVE = "argocd.argoproj.io/sync-wave"


def test_order_and_ignored_words_give_what_helm_gives(app, server, environment):
    theirs = server.create(o.namespace(f"{app.namespace}-helm"))["metadata"]["name"]

    def version(number, *objects):
        def on(weight, policy="never"):
            given = {
                HOOK: "pre-install,pre-upgrade",
                f"{HOOK}-weight": weight,
                f"{HOOK}-delete-policy": policy,
            }
            return {"annotations": given}

        hooks = [
            o.config_map("b", v=number, **on("1.5")),
            o.service_account("b", **on("0")),
            o.manifest("rbac.authorization.k8s.io/v1", "Role", "a", **on(" 7")),
            o.secret("c", **on("soon")),
            o.config_map("z", **on("-1")),
            o.config_map("odd", annotations={HOOK: "pre-install,before-removal"}),
        ]
        app.repo.commit(chart("app", {"hooks": hooks, "objects": [o.config_map("app", v=number), *objects]}))
        mark = server.audit_mark()
        command = ["helm", "upgrade", "--install", "app", app.repo.path / "app", "--namespace", theirs]
        subprocess.run(command, env=environment(), check=True, capture_output=True, timeout=90)
        printed = app.cli("sync")
        ours, helms = (
            [(r.resource, r.name) for r in server.writes(mark, agent) if r.name and len(r.name) == 1]
            for agent in ("reconciler", "Helm")
        )
        assert ours == helms and len(ours) == 5
        return printed

    policies = [
        o.config_map(word, annotations={"helm.sh/resource-policy": word}) for word in ("delete", "kep")
    ]
    printed = version("1", *policies)
    for words in (
        "counts as 0",
        "has a word that has no effect",
        "Helm knows only keep",
        "taken to mean keep",
    ):
        assert words in printed
    assert "before-removal" in printed

    version("2")
    space = Space(server, app.namespace)
    assert space.data("b") == Space(server, theirs).data("b") == {"v": "2"}
    assert space.names("ConfigMap") == Space(server, theirs).names("ConfigMap") | {"kep"}


def test_a_hook_can_be_in_a_namespace_that_its_bundle_declares(app, server):
    own = f"{app.namespace}-own"
    app.unconfine()
    before = o.config_map("before", own, annotations={"argocd.argoproj.io/hook": "PreSync"})
    app.sync(o.namespace(own, labels={"team": "shop"}), before, o.config_map("plain", own))
    assert Space(server, own).names("ConfigMap") == {"before", "plain"}
    assert server.get("Namespace", own)["metadata"]["labels"]["team"] == "shop"


def test_an_object_becomes_a_hook_and_an_object_again(app):
    space = Space(app.server, app.namespace)

    def deploy(number, *objects):
        return app.repo.commit(raw("app", o.config_map("app", v=number), *objects))

    def settings(name, number, events=None):
        return o.config_map(name, v=number, annotations=events and {HOOK: events})

    deploy("1", settings("now", "1"), settings("later", "1"), settings("both", "1"), o.job("migrate"))
    app.start()
    job = space.finish("migrate")
    app.until("Ready")
    uids = [space.uid("ConfigMap", name) for name in ("now", "later", "both")]

    hooks = [
        settings("now", "2", "pre-upgrade"),
        settings("later", "2", "post-delete"),
        hook("migrate", "pre-upgrade"),
    ]
    deploy("2", *hooks, settings("both", "2"), settings("both", "2", "pre-upgrade"))
    assert space.finish("migrate") != job
    app.until("Ready")
    assert [space.data(name)["v"] for name in ("app", "now", "later", "both")] == ["2", "2", "1", "2"]

    deploy("3", settings("now", "3"), hooks[1], settings("both", "3"), o.job("migrate", image="other:1"))
    space.finish("migrate")
    app.until("Ready")
    assert space.data("now") == {"v": "3"} and HOOK not in app.get(
        "ConfigMap", "now", "metadata", "annotations"
    )
    assert [space.uid("ConfigMap", name) for name in ("now", "later", "both")] == uids

    app.repo.commit({"app": None} | raw("other", o.config_map("other")))
    app.until_data("later", {"v": "2"})


def test_sync_hooks_run_in_their_waves_once_across_a_restart(app):
    space = Space(app.server, app.namespace)

    def sync_hook(wave):
        policy = {"argocd.argoproj.io/hook-delete-policy": "HookSucceeded"}
        return {"annotations": {"argocd.argoproj.io/hook": "Sync", WAVE: wave, **policy}}

    objects = [
        o.service_account("migrator", **sync_hook("-1")),
        o.deployment("db"),
        o.job("migrate", **sync_hook("1")),
        o.config_map("beside", annotations={WAVE: "1"}),
        o.deployment("web", annotations={WAVE: "2"}),
        o.job("warm", **sync_hook("3")),
    ]
    app.repo.commit(raw("app", *objects))
    running = app.start()

    until_message(running, "app", "db to be ready")
    assert space.get("ServiceAccount", "migrator") and not space.names("Job")
    space.make_ready("db")
    until_message(running, "app", "hook Job")
    assert space.get("ConfigMap", "beside") and not space.get("Deployment", "web")
    migration = space.finish("migrate")
    until_message(running, "app", "web to be ready")

    running.kill()
    running.start()
    space.make_ready("web")
    until(lambda: space.get("Job", "warm"))
    assert space.uid("Job", "migrate") == migration and space.get("ServiceAccount", "migrator")
    space.finish("warm")
    app.until("Ready")
    until(lambda: not (space.names("Job") or space.get("ServiceAccount", "migrator")))
