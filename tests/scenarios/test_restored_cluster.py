"""Ledgers come back from a backup while the objects stay as they are. Nothing may follow them back in time."""

import pytest

from tests.support import objects as o
from tests.support.bundles import chart, raw, until_message
from tests.support.charts import PASSWORD
from tests.support.fleets import Fleet, gated
from tests.support.proxy import Proxy
from tests.support.removals import LEDGER, alive, ledger_secrets, with_metadata
from tests.support.replicas import install, one_at_a_time, until_versions
from tests.support.wait import until

FIRST = raw("web", o.config_map("web", version="1"), o.config_map("dropped"), o.config_map("stays"))
SECOND = raw("web", o.config_map("web", version="2"), o.config_map("added"), o.config_map("stays"))

running_or_restarted = pytest.mark.parametrize("restart", [False, True], ids=["running", "restarted"])


class Backup:
    """A copy of the ledgers in one namespace."""

    def __init__(self, server, namespace):
        self._server, self._namespace = server, namespace
        self._secrets = server.list("Secret", namespace, selector=LEDGER)

    def restore(self):
        """Puts the head back last. Returns an audit mark from before the first write."""
        mark = self._server.audit_mark()
        for secret in sorted(self._secrets, key=lambda each: each["metadata"]["name"], reverse=True):
            name = secret["metadata"]["name"]
            copy = with_metadata(secret, resourceVersion=None, uid=None, managedFields=None)
            if not self._server.get("Secret", name, self._namespace):
                self._server.create(copy | {"apiVersion": "v1", "kind": "Secret"})
            elif name == ledger_secrets(self._server, self._namespace)[0]:
                self._server.request("PUT", self._server.path("Secret", name, self._namespace), copy)
        return mark


def object_writes(server, mark, *namespaces):
    return [
        (request.verb, request.name)
        for request in server.writes(mark)
        if request.namespace in namespaces
        and not (request.resource == "secrets" and request.verb == "create")
        and not (request.name or "").startswith("reconciler-ledger-")
    ]


def back_up_and_move_on(app, *arguments, second=SECOND):
    app.repo.commit(FIRST)
    app.run(*arguments)
    backup = Backup(app.server, app.namespace)
    app.repo.commit(second)
    app.until("Ready")
    return backup


def restore(app, backup, *, restart):
    """Returns once the daemon has read the old ledger and written it again, and has checked everything since."""
    if restart:
        app.daemon.stop()
    mark = backup.restore()
    if restart:
        app.daemon.start()
    until(lambda: any(write.namespace == app.namespace for write in app.server.writes(mark)))
    app.after_full_checks()
    return mark


@running_or_restarted
def test_an_old_ledger_is_brought_up_to_git_without_a_write_to_any_object(restart, app, server, namespace):
    backup = back_up_and_move_on(app, "--resync", "1s")

    mark = restore(app, backup, restart=restart)

    app.until("Ready")
    assert object_writes(server, mark, namespace) == []
    app.repo.commit(raw("web", o.config_map("web", version="3"), o.config_map("stays")))
    app.until("Ready")
    assert alive(server, "ConfigMap", namespace).keys() == {"web", "stays"}
    assert "Traceback" not in app.daemon.log


@running_or_restarted
def test_a_paused_bundle_is_not_taken_back_to_an_old_ledger(restart, app, cli, server, namespace):
    backup = back_up_and_move_on(app, "--resync", "1s")
    assert cli("pause", "repo-web").returncode == 0

    mark = restore(app, backup, restart=restart)

    assert "paused" in until_message(app.daemon, "web", "newer release than its ledger")["message"]
    assert object_writes(server, mark, namespace) == []
    assert cli("resume", "repo-web").returncode == 0
    app.until("Ready")
    assert object_writes(server, mark, namespace) == []


@running_or_restarted
def test_a_password_that_is_newer_than_the_ledger_is_kept(restart, app, server, namespace, tools):
    backup = back_up_and_move_on(app, "--resync", "1s", second=chart("db", {"db": PASSWORD}))
    password = app.get("Secret", "db", "data")

    restore(app, backup, restart=restart)

    app.until("Ready")
    assert app.get("Secret", "db", "data") == password


@running_or_restarted
def test_a_removal_that_an_old_ledger_holds_spares_what_git_has_brought_back(restart, app, server, namespace):
    app.repo.commit(raw("web", o.config_map("data")))
    app.run("--resync", "1s")
    app.repo.commit({"web/objects.yaml": None})
    app.until("Modified")
    backup = Backup(server, namespace)
    app.repo.commit(raw("store", o.config_map("data")) | {"web": None})
    app.until("Ready")

    mark = restore(app, backup, restart=restart)

    app.until("Ready")
    assert object_writes(server, mark, namespace) == []


def test_drift_and_a_commit_that_come_before_the_next_check_bring_nothing_old_back(app, server, namespace):
    backup = back_up_and_move_on(app, "--resync", "1h")
    mark = backup.restore()

    app.patch("ConfigMap", "web", {"data": {"version": "edited"}})
    app.until_data("web", {"version": "2"})
    app.repo.commit(raw("other", o.config_map("other")))
    until(lambda: app.get("ConfigMap", "other"))
    app.until("Ready")

    assert object_writes(server, mark, namespace) == [("patch", "web"), ("patch", "other")]


def test_an_old_ledger_is_noticed_when_the_connection_comes_back(app, server, namespace):
    def head():
        return app.get("Secret", ledger_secrets(server, namespace)[0], "data")

    with Proxy(server) as proxy:
        app.repo.commit(FIRST)
        app.run("--resync", "1h", env={"KUBECONFIG": proxy.kubeconfig})
        backup, old = Backup(server, namespace), head()
        app.repo.commit(SECOND)
        app.until("Ready")

        proxy.refuse()
        mark = backup.restore()
        proxy.restore()

        until(lambda: head() != old, describe=app.daemon.status)
        app.until("Ready")
    assert object_writes(server, mark, namespace) == []


@running_or_restarted
def test_clusters_that_wait_for_their_turn_again_keep_what_they_run(restart, server, tmp_path, repo, daemon):
    fleet = Fleet(server, tmp_path, repo, {name: {} for name in "abc"})
    repo.commit({"app/fleet.yaml": one_at_a_time("a"), "app/app.yaml": gated("1")})
    running = daemon("--config", fleet.path, "--resync", "1s")
    install(fleet, running)
    backups = [Backup(server, namespace) for namespace in fleet.namespaces.values()]
    repo.commit({"app/app.yaml": gated("2")})
    for cluster, versions in zip("abc", ("211", "221", "222"), strict=True):
        until_versions(fleet, running, versions)
        fleet.heal("2", cluster)
    running.until_state("app", "Ready", repo.head)

    if restart:
        running.stop()
    mark = min(backup.restore() for backup in backups)
    if restart:
        running.start()

    until(lambda: all(fleet.writes(mark, cluster) for cluster in "abc"), describe=running.status)
    running.until_state("app", "Ready", repo.head)
    assert object_writes(server, mark, *fleet.namespaces.values()) == []


ONLY_REMOVES = raw("web", o.config_map("web", version="1"), o.config_map("stays"))
THIRD = raw("web", o.config_map("web", version="3"), o.config_map("added"), o.config_map("stays"))


@running_or_restarted
@pytest.mark.parametrize(
    ("second", "third", "state"),
    [
        (SECOND, THIRD, "OutOfSync"),
        (ONLY_REMOVES, None, "Ready"),
        (SECOND, {"web/x.yaml": "kind: [\n"}, "ErrApplied"),
    ],
    ids=["a further commit waits", "the last commit only removed", "it no longer renders"],
)
def test_a_bundle_that_git_cannot_bring_up_to_date_stays_as_it_is(
    restart, second, third, state, app, cli, server, namespace
):
    backup = back_up_and_move_on(app, "--resync", "1s", second=second)
    assert cli("pause", "repo-web").returncode == 0
    if third:
        app.repo.commit(third)
        app.daemon.until_state("web", state)

    mark = restore(app, backup, restart=restart)
    app.after_full_checks()

    assert object_writes(server, mark, namespace) == []
    app.repo.commit(THIRD | {"web/x.yaml": o.config_map("x")})
    assert cli("resume", "repo-web").returncode == 0
    app.until("Ready")


def test_a_paused_bundle_with_a_current_ledger_is_repaired_after_a_restart(app, cli):
    app.repo.commit(FIRST)
    app.run()
    assert cli("pause", "repo-web").returncode == 0
    app.repo.commit(SECOND)
    app.daemon.until_state("web", "OutOfSync")
    app.daemon.stop()
    app.patch("ConfigMap", "web", {"data": {"version": "edited"}})
    app.delete("ConfigMap", "stays")

    app.daemon.start()

    app.until_data("web", {"version": "1"})
    until(lambda: app.get("ConfigMap", "stays"))
