"""The test tools themselves: a fault that is not really injected would make other tests pass for nothing."""

import http.client
import os
import time
from pathlib import Path

import pytest

from tests.support.proxy import Proxy


def connect(server, proxy, timeout=10):
    return http.client.HTTPSConnection("127.0.0.1", proxy.port, context=server.tls, timeout=timeout)


def ask(connection):
    connection.request("GET", "/livez/ping")
    return connection.getresponse().read()


def test_a_cut_drops_open_connections_only(server):
    with Proxy(server) as proxy:
        connection = connect(server, proxy)
        assert ask(connection)
        proxy.cut()
        with pytest.raises(OSError):
            ask(connection)
        assert server.kubectl("--kubeconfig", proxy.kubeconfig, "get", "--raw=/livez/ping") == "ok"


def test_refusing_lasts_until_restored(server):
    with Proxy(server) as proxy:
        proxy.refuse()
        with pytest.raises(ConnectionRefusedError):
            ask(connect(server, proxy))
        proxy.restore()
        assert ask(connect(server, proxy))


def test_silenced_connections_stay_dead(server):
    with Proxy(server) as proxy:
        old = connect(server, proxy)
        assert ask(old)
        proxy.go_silent()
        with pytest.raises(TimeoutError):
            ask(connect(server, proxy, timeout=0.3))
        proxy.restore()
        old.sock.settimeout(0.3)
        with pytest.raises(TimeoutError):
            ask(old)
        assert ask(connect(server, proxy))


def test_a_delay_is_added_to_each_round_trip(server):
    with Proxy(server, delay=0.1) as proxy:
        connection = connect(server, proxy)
        ask(connection)
        started = time.monotonic()
        ask(connection)
        assert time.monotonic() - started >= 0.1


def test_a_repository_records_writes_moves_and_deletions(repo):
    first = repo.commit({"a/x.yaml": [{"k": "y"}, {"k": 2}], "b/y": b"\xff", "c": "text"})
    repo.move("a", "d/e")
    assert repo.commit({"b": None}) != first
    assert repo.git("ls-files").split() == ["c", "d/e/x.yaml"]
    assert repo.git("show", "HEAD:d/e/x.yaml") == 'k: "y"\n---\nk: 2'


def test_without_a_server_no_kubeconfig_is_in_reach(environment):
    for env in (os.environ, environment()):
        assert not Path(env["KUBECONFIG"]).exists()
        assert not Path(env["HOME"], ".kube", "config").exists()
        assert "KUBERNETES_SERVICE_HOST" not in env
