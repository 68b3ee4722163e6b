"""`helm.atomic` and `helm.timeoutSeconds`."""

from tests.support import objects as o
from tests.support.bundles import Space, hook, raw, states, until_message
from tests.support.wait import until

ATOMIC = {"atomic": True, "timeoutSeconds": 1}


def settings(colour):
    return o.config_map("settings", colour=colour)


def test_sync_undoes_a_failed_install_and_a_failed_upgrade(cli, repo, server, namespace):
    space = Space(server, namespace)
    found = server.create(o.config_map("found", namespace))["metadata"]["uid"]

    def sync(*objects):
        repo.commit(raw("app", *objects, helm=ATOMIC))
        done = cli("sync", repo.url, "--namespace", namespace, "-o", "json")
        return done.returncode, *states(done)["repo-app"]

    status, state, message = sync(settings("red"), o.config_map("found"), o.deployment("web"))
    assert (status, state) == (1, "ErrApplied")
    assert message == f"rolled back, because not ready after 1 seconds: Deployment {namespace}/web"
    assert (space.names("ConfigMap"), space.names("Deployment")) == ({"found"}, set())
    assert space.uid("ConfigMap", "found") == found

    assert sync(settings("red"))[:2] == (0, "Ready")
    status, _, message = sync(settings("blue"), o.service("web", port=0), o.config_map("new"))
    assert status == 1 and "rolled back, because Service" in message
    assert (space.data("settings"), space.names("ConfigMap")) == ({"colour": "red"}, {"found", "settings"})

    mark = server.audit_mark()
    assert cli("sync", repo.url, "--namespace", namespace).returncode == 1
    assert server.writes(mark) == []


def test_the_daemon_rolls_back_each_failure_and_a_revert_clears_it(daemon, repo, server, namespace):
    space = Space(server, namespace)
    undo = hook("undo", "pre-rollback", delete="hook-succeeded")
    good = raw("app", settings("red"), undo, helm=ATOMIC)
    repo.commit(good)
    running = daemon(repo.url, "--namespace", namespace)
    running.until_state("app", "Ready")

    for name in ("first", "second"):
        repo.commit(raw("app", settings(name), o.deployment(name), helm=ATOMIC))
        until_message(running, "app", f"Deployment {namespace}/{name}")
        space.finish("undo")
        until(lambda: space.data("settings") == {"colour": "red"} and not space.names("Deployment"))
        assert running.until_state("app", "ErrApplied")["message"].startswith("rolled back")

    running.until_state("app", "Ready", repo.commit(good))
    assert not space.names("Job")


def test_a_rollback_spares_an_object_that_moved_in_from_another_bundle(daemon, repo, server, namespace):
    space = Space(server, namespace)
    repo.commit(raw("old", settings("red"), o.config_map("stays")))
    running = daemon(repo.url, "--namespace", namespace)
    running.until_state("old", "Ready")
    uid = space.uid("ConfigMap", "settings")

    repo.commit(
        raw("old", o.config_map("stays")) | raw("new", settings("red"), o.deployment("web"), helm=ATOMIC)
    )
    until_message(running, "new", "rolled back")
    until(lambda: not space.names("Deployment") and not running.targets("new")[0]["modified"])
    assert space.uid("ConfigMap", "settings") == uid


def test_a_timeout_fails_a_release_but_does_not_run_while_it_waits_its_turn(
    daemon, cli, repo, server, namespace
):
    space = Space(server, namespace)
    slow = raw("db", o.deployment("db"), hook("seed", "post-install"), helm={"timeoutSeconds": 2})
    repo.commit(
        slow
        | raw(
            "app",
            o.deployment("web"),
            helm={"atomic": True, "timeoutSeconds": 2},
            dependsOn=[{"name": "repo-db"}],
        )
    )

    done = cli("sync", repo.url, "--namespace", namespace, "--timeout", "60s", "-o", "json")
    assert done.returncode == 1 and "time ran out" not in done.stderr
    assert states(done)["repo-db"] == ("ErrApplied", f"not ready after 2 seconds: Deployment {namespace}/db")

    running = daemon(repo.url, "--namespace", namespace)
    running.until_state("db", "ErrApplied")
    space.make_ready("db")
    space.finish("seed")
    space.make_ready("web")
    running.until_state("", "Ready")
