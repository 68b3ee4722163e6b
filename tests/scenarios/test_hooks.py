"""Helm's and Argo CD's hooks, on a real server whose Jobs the test ends."""

from tests.support import objects as o
from tests.support.bundles import Space, chart, hook, raw, until_message
from tests.support.wait import until


def settings(colour):
    return o.config_map("settings", colour=colour)


def test_install_repair_and_upgrade_each_run_only_their_own_hooks(daemon, repo, server, namespace):
    space = Space(server, namespace)
    hooks = [hook("install", "pre-install"), hook("upgrade", "pre-upgrade"), hook("test", "test")]
    repo.commit(chart("app", {"hooks": hooks, "map": settings("red")}))
    running = daemon(repo.url, "--namespace", namespace)

    until_message(running, "app", "waiting for the pre-install hook")
    assert space.data("settings") is None
    install = space.finish("install")
    running.until_state("app", "Ready")
    server.delete("ConfigMap", "settings", namespace)
    until(lambda: space.data("settings"))
    assert space.names("Job") == {"install"}

    commit = repo.commit({"app/templates/map.yaml": settings("blue")})
    until_message(running, "app", "waiting for the pre-upgrade hook")
    assert space.data("settings") == {"colour": "red"}
    space.finish("upgrade")
    running.until_state("app", "Ready", commit)
    assert space.data("settings") == {"colour": "blue"}
    assert (space.names("Job"), space.uid("Job", "install")) == ({"install", "upgrade"}, install)


def test_a_bundle_with_no_pre_install_hook_is_still_upgraded(daemon, repo, server, namespace):
    space = Space(server, namespace)
    hooks = [hook("seed", "post-install"), hook("migrate", "pre-upgrade")]
    repo.commit(raw("app", *hooks, settings("red")))
    running = daemon(repo.url, "--namespace", namespace)
    seed = space.finish("seed")
    running.until_state("app", "Ready")

    commit = repo.commit(raw("app", *hooks, settings("blue")))
    space.finish("migrate")
    running.until_state("app", "Ready", commit)
    assert space.uid("Job", "seed") == seed


def test_hooks_run_by_weight_once_across_a_restart_and_clean_up(daemon, repo, server, namespace):
    space = Space(server, namespace)
    hooks = [
        hook("a-last", "pre-install", weight=10),
        hook("b-second", "pre-install", weight=9, delete="hook-succeeded"),
        hook("c-first", "pre-install", weight=-1, ttlSecondsAfterFinished=0),
    ]
    repo.commit(raw("app", *hooks, settings("red")))
    running = daemon(repo.url, "--namespace", namespace)

    lost = until(lambda: space.uid("Job", "c-first"))
    server.delete("Job", "c-first", namespace, propagationPolicy="Background")
    assert space.finish("c-first") != lost  # It went with its outcome unknown, so it ran again.
    until_message(running, "app", "b-second")
    assert space.names("Job") == {"b-second", "c-first"}
    second = space.uid("Job", "b-second")

    running.kill()
    server.delete("Job", "c-first", namespace, propagationPolicy="Background")  # As its TTL would.
    running.start()
    until_message(running, "app", "b-second")
    assert space.finish("b-second") == second
    space.finish("a-last")
    running.until_state("app", "Ready")
    until(lambda: space.names("Job") == {"a-last"})


def test_a_failed_hook_holds_its_release_until_a_commit(daemon, cli, repo, server, namespace):
    space = Space(server, namespace)
    policy = "hook-succeeded,hook-failed"

    def release(colour, image):
        return raw("app", hook("migrate", "pre-upgrade", delete=policy, image=image), settings(colour))

    repo.commit(release("red", "tool:1"))
    running = daemon(repo.url, "--namespace", namespace)
    running.until_state("app", "Ready")
    repo.commit(release("blue", "tool:2"))
    space.finish("migrate", failed=True)
    assert "pre-upgrade hook Job" in running.until_state("app", "ErrApplied")["message"]
    until(lambda: not space.names("Job"))

    running.stop()
    done = cli("sync", repo.url, "--namespace", namespace)
    assert done.returncode == 1 and "commit a fix" in done.stderr
    assert (space.names("Job"), space.data("settings")) == (set(), {"colour": "red"})

    running.start()
    repo.commit(release("blue", "typo:3"))
    never_started = until(lambda: space.uid("Job", "migrate"))
    repo.commit(release("blue", "tool:3"))
    at_work = until(lambda: (uid := space.uid("Job", "migrate")) != never_started and uid)
    space.set_status(
        "Job",
        "migrate",
        active=1,
        ready=1,
        startTime=space.get("Job", "migrate")["metadata"]["creationTimestamp"],
    )
    commit = repo.commit(release("green", "tool:4"))
    until_message(running, "app", "an earlier run of the hook")
    assert space.finish("migrate") == at_work
    assert space.finish("migrate") != at_work
    running.until_state("app", "Ready", commit)
    assert space.data("settings") == {"colour": "green"}


def test_delete_hooks_surround_a_removal_and_a_return_installs_again(daemon, repo, server, namespace):
    space = Space(server, namespace)
    hooks = [hook("setup", "pre-install"), hook("backup", "pre-delete"), hook("sweep", "post-delete")]
    app = raw("app", *hooks, settings("red"))
    repo.commit(app | raw("other", o.config_map("other")))
    running = daemon(repo.url, "--namespace", namespace)
    first = space.finish("setup")
    running.until_state("app", "Ready")

    repo.commit({"app": None})
    until(lambda: space.get("Job", "backup"))
    assert space.data("settings") and not space.get("Job", "sweep")
    space.finish("backup")
    until(lambda: space.get("Job", "sweep"))
    assert space.data("settings") is None
    space.finish("sweep", failed=True)
    assert "post-delete hook" in running.until_state("app", "ErrApplied")["message"]
    repo.commit({"README.md": "The next commit ends the error."})
    until(lambda: not running.targets("app"), describe=running.status)

    repo.commit(app)
    assert space.finish("setup") != first
    running.until_state("app", "Ready")

    repo.commit({"app": None})
    space.finish("backup", failed=True)
    [held] = until(lambda: running.targets("app")[0]["held"], describe=running.status)
    assert held["name"] == "settings" and "pre-delete hook" in held["message"]
    assert space.data("settings")


def test_argo_cd_hooks_run_before_and_once_everything_is_ready(daemon, repo, server, namespace):
    space = Space(server, namespace)

    def argo(name, event, **more):
        given = {"hook": event, **more}
        return o.job(
            name, annotations={f"argocd.argoproj.io/{k.replace('_', '-')}": v for k, v in given.items()}
        )

    before = argo("before", "PreSync", hook_delete_policy="HookSucceeded")
    repo.commit(raw("app", before, argo("after", "PostSync"), argo("never", "Skip"), o.deployment("web")))
    running = daemon(repo.url, "--namespace", namespace)

    until_message(running, "app", "before")
    assert not space.get("Deployment", "web")
    space.finish("before")
    until_message(running, "app", "to be ready, for the hooks that follow")
    assert not space.names("Job")
    space.make_ready("web")
    space.finish("after")
    running.until_state("app", "Ready")
    assert space.names("Job") == {"after"}
