"""A second writer that disagrees with a ledger's writer stops, and says so."""

import pytest

from tests.support import objects as o
from tests.support.bundles import document
from tests.support.proxy import Proxy
from tests.support.removals import alive, held, ledger_secrets, synced
from tests.support.repo import write_files
from tests.support.wait import until


def two_versions(app):
    app.commit(o.config_map("app", version="1"))
    app.repo.git("branch", "old")
    app.repo.git("tag", "v1")
    app.commit(o.config_map("app", version="2"), o.config_map("new"))
    app.repo.git("tag", "v2")


def object_writes(server, mark):
    return [request for request in server.writes(mark) if request.resource == "configmaps"]


@pytest.mark.parametrize(
    ("option", "first", "second"), [("--branch", "main", "old"), ("--revision", "v2", "v1")]
)
def test_a_second_daemon_on_another_ref_changes_nothing_until_the_first_has_gone(
    option, first, second, app, daemon, server, tmp_path
):
    two_versions(app)
    app.run(option, first)
    mark = server.audit_mark()

    other = daemon(*app.source, option, second, state_dir=tmp_path / "other")

    message = other.until_state("repo", "ErrApplied")["message"]
    assert f"deploys {option[2:]} {first} here" in message and f"follows {option[2:]} {second}" in message
    assert message in other.log
    assert "nothing is written" in app.cli("sync", option, second, "--state-dir", tmp_path / "sync", status=1)
    assert object_writes(server, mark) == []
    app.delete("ConfigMap", "new")
    until(lambda: app.get("ConfigMap", "new"))

    app.daemon.kill()
    until(lambda: app.get("ConfigMap", "app", "data") == {"version": "1"}, 60, describe=other.status)


def test_a_daemon_that_is_restarted_on_another_branch_takes_over(app):
    two_versions(app)
    app.run()
    app.daemon.kill()

    running = app.start("--branch", "old")

    assert until(lambda: held(running.status())).keys() == {"new"}
    app.until_data("app", {"version": "1"})


def test_one_server_under_two_addresses_is_written_by_one_cluster(daemon, repo, server, namespace, tmp_path):
    dev = {"clusterName": "dev", "yaml": {"overlays": ["dev"]}}
    files = {"app.yaml": o.config_map("app", v="prod"), "overlays/dev/app.yaml": o.config_map("app", v="dev")}
    repo.commit(files | {"fleet.yaml": {"targetCustomizations": [dev]}})
    documents = [
        document("GitRepo", "shop", repo=repo.url, targets=[{"clusterSelector": {}}]),
        document("Cluster", "prod", namespace=namespace),
    ]
    write_files(tmp_path, {"config.yaml": documents})
    running = daemon("--config", tmp_path / "config.yaml")
    running.until_state("shop", "Ready")
    mark = server.audit_mark()

    with Proxy(server) as proxy:
        documents.append(document("Cluster", "dev", namespace=namespace, kubeconfig=str(proxy.kubeconfig)))
        write_files(tmp_path, {"config.yaml": documents})

        assert (
            "the same cluster as prod" in running.until_state("shop", "ErrApplied", cluster="dev")["message"]
        )
        assert object_writes(server, mark) == []


@pytest.mark.parametrize("which", [0, 1], ids=["head", "slice"])
def test_a_ledger_whose_label_was_removed_is_read_whole_and_mended(which, cli, app, server, namespace):
    large = o.config_map("large", text="x" * 60_000)
    app.sync(large, o.pvc("data"))
    app.commit(large)
    app.run(state="Modified")
    app.patch("Secret", ledger_secrets(server, namespace)[which], {"metadata": {"labels": None}})
    app.daemon.kill()
    mark = server.audit_mark()

    app.commit(large, o.config_map("new"))

    assert held(synced(cli, *app.source)) == {"data": "deleting this kind destroys data"}
    assert "new" in alive(server, "ConfigMap", namespace) and len(ledger_secrets(server, namespace)) == 2
    assert len(server.requests(mark)) < 50


def test_sync_writes_one_server_under_two_addresses_through_one_cluster(
    cli, repo, server, namespace, tmp_path
):
    dev = {"clusterName": "dev", "yaml": {"overlays": ["dev"]}}
    files = {"app.yaml": o.config_map("app", v="prod"), "overlays/dev/app.yaml": o.config_map("app", v="dev")}
    repo.commit(files | {"fleet.yaml": {"targetCustomizations": [dev]}})
    with Proxy(server) as proxy:
        documents = [
            document("GitRepo", "shop", repo=repo.url, targets=[{"clusterSelector": {}}]),
            document("Cluster", "prod", namespace=namespace),
            document("Cluster", "dev", namespace=namespace, kubeconfig=str(proxy.kubeconfig)),
        ]
        write_files(tmp_path, {"config.yaml": documents})

        done = cli("sync", "--config", tmp_path / "config.yaml")

    assert done.returncode == 1 and "it is the same cluster as" in done.stderr


def until_one_says(text, *daemons):
    def found():
        return any(text in target["message"] for each in daemons for target in each.status()["targets"])

    until(found, describe=lambda: [each.status() for each in daemons])


def test_two_daemons_on_one_commit_with_other_groups_stop_undoing_each_other(
    daemon, repo, server, namespace, tmp_path
):
    canary = {"clusterGroup": "canary", "yaml": {"overlays": ["canary"]}}
    files = {"app.yaml": o.config_map("app", v="1"), "overlays/canary/app.yaml": o.config_map("app", v="2")}
    repo.commit(files | {"fleet.yaml": {"targetCustomizations": [canary]}})

    def start(colour):
        documents = [
            document("GitRepo", "shop", repo=repo.url, targets=[{"clusterSelector": {}}]),
            document("Cluster", "prod", {"colour": "red"}, namespace=namespace),
            document("ClusterGroup", "canary", selector={"matchLabels": {"colour": colour}}),
        ]
        write_files(tmp_path, {f"{colour}.yaml": documents})
        return daemon("--config", tmp_path / f"{colour}.yaml", state_dir=tmp_path / colour)

    first = start("red")
    first.until_state("shop", "Ready")
    mark = server.audit_mark()

    until_one_says("keeps undoing this commit", first, start("blue"))

    assert len(object_writes(server, mark)) < 20


def test_a_confined_and_an_unconfined_daemon_name_each_other(daemon, repo, server, namespace, tmp_path):
    repo.commit({"app.yaml": o.config_map("app", namespace, v="1")})
    repo.git("branch", "old")
    repo.commit({"app.yaml": o.config_map("app", namespace, v="2")})
    source = repo.url, "--name", namespace
    first = daemon(*source)
    first.until_state("", "Ready")
    mark = server.audit_mark()

    second = daemon(*source, "--namespace", namespace, "--branch", "old", state_dir=tmp_path / "second")

    until_one_says("another reconciler that deploys this repository keeps changing it", first, second)
    assert len(object_writes(server, mark)) < 30
