"""The `cli` and `daemon` fixtures, around the real product."""

from tests.support import objects


def test_cli_reaches_the_shared_server_and_shows_in_its_audit_log(server, namespace, repo, cli):
    repo.commit({"settings.yaml": objects.config_map("settings", namespace, colour="blue")})
    mark = server.audit_mark()
    assert cli("sync", repo.url).returncode == 0
    assert ("configmaps", "settings") in {(write.resource, write.name) for write in server.writes(since=mark)}


def test_cli_reaches_no_cluster_unless_the_test_has_one(repo, cli):
    repo.commit({"settings.yaml": objects.config_map("settings")})
    done = cli("sync", repo.url)
    assert done.returncode != 0
    assert "kubeconfig" in done.stdout + done.stderr


def test_a_killed_daemon_starts_again(server, namespace, repo, daemon):
    repo.commit({"settings.yaml": objects.config_map("settings", namespace, colour="blue")})
    running = daemon(repo.url)
    running.until_state("", "Ready", repo.head)
    running.kill()

    commit = repo.commit({"settings.yaml": objects.config_map("settings", namespace, colour="red")})
    running.start()
    running.until_state("", "Ready", commit)
    assert server.get("ConfigMap", "settings", namespace)["data"] == {"colour": "red"}
    assert "reconciler_" in running.metrics()
    running.stop()
