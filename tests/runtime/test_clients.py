"""Every client but the cluster's, through each kind of proxy and with an intermediate authority.

`server.invalid` has no address, so only a proxy, which sends everything to loopback, can reach it.
"""

import asyncio
import base64
import contextlib
import json

import pytest
from yarl import URL

from reconciler.api.config import Prometheus
from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.api.placement import Advisor
from reconciler.placement.advisors import _post as ask_advisor
from reconciler.render.kustomize.remote import download
from reconciler.rollout.queries import query_objection
from reconciler.runtime import tls
from reconciler.server.messages import Message
from reconciler.server.notifier import _post as notify
from reconciler.sources.charts.logins import Login
from reconciler.sources.charts.web import Web
from reconciler.sources.source import open_source
from tests.sources.reading import git_repo
from tests.support.certificates import Chain
from tests.support.git_servers import HttpProxy, HttpServer, SocksProxy, basic

ANSWER = json.dumps({"status": "success", "data": {"resultType": "scalar", "result": [0, "1"]}}).encode()


async def chart(origin, authority):
    async with contextlib.AsyncExitStack() as stack:
        web = Web()
        stack.push_async_callback(web.close)
        assert (await web.get(URL(f"{origin}/answer"), Login(ca=authority), "")).body == ANSWER


async def kustomize(origin, authority):
    repo = git_repo(origin, caBundle=base64.b64encode(authority).decode())
    assert await download(f"{origin}/answer", repo) == ANSWER


async def notification(origin, _):
    await notify(Message(URL(f"{origin}/answer"), {}, b"{}"))


async def prometheus(origin, _):
    assert await query_objection("up", Prometheus(url=f"{origin}/answer"), {}) == ""


async def advisor(origin, _):
    declared = Advisor.model_validate({"name": "http", "rules": {"url": f"{origin}/answer"}})
    assert await ask_advisor(declared, {}, {}) == ANSWER


@pytest.fixture
def chain(tmp_path):
    return Chain(tmp_path / "chain")


@pytest.fixture
def serve(repo):
    repo.commit({"a": "1"})
    with contextlib.ExitStack() as stack:

        def start(**options):
            server = stack.enter_context(HttpServer(repo.path.parent, **options))
            server.intercept = lambda request: (200, {}, ANSWER) if "/answer" in request.path else None
            return server

        yield start


@pytest.fixture
def git(repo, tmp_path):
    async def poll(origin, authority):
        spec = git_repo(f"{origin}/repo", caBundle=base64.b64encode(authority).decode())
        source = open_source(spec, dict, tmp_path / "git", ())
        try:
            assert (await source.poll()).commit == repo.head
        finally:
            await source.close()

    return poll


@pytest.fixture
def system_authority(chain, tmp_path, monkeypatch):
    (tmp_path / "system.pem").write_bytes(chain.intermediate)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system.pem"))
    tls.context.cache_clear()
    yield
    tls.context.cache_clear()


@pytest.mark.parametrize("kind", ["http", "no scheme", "socks5"])
def test_every_client_uses_the_proxy_and_the_systems_authorities(
    kind, chain, serve, git, system_authority, monkeypatch
):
    origin = serve(chain=chain).origin.replace("127.0.0.1", "server.invalid")
    with SocksProxy(("pat", "pr@xy")) if kind == "socks5" else HttpProxy(basic("pat", "pr@xy")) as proxy:
        url = proxy.url.replace("://", "://pat:pr%40xy@")
        monkeypatch.setenv("HTTPS_PROXY", url.removeprefix("http://") if kind == "no scheme" else url)
        monkeypatch.setenv("NO_PROXY", "10.0.0.0/8,.server.invalid")
        for client in (git, chart, kustomize, notification, prometheus, advisor):
            proxy.seen.clear()
            asyncio.run(client(origin, b""))
            assert proxy.seen, client


def test_plain_http_through_socks_shows_the_server_no_login(serve, tmp_path, monkeypatch):
    server = serve()
    (tmp_path / "netrc").write_text("default login ada password hunter2")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with SocksProxy(("pat", "word")) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("://", "://pat:word@"))
        for client in (chart, notification, prometheus, advisor):
            asyncio.run(client(f"http://server.invalid:{server.port}", b""))
    assert len(server.requests) == 4
    for request in server.requests:
        assert request.path.startswith("/answer")
        assert not {"Authorization", "Proxy-Authorization"} & set(request.headers)


@pytest.mark.parametrize("link", ["root", "intermediate", "leaf"])
def test_any_link_of_the_chain_may_be_the_trusted_one(link, chain, serve, git):
    damaged = b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    bundle = "# Zürich\n".encode() + damaged + getattr(chain, link).replace(b"\n", b"\r\n")
    for client in (git, chart, kustomize):
        asyncio.run(client(serve(chain=chain).origin, bundle))


def test_another_intermediate_of_the_same_name_is_not_trusted(chain, serve, git, tmp_path, monkeypatch):
    origin = serve(chain=chain).origin
    other = Chain(tmp_path / "other").intermediate
    for client in (git, chart, kustomize):
        with pytest.raises(TransientError, match=r"CERTIFICATE_VERIFY_FAILED|untrusted"):
            asyncio.run(client(origin, other))
        with pytest.raises(ReconcilerError, match="holds no certificate"):
            asyncio.run(client(origin, b"words"))
    with SocksProxy() as proxy, pytest.raises(TransientError, match="untrusted"):
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        asyncio.run(chart(origin.replace("127.0.0.1", "server.invalid"), other))
