"""Kubeconfigs and credentials, checked against who the real server says we are."""

import asyncio
import base64
import json
import os
import sys

import pytest
from kubernetes.aio.config import incluster_config

from reconciler.api.errors import ReconcilerError, UsageError
from reconciler.kube.client import Client
from reconciler.kube.credentials import Credentials
from reconciler.kube.errors import ApiError
from reconciler.kube.kubeconfig import Address, select
from tests.support.processes import alive
from tests.support.repo import write_files
from tests.support.wait import until

EXEC = "client.authentication.k8s.io/v1"


def who_am_i(address):
    async def ask():
        client = Client(Credentials(address), concurrency=1)
        try:
            return await client.send("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
        finally:
            await client.close()

    return asyncio.run(ask())["status"]["userInfo"]


def as_user(server, folder, user, url=None):
    return Address(paths=str(server.write_kubeconfig(folder / "config", user=user, url=url)))


def plugin(script):
    return {"exec": {"apiVersion": EXEC, "command": sys.executable, "args": ["-c", script]}}


def test_the_first_file_wins_and_paths_are_relative_to_their_own_file(server, tmp_path, monkeypatch):
    def entries(**sections):
        return {f"{key}s": [{"name": "one", key: value}] for key, value in sections.items()}

    first = entries(context={"cluster": "one", "user": "one"}, user={"tokenFile": "token"})
    second = entries(
        cluster={"server": server.url, "certificate-authority": "ca.crt"}, user={"token": "wrong"}
    )
    files = {
        "a/config": first | {"current-context": "one"},
        "a/token": server.token + "\n",
        "b/config": second | {"current-context": "other"},
        "b/ca.crt": server.authority.certificate,
        "empty": "",
    }
    write_files(tmp_path, files)
    listed = [str(tmp_path / name) for name in ("missing", "empty", "a/config", "b/config")]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(listed))

    assert who_am_i(Address())["username"] == "admin"
    with pytest.raises(UsageError, match="no context 'other'"):
        select(Address(context="other"))


def test_every_impersonation_field_is_sent_and_a_server_needs_no_scheme(server, tmp_path):
    extra = {"example.com/reason": ["deploy"]}
    user = {
        "token": server.token,
        "as": "ann",
        "as-uid": "7",
        "as-groups": ["x", "y"],
        "as-user-extra": extra,
    }
    found = who_am_i(as_user(server, tmp_path, user, server.url.removeprefix("https://")))
    assert found == {
        "username": "ann",
        "uid": "7",
        "groups": ["x", "y", "system:authenticated"],
        "extra": extra,
    }


def test_a_certificate_may_come_from_the_kubeconfig_or_a_plugin(server, tmp_path):
    assert who_am_i(as_user(server, tmp_path, server.certificate_user("ann")))["username"] == "ann"
    pair = server.authority.client("bob", "team")
    status = {"clientCertificateData": pair.certificate.decode(), "clientKeyData": pair.key.decode()}
    answer = json.dumps({"apiVersion": EXEC, "kind": "ExecCredential", "status": status})
    assert who_am_i(as_user(server, tmp_path, plugin(f"print({answer!r})")))["username"] == "bob"


def test_a_failing_plugin_runs_once_for_all_who_wait_and_is_not_quoted(server, tmp_path):
    script = f"import sys; open({str(tmp_path / 'runs')!r}, 'a').write('x'); sys.exit('s3cr3t')"

    async def main():
        credentials = Credentials(as_user(server, tmp_path, plugin(script)))
        return await asyncio.gather(*(credentials.login() for _ in range(8)), return_exceptions=True)

    errors = asyncio.run(main())
    assert all(isinstance(error, ReconcilerError) and "s3cr3t" not in str(error) for error in errors)
    assert (tmp_path / "runs").read_text() == "x"


def test_a_plugin_that_asks_is_told_its_cluster(server, tmp_path):
    answer = json.dumps({"apiVersion": EXEC, "kind": "ExecCredential", "status": {"token": server.token}})
    told = tmp_path / "told"
    user = plugin(
        f"import os; open({str(told)!r}, 'w').write(os.environ['KUBERNETES_EXEC_INFO']); print({answer!r})"
    )
    assert who_am_i(as_user(server, tmp_path, user))["username"] == "admin"
    assert json.loads(told.read_text())["spec"].keys() == {"interactive"}

    user["exec"]["provideClusterInfo"] = True
    who_am_i(as_user(server, tmp_path, user))
    cluster = json.loads(told.read_text())["spec"]["cluster"]
    assert cluster["server"] == server.url
    assert base64.b64decode(cluster["certificate-authority-data"]) == server.authority.certificate


def test_a_plugin_that_hangs_is_stopped_with_its_children(server, tmp_path, monkeypatch):
    monkeypatch.setattr("reconciler.kube.auth_plugins._PLUGIN_SECONDS", 0.5)
    script = f"sleep 30 & echo $$ $! > {tmp_path}/pids; wait"
    user = {"exec": {"apiVersion": EXEC, "command": "sh", "args": ["-c", script]}}
    with pytest.raises(ReconcilerError, match="plugin sh was stopped"):
        who_am_i(as_user(server, tmp_path, user))
    until(lambda: not any(map(alive, (tmp_path / "pids").read_text().split())), 5)


def test_a_pod_uses_its_service_account(server, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="not a pod"):
        who_am_i(Address())
    write_files(tmp_path, {"token": server.token, "ca.crt": server.authority.certificate})
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(tmp_path / "ca.crt"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.port))
    assert who_am_i(Address())["username"] == "admin"


def test_a_wrong_token_and_a_file_that_is_no_kubeconfig_are_errors(server, tmp_path):
    with pytest.raises(ApiError, match="Unauthorized"):
        who_am_i(as_user(server, tmp_path, {"token": "wrong"}))
    with pytest.raises(UsageError, match="not a kubeconfig"):
        select(Address(content=b"clusters: [1]"))


@pytest.mark.parametrize(
    ("user", "url", "words"),
    [
        ({"token": "two\nlines"}, None, "line break"),
        ({"token": "t"}, "https://127.0.0.1:99999", "server is not an address"),
        ({"exec": {"apiVersion": EXEC, "command": "absent-plugin"}}, None, "absent-plugin cannot be started"),
    ],
)
def test_a_slip_in_the_kubeconfig_is_named(server, tmp_path, user, url, words):
    with pytest.raises(ReconcilerError, match=words):
        who_am_i(as_user(server, tmp_path, user, url))
