"""The HTTP session of every asynchronous client, which applies the project's rules for proxies and TLS."""

import asyncio
import socket
import ssl
import sys
from collections.abc import Awaitable, Sequence
from typing import Any, Protocol, Self

import aiohttp
from aiohttp.client_proto import ResponseHandler
from python_socks import ProxyError
from python_socks.async_.asyncio import Proxy
from yarl import URL

from reconciler.runtime import proxies, tls

_KEEPALIVE_SECONDS = 30  # As in client-go.
if sys.platform == "darwin":
    _KEEPALIVE_OPTION = socket.TCP_KEEPALIVE
else:
    _KEEPALIVE_OPTION = socket.TCP_KEEPIDLE


class TooLarge(ValueError):
    """An answer is longer than its reader allows."""


class Request(Awaitable[aiohttp.ClientResponse], Protocol):
    """A request to await, or to use with `async with`, which releases its response."""

    async def __aenter__(self) -> aiohttp.ClientResponse: ...

    async def __aexit__(self, kind: Any, error: Any, traceback: Any, /) -> None: ...


class Session:
    """A pool of connections. It keeps no cookies, and follows no redirect unless a request asks it to.

    aiohttp's own `trust_env` stays off: it reads NO_PROXY differently from Go, and it sends the logins in
    ~/.netrc to whichever host a request names.
    """

    def __init__(self, trace_configs: Sequence[aiohttp.TraceConfig] = ()) -> None:
        self._trace_configs = list(trace_configs)
        # aiohttp takes an HTTP proxy with each request, but a SOCKS proxy needs a connector of its own.
        self._pools: dict[URL | None, aiohttp.ClientSession] = {}
        self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._closed = True
        for pool in self._pools.values():
            await pool.close()

    def request(
        self,
        method: str,
        url: URL,
        *,
        timeout: aiohttp.ClientTimeout,
        trust: ssl.SSLContext | None = None,
        proxy: URL | None = None,
        allow_redirects: bool = False,
        **options: Any,  # Passed on to aiohttp.
    ) -> Request:
        """Starts a request, by default with the system's roots and the environment's proxy."""
        proxy = proxy or proxies.choose(url)
        socks = proxy if proxy and proxies.is_socks(proxy) else None
        return self._pool(socks).request(
            method,
            url,
            timeout=timeout,
            ssl=trust or tls.context(),
            proxy=None if socks else proxy,
            allow_redirects=allow_redirects,
            **options,
        )

    def _pool(self, socks: URL | None) -> aiohttp.ClientSession:
        if self._closed:
            raise aiohttp.ClientConnectionError("the session is closed")
        if socks not in self._pools:
            self._pools[socks] = aiohttp.ClientSession(
                connector=_SocksConnector(socks) if socks else _direct_connector(),
                cookie_jar=aiohttp.DummyCookieJar(),
                headers={"User-Agent": "reconciler"},
                trace_configs=self._trace_configs,
            )
        return self._pools[socks]


async def read_at_most(response: aiohttp.ClientResponse, most_bytes: int) -> bytes:
    """Reads the body, and raises TooLarge if it is longer than `most_bytes`."""
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > most_bytes:
            raise TooLarge
    return bytes(body)


def _direct_connector() -> aiohttp.TCPConnector:
    def open_socket(address: aiohttp.AddrInfoType) -> socket.socket:
        return _keep_alive(socket.socket(*address[:3]))

    return aiohttp.TCPConnector(limit=0, socket_factory=open_socket)


def _keep_alive(connection: socket.socket) -> socket.socket:
    """Turns on TCP's probes, which keep a firewall from forgetting an idle watch."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, _KEEPALIVE_OPTION, _KEEPALIVE_SECONDS)
    return connection


class _SocksConnector(aiohttp.BaseConnector):
    """Connects through SOCKS. aiohttp-socks ignores `server_hostname`, which tls-server-name needs."""

    allowed_protocol_schema_set = frozenset({"http", "https"})

    def __init__(self, proxy: URL) -> None:
        super().__init__(limit=0)
        self._proxy = proxy

    async def _create_connection(
        self, req: aiohttp.ClientRequest, traces: object, timeout: aiohttp.ClientTimeout
    ) -> ResponseHandler:
        loop = asyncio.get_running_loop()
        tunnel = await self._open_tunnel(req, timeout)
        try:
            _, protocol = await loop.create_connection(
                lambda: ResponseHandler(loop),
                sock=_keep_alive(tunnel),
                ssl=req.ssl if req.is_ssl() and isinstance(req.ssl, ssl.SSLContext) else req.is_ssl(),
                server_hostname=(req.server_hostname or req.host) if req.is_ssl() else None,
            )
        except ssl.SSLCertVerificationError as error:
            raise aiohttp.ClientConnectorCertificateError(req.connection_key, error) from error
        except ssl.SSLError as error:
            raise aiohttp.ClientConnectorSSLError(req.connection_key, error) from error
        return protocol

    async def _open_tunnel(self, req: aiohttp.ClientRequest, timeout: aiohttp.ClientTimeout) -> socket.socket:
        proxy = Proxy(*proxies.socks_arguments(self._proxy))
        try:
            return await proxy.connect(req.host, req.port or 0, timeout.sock_connect)
        except (ProxyError, OSError) as error:
            cause = OSError(None, getattr(error, "strerror", None) or str(error))
            raise aiohttp.ClientProxyConnectionError(req.connection_key, cause) from error
