"""The same kubeconfig and environment give the same identity here as with the real kubectl."""

import json

import pytest

from reconciler.api.errors import ReconcilerError, TransientError, UsageError
from tests.support import objects as o
from tests.support.certificates import Chain
from tests.support.git_servers import HttpProxy, HttpServer, SocksProxy, basic

EXEC = "client.authentication.k8s.io/v1"


@pytest.fixture
def parts(server, namespace, tmp_path):
    """Parts of a kubeconfig's user. Each that can log in does so under its own name."""

    def token(name):
        server.create(o.service_account(name, namespace))
        return server.kubectl("create", "token", name, "--namespace", namespace).strip()

    (tmp_path / "token").write_text(token("file") + "\n")
    (tmp_path / "empty").write_text("\n")
    answer = json.dumps({"apiVersion": EXEC, "kind": "ExecCredential", "status": {"token": token("plugin")}})
    plugin = {"apiVersion": EXEC, "command": "echo", "args": [answer], "interactiveMode": "Never"}
    provider = {"idp-issuer-url": "https://127.0.0.1:1", "client-id": "c", "id-token": token("oidc")}
    return {
        "token": {"token": server.token},
        "file": {"tokenFile": "token"},
        "empty-file": {"tokenFile": "empty"},
        "absent-file": {"tokenFile": "absent"},
        "certificate": server.certificate_user("ann"),
        "certificate-file": {"client-certificate": "token"},
        "password": {"username": "ann", "password": "word"},
        "plugin": {"exec": plugin},
        "broken-plugin": {"exec": plugin | {"command": "false"}},
        "prompting-plugin": {"exec": plugin | {"interactiveMode": "Always"}},
        "oidc": {"auth-provider": {"name": "oidc", "config": provider}},
        "gcp": {"auth-provider": {"name": "gcp", "config": {"access-token": server.token}}},
        "as": {"as": "bob"},
        "as-groups": {"as-groups": ["team"]},
    }


IDENTITIES = {
    "token plugin": "admin",
    "token broken-plugin": "admin",
    "file plugin": "file",
    "certificate plugin": "ann",
    "certificate broken-plugin": "ann",
    "certificate token": "ann",
    "plugin": "plugin",
    "token file": "file",
    "token empty-file": "admin",
    "token absent-file": "admin",
    "oidc": "oidc",
    "token oidc": "admin",
    "token as as-groups": "bob",
    "password plugin": None,
    "empty-file plugin": None,
    "absent-file plugin": None,
    "prompting-plugin": None,
    "token password": None,
    "file password": None,
    "plugin oidc": None,
    "gcp": None,
    "certificate certificate-file": None,
    "token as-groups": None,
}


def test_which_of_a_users_credentials_count(server, parts, kubeconfig):
    def short(name):
        return name and name.rpartition(":")[2]

    by_kubectl = {}
    by_us = {}
    for names in IDENTITIES:
        kubeconfig.write(server, {key: value for name in names.split() for key, value in parts[name].items()})
        by_kubectl[names] = short(kubeconfig.by_kubectl())
        try:
            by_us[names] = short(kubeconfig.by_us())
        except ReconcilerError:
            by_us[names] = None
    assert by_kubectl == IDENTITIES
    assert by_us == IDENTITIES


@pytest.mark.parametrize(
    "cluster", [{"insecure_skip_tls_verify": True}, {"certificate_authority": "config"}], ids=str
)
def test_contradictory_trust_is_refused(cluster, server, kubeconfig):
    kubeconfig.write(server, **cluster)
    assert kubeconfig.by_kubectl() is None
    with pytest.raises(UsageError, match="has both"):
        kubeconfig.by_us()


def test_two_users_of_one_name_are_refused(server, kubeconfig):
    kubeconfig.write(server)
    config = json.loads(kubeconfig.path.read_text())
    kubeconfig.path.write_text(json.dumps(config | {"users": config["users"] * 2}))
    assert kubeconfig.by_kubectl() is None
    with pytest.raises(UsageError, match="more than one user named"):
        kubeconfig.by_us()


def test_verification_can_be_skipped_and_a_query_in_the_address_is_dropped(server, kubeconfig):
    kubeconfig.write(
        server, url=f"{server.url}/?a=b", certificate_authority_data=None, insecure_skip_tls_verify=True
    )
    assert kubeconfig.by_kubectl() == kubeconfig.by_us() == "admin"


def test_no_credentials_go_over_plain_http(server, kubeconfig, tmp_path):
    """The listener only records what it is sent."""
    with HttpServer(tmp_path) as listener:
        listener.intercept = lambda request: (403, {}, b"")
        kubeconfig.write(server, url=listener.origin)
        assert kubeconfig.by_kubectl() is None
        with pytest.raises(ReconcilerError, match="403"):
            kubeconfig.by_us()
    sent = {
        (each.headers["User-Agent"].split("/")[0], each.headers["Authorization"])
        for each in listener.requests
    }
    assert sent == {("kubectl", None), ("reconciler", None)}


@pytest.mark.parametrize("kind", ["http", "socks5"])
@pytest.mark.parametrize("setting", ["proxy-url", "HTTPS_PROXY"])
def test_a_proxy_with_a_login_and_another_server_name(kind, setting, server, kubeconfig, monkeypatch):
    """`cluster.invalid` has no address, so only the proxy, which sends everything to loopback, reaches it."""
    cluster = {"url": f"https://cluster.invalid:{server.port}", "tls_server_name": "localhost"}

    def use(url):
        if setting == "proxy-url":
            monkeypatch.setenv("NO_PROXY", "*")  # It does not apply to the kubeconfig's own proxy.
            kubeconfig.write(server, proxy_url=url, **cluster)
        else:
            monkeypatch.setenv("HTTPS_PROXY", url.removeprefix("http://"))
            monkeypatch.setenv("NO_PROXY", "10.0.0.0/8,.cluster.invalid,cluster.invalid:1")
            kubeconfig.write(server, **cluster)

    with SocksProxy(("pat", "pr@xy")) if kind == "socks5" else HttpProxy(basic("pat", "pr@xy")) as proxy:
        use(proxy.url.replace("://", "://pat:pr%40xy@"))
        assert kubeconfig.by_kubectl() == kubeconfig.by_us() == "admin"

        use(proxy.url.replace("://", "://pat:s3cr3t@"))
        with pytest.raises(TransientError, match="the proxy") as refusal:
            kubeconfig.by_us()
        assert "s3cr3t" not in str(refusal.value)


def test_an_intermediate_authority_is_trusted(fresh_server, kubeconfig, tmp_path):
    chain = Chain(tmp_path / "chain")
    server = fresh_server(
        flags=[f"--tls-sni-cert-key={chain.certificate_file},{chain.key_file}:server.invalid"]
    )
    for authority in (chain.root, chain.intermediate, chain.leaf):
        kubeconfig.write(server, certificate_authority_data=authority, tls_server_name="server.invalid")
        assert kubeconfig.by_kubectl() == kubeconfig.by_us() == "admin"

    other = Chain(tmp_path / "other").intermediate
    kubeconfig.write(server, certificate_authority_data=other, tls_server_name="server.invalid")
    assert kubeconfig.by_kubectl() is None
    with pytest.raises(TransientError, match="not trusted"):
        kubeconfig.by_us()
