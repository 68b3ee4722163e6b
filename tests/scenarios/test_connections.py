"""Credentials that expire, watches that die, clusters that hang, and rights that end at a namespace."""

import json
import sys

import pytest

from tests.support import objects as o
from tests.support.git_servers import SocksProxy
from tests.support.proxy import Proxy
from tests.support.repo import write_files
from tests.support.wait import until

RBAC = "rbac.authorization.k8s.io"
PLUGIN = """
import json, pathlib, sys
folder = pathlib.Path(sys.argv[1])
with (folder / "runs").open("a") as runs:
    runs.write("x")
status = {"token": (folder / "token").read_text()}
print(json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}))
"""


def account_token(app, name):
    """Of an account with nothing but a Role."""
    verbs = ["get", "list", "watch", "create", "update", "patch", "delete"]
    rules = [{"apiGroups": [""], "resources": ["configmaps", "secrets"], "verbs": verbs}]
    binding = {
        "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": app.namespace}],
    }
    app.server.create(o.service_account(name, app.namespace))
    app.server.create(o.manifest(f"{RBAC}/v1", "Role", name, app.namespace, rules=rules))
    app.server.create(o.manifest(f"{RBAC}/v1", "RoleBinding", name, app.namespace, **binding))
    return app.kubectl("create", "token", name).strip()


def test_a_namespaced_role_is_enough_and_a_missing_right_is_named(app, tmp_path):
    kubeconfig = app.server.write_kubeconfig(
        tmp_path / "config", user={"token": account_token(app, "deployer")}
    )
    app.commit(o.config_map("a", key="git"), o.secret("b"))
    mark = app.server.audit_mark()
    app.run("--kubeconfig", kubeconfig, "--resync", "500ms")
    app.delete("ConfigMap", "a")
    app.until_data("a", {"key": "git"})
    app.deploy(o.config_map("a", key="new"))
    until(lambda: app.get("Secret", "b") is None)
    app.after_full_checks(1)
    assert [request for request in app.server.requests(mark) if request.code == 403] == []

    message = app.deploy(o.config_map("a", key="newer"), o.service("web"), state="ErrApplied")["message"]
    assert 'cannot list resource "services"' in message
    assert app.get("ConfigMap", "a", "data") == {"key": "newer"}


def test_reverting_what_could_never_be_applied_ends_the_error(app, tmp_path):
    user = {"token": account_token(app, "deployer")}
    app.source += ("--kubeconfig", app.server.write_kubeconfig(tmp_path / "config", user=user))
    impossible = [o.namespace("beyond"), o.manifest("v1", "Binding", "unlistable"), o.service("forbidden")]
    printed = app.sync(o.config_map("a"), *impossible, status=1)
    assert "beyond" in printed

    printed = app.sync(o.config_map("a"))
    assert "forbidden: held until approved" in printed
    assert "beyond" not in printed
    assert "unlistable" not in printed
    assert "Ready" in app.cli("sync", "--approve")


@pytest.mark.parametrize("supply", ["plugin", "file"])
def test_a_token_that_stops_working_is_renewed_once_and_watches_resume(app, tmp_path, supply):
    token = tmp_path / "token"
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": sys.executable,
        "args": ["-c", PLUGIN, str(tmp_path)],
    }
    user = {"exec": plugin} if supply == "plugin" else {"tokenFile": "token", "token": "an-old-copy"}
    token.write_text(old := account_token(app, "old"))
    with Proxy(app.server) as proxy:
        app.commit(*(o.config_map(f"map-{n}", key="1") for n in range(20)))
        app.run("--kubeconfig", app.server.write_kubeconfig(tmp_path / "config", url=proxy.url, user=user))
        token.write_text(account_token(app, "new"))
        app.delete("ServiceAccount", "old")
        until(lambda: "Unauthorized" in _answer(app.server, old))

        proxy.cut()
        app.deploy(*(o.config_map(f"map-{n}", key="2") for n in range(20)))
        app.delete("ConfigMap", "map-0")
        app.until_data("map-0", {"key": "2"})
    assert supply == "file" or (tmp_path / "runs").read_text() == "xx"
    assert old not in app.daemon.log


def _answer(server, token):
    try:
        return json.dumps(server.request("GET", "/api", headers={"Authorization": f"Bearer {token}"}))
    except Exception as error:
        return str(error)


def test_the_daemon_deploys_and_repairs_through_a_socks_proxy(app, tmp_path):
    """`cluster.invalid` has no address, so only the proxy, which sends everything to loopback, reaches it."""
    path = app.server.write_kubeconfig(tmp_path / "config", url=f"https://cluster.invalid:{app.server.port}")
    with SocksProxy() as proxy:
        config = json.loads(path.read_text())
        config["clusters"][0]["cluster"].update({"proxy-url": proxy.url, "tls-server-name": "localhost"})
        path.write_text(json.dumps(config))
        app.commit(o.config_map("a", key="git"))
        app.run("--kubeconfig", path)
        app.delete("ConfigMap", "a")
        app.until_data("a", {"key": "git"})
    assert set(proxy.seen) == {"cluster.invalid"}


def test_a_watch_that_goes_silent_is_replaced(app):
    with Proxy(app.server) as proxy:
        app.commit(o.config_map("a", key="git"))
        mark = app.server.audit_mark()
        app.run("--kubeconfig", proxy.kubeconfig, "--watch-timeout", "1s")
        until(lambda: any(request.verb == "watch" for request in app.server.requests(mark)))
        proxy.go_silent()
        app.delete("ConfigMap", "a")
        proxy.restore()
        app.until_data("a", {"key": "git"})


def test_a_load_balancer_that_cuts_idle_watches_leaves_the_cluster_online(app):
    def watches():
        return [r for r in app.server.requests(mark) if r.verb == "watch" and r.resource == "configmaps"]

    with Proxy(app.server, idle=1) as proxy:
        app.commit(o.config_map("a", key="git"))
        mark = app.server.audit_mark()
        app.run("--kubeconfig", proxy.kubeconfig)

        def cut_often():
            assert 'reconciler_clusters{state="unreachable"} 0' in app.daemon.metrics()
            return len(watches()) >= 8

        until(cut_often, 20)  # With a growing delay after each cut, these would take over 30 seconds.
        app.delete("ConfigMap", "a")
        until(lambda: app.get("ConfigMap", "a"), 5)


def test_a_watch_that_resumes_too_late_lists_again(daemon, repo, fresh_server):
    server = fresh_server()
    with Proxy(server) as proxy:
        repo.commit({"a.yaml": o.config_map("a", key="git")})
        daemon(repo.url, "--kubeconfig", proxy.kubeconfig).until_state("repo", "Ready")
        proxy.refuse()
        server.delete("ConfigMap", "a")
        server.create(o.config_map("later"))
        server.start()  # A new server's history starts now.
        mark = server.audit_mark()
        proxy.restore()
        until(lambda: server.get("ConfigMap", "a"))
    assert any(r.verb == "list" and r.resource == "configmaps" for r in server.requests(mark))


def test_a_cluster_that_never_answers_delays_no_other_and_is_named(daemon, repo, server, namespace, tmp_path):
    def document(kind, name, **spec):
        return o.manifest("reconciler.gitops/v1", kind, name, spec=spec)

    names = [f"{namespace}-{n}" for n in range(9)]
    for name in names:
        server.create(o.namespace(name))
    with Proxy(server) as proxy:
        proxy.go_silent()
        config = [
            document("Cluster", name, kubeconfig=str(server.kubeconfig), namespace=name) for name in names
        ]
        config += [document("Cluster", "hung", kubeconfig=str(proxy.kubeconfig), namespace=namespace)]
        config += [document("GitRepo", "app", repo=repo.url, targets=[{"clusterSelector": {}}])]
        write_files(tmp_path, {"config.yaml": config})
        repo.commit({"a.yaml": o.config_map("a", key="0")})
        running = daemon("--config", tmp_path / "config.yaml")
        for name in names:
            running.until_state("app", "Ready", repo.head, name)
        for value in "123":
            commit = repo.commit({"a.yaml": o.config_map("a", key=value)})
            for name in names:
                running.until_state("app", "Ready", commit, name, timeout=8)
        until(lambda: 'reconciler_cluster_unreachable{cluster="hung"} 1' in running.metrics())
        assert len(proxy._writers) <= 4
        proxy.restore()
        proxy.cut()
        running.until_state("app", "Ready", commit, "hung")
