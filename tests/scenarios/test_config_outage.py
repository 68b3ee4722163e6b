"""The daemon restarts while the remote of its configuration is down."""

import pytest

from tests.support import objects as o
from tests.support.bundles import Space, document
from tests.support.git_servers import HttpServer
from tests.support.wait import until


@pytest.fixture
def config(make_repo):
    return make_repo("config")


@pytest.fixture
def http(config):
    with HttpServer(config.path.parent) as server:
        yield server


def answer_with(http, status):
    http.intercept = lambda request: status and (status, {}, b"")


def test_a_stale_configuration_repairs_drift_and_undoes_nothing(
    daemon, cli, repo, config, http, server, namespace, tmp_path
):
    space = Space(server, namespace)
    repo.commit({"settings.yaml": o.config_map("settings", colour="red")})
    repo.git("branch", "old")
    config.commit({"shop.yaml": document("GitRepo", "shop", repo=repo.url, branch="old")})
    arguments = ("--config", http.url(config), "--namespace", namespace)
    running = daemon(*arguments)
    running.until_state("shop", "Ready")
    running.stop()

    # Another replica applies a newer configuration, which the first has never seen.
    newer = repo.commit(
        {"settings.yaml": o.config_map("settings", colour="blue"), "a.yaml": o.config_map("more")}
    )
    config.commit({"shop.yaml": document("GitRepo", "shop", repo=repo.url, branch="main")})
    other = daemon(*arguments, state_dir=tmp_path / "other")
    other.until_state("shop", "Ready", newer)
    other.stop()
    more = server.get("ConfigMap", "more", namespace)["metadata"]["uid"]

    answer_with(http, 503)
    assert "503" in cli("sync", *arguments).stderr
    server.delete("ConfigMap", "settings", namespace)
    running.start()
    assert "503" in running.status()["configError"]
    assert until(lambda: space.data("settings")) == {"colour": "blue"}
    assert "not fetched" in until(lambda: running.status()["repos"][0]["error"])
    assert "the last good configuration stays in force" in running.log

    answer_with(http, None)
    running.until_state("shop", "Ready", repo.commit({"b.yaml": o.config_map("later")}))
    assert not running.status()["configError"]
    assert server.get("ConfigMap", "more", namespace)["metadata"]["uid"] == more


def test_only_the_daemons_own_commit_stands_in_and_only_in_an_outage(
    daemon, cli, repo, config, http, server, namespace
):
    repo.commit({"settings.yaml": o.config_map("settings")})
    config.commit({"shop.yaml": document("GitRepo", "shop", repo=repo.url)})
    arguments = ("--config", http.url(config), "--namespace", namespace)
    running = daemon(*arguments)
    running.stop()

    # An unchanged configuration is confirmed once its remote is back.
    answer_with(http, 503)
    running.start()
    answer_with(http, None)
    running.until_state("shop", "Ready", repo.commit({"a.yaml": o.config_map("more")}))
    running.stop()

    run = ("run", "--listen", "127.0.0.1:0", *arguments)
    answer_with(http, 403)
    assert cli(*run).returncode != 0

    answer_with(http, None)
    config.git("switch", "--create", "draft")
    config.commit({"shop.yaml": document("GitRepo", "draft", repo=repo.url)})
    assert cli("render", *arguments, "--branch", "draft").returncode == 0
    answer_with(http, 503)
    assert cli(*run).returncode == 1
