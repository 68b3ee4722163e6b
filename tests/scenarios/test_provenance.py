"""The ledger knows where each object came from, for rollbacks, delete hooks and claims."""

import pytest

from tests.support import objects as o
from tests.support.bundles import Space, hook, raw, until_message
from tests.support.fleets import Fleet, document, gated
from tests.support.removals import ALLOW, ORPHAN, alive, held, ledger_secrets, synced, waiting
from tests.support.wait import until

ATOMIC = {"atomic": True, "timeoutSeconds": 2}
OTHER = raw("other", o.config_map("other"))


@pytest.mark.parametrize("restart", [False, True])
def test_a_rollback_deletes_only_what_its_release_created(restart, cli, app, server, namespace):
    moved, adopted, created = (o.secret(name, key="v") for name in ("moved", "adopted", "created"))
    before = raw("infra", o.config_map("infra"), moved) | raw("web", o.config_map("web", v="1"))
    app.repo.commit(before)
    server.create(o.secret("adopted", namespace, by_hand="x"))
    app.run()
    uids = alive(server, "Secret", namespace)
    bad = raw("web", o.config_map("web", v="2"), moved, adopted, created)
    app.repo.commit(raw("infra", o.config_map("infra")) | bad)
    app.until("Ready")
    if restart:
        app.daemon.kill()
        app.run()

    assert cli("rollback", "repo-web").returncode == 0

    until(lambda: alive(server, "Secret", namespace) == uids)
    assert held(app.daemon.status()) == {}
    until(lambda: "labels" not in app.get("Secret", "adopted", "metadata"))
    app.repo.commit(before)
    app.until("Ready")
    assert alive(server, "Secret", namespace) == uids


def test_an_atomic_rollback_after_a_restart_deletes_what_the_earlier_process_created(app, server, namespace):
    server.create(o.config_map("found", namespace))
    objects = o.config_map("found"), o.config_map("created"), o.deployment("web")
    app.repo.commit(raw("app", *objects, helm=ATOMIC | {"timeoutSeconds": 6}))
    app.start()
    until(lambda: app.get("Deployment", "web"))
    app.daemon.kill()

    assert "rolled back" in app.cli("sync", status=1)

    assert alive(server, "ConfigMap", namespace).keys() == {"found"} and not app.get("Deployment", "web")


def test_an_atomic_rollback_after_a_lost_ledger_deletes_nothing_that_was_running(cli, app, server, namespace):
    app.repo.commit(raw("app", o.config_map("running"), helm=ATOMIC))
    app.cli("sync")
    app.delete("Secret", *ledger_secrets(server, namespace))

    app.repo.commit(raw("app", o.config_map("running"), o.deployment("new"), helm=ATOMIC))

    assert held(synced(cli, *app.source, "--approve", status=1)) == {}
    assert app.get("ConfigMap", "running") and not app.get("Deployment", "new")


def test_a_rollback_over_two_releases_keeps_track_of_what_the_first_created(cli, app, server, namespace):
    app.commit(gated("1"))
    app.run(state="NotReady")
    app.patch("ConfigMap", "app", {"data": {"healthy": "1"}})
    app.until("Ready")
    app.deploy(gated("2"), o.config_map("second"), state="NotReady")
    app.deploy(gated("3"), o.config_map("second"), o.config_map("third"), state="NotReady")

    assert cli("rollback", "repo").returncode == 0

    until(lambda: not app.get("ConfigMap", "third"))
    assert app.get("ConfigMap", "second")
    app.commit(gated("1"))
    assert until(lambda: held(app.daemon.status())).keys() == {"second"}


DELETE_HOOKS = hook("before", "pre-delete"), hook("after", "post-delete")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"annotations": ORPHAN}, None),
        ({"labels": {"reconciler.gitops/repo": "another"}}, None),
        ({"annotations": {ALLOW: "false"}}, "its annotation asks for approval"),
    ],
    ids=["kept", "handed over", "held"],
)
def test_delete_hooks_do_not_run_for_objects_that_stay(change, reason, cli, app, server, namespace):
    app.repo.commit(raw("app", *DELETE_HOOKS, o.config_map("app")) | OTHER)
    app.cli("sync")
    app.patch("ConfigMap", "app", {"metadata": change})

    app.repo.commit({"app": None})

    assert held(synced(cli, *app.source)).get("app") == reason
    assert app.get("ConfigMap", "app") and alive(server, "Job", namespace) == {}


def test_delete_hooks_wait_for_the_approval_of_what_is_held(cli, app, server, namespace):
    asks = o.config_map("asks", annotations={ALLOW: "false"})
    app.repo.commit(raw("app", *DELETE_HOOKS, asks, o.config_map("plain")) | OTHER)
    app.run()
    space = Space(server, namespace)

    app.repo.commit({"app": None})
    until(lambda: "delete hooks come first" in waiting(app.daemon.status()).get("plain", ""))
    assert space.names("Job") == set()

    cli("approve", "--yes")
    space.finish("before")
    space.finish("after")
    assert space.names("ConfigMap") == {"other"}


def test_a_bundle_of_hooks_alone_runs_none_after_a_change_of_branch(app, server, namespace):
    app.repo.commit(raw("app", *DELETE_HOOKS) | OTHER)
    app.cli("sync")
    app.repo.git("switch", "--create", "experiment")
    app.repo.commit({"app": None})

    app.cli("sync", "--timeout", "20s")

    assert alive(server, "Job", namespace) == {}


@pytest.mark.parametrize("able", [False, True])
def test_another_repositorys_claim_counts_only_once_it_has_applied_the_object(
    able, daemon, repo, make_repo, server, tmp_path
):
    fleet, tenant, contested = (
        Fleet(server, tmp_path, repo, {"one": {}}),
        make_repo("tenant"),
        o.secret("key"),
    )
    account = {} if able else {"serviceAccount": "without-rights"}
    fleet.extra = [
        document("GitRepo", "tenant", repo=tenant.url, targets=[{"clusterSelector": {}}], **account)
    ]
    fleet.write()
    space = Space(server, fleet.namespaces["one"])
    repo.commit({"a.yaml": o.config_map("a"), "key.yaml": contested})
    tenant.commit({"a.yaml": o.config_map("tenant")})
    running = daemon("--config", fleet.path)
    running.until_state("shop", "Ready")
    uid = space.uid("Secret", "key")
    running.until_state("tenant", "ErrApplied", tenant.commit({"key.yaml": contested}))

    repo.commit({"key.yaml": None})

    if able:
        running.until_state("tenant", "Ready")
        running.until_state("shop", "Ready", repo.head)
        assert space.uid("Secret", "key") == uid
    else:
        assert until_message(running, "shop", "has not been able to apply it")["held"]
    tenant.commit({"key.yaml": None})
    until(lambda: space.get("Secret", "key") is None, describe=running.status)


def test_a_bundle_that_is_installed_again_runs_its_install_hook_again(cli, app):
    setup = o.config_map("setup", annotations={"helm.sh/hook": "pre-install"})
    files = raw("app", setup, o.config_map("app"))
    app.repo.commit(files | OTHER)
    app.cli("sync")
    first = app.uid("ConfigMap", "setup")
    app.repo.commit({"app": None})
    app.cli("sync")

    app.repo.commit(raw("app", setup | {"data": {"run": "2"}}, o.config_map("app")))
    app.cli("sync")

    assert app.uid("ConfigMap", "setup") != first


def test_a_namespace_that_another_bundle_declares_too_does_not_cancel_delete_hooks(
    cli, app, server, namespace
):
    app.unconfine()
    shared = {"defaultNamespace": f"{namespace}-shop", "namespaceLabels": {"team": "shop"}}
    farewell = o.config_map("farewell", annotations={"helm.sh/hook": "pre-delete"})
    app.repo.commit(
        raw("app", farewell, o.config_map("app"), **shared) | raw("b", o.config_map("b"), **shared)
    )
    synced(cli, *app.source)

    app.repo.commit({"app": None})
    synced(cli, *app.source)

    assert alive(server, "ConfigMap", f"{namespace}-shop").keys() == {"b", "farewell"}
