"""HTTP requests for one call: trust, proxies, and sockets that the deadline can break."""

import base64
import socket
import ssl
from collections.abc import Mapping
from typing import Any

import urllib3
from python_socks.sync import Proxy
from yarl import URL

from reconciler.api.errors import ReconcilerError
from reconciler.runtime import proxies, tls
from reconciler.sources import urls
from reconciler.sources.git import call as calls
from reconciler.sources.git.credentials import Credentials, text


class Web:
    def __init__(self, credentials: Credentials, call: calls.Call) -> None:
        self._credentials, self._call = credentials, call
        self._managers: dict[tuple[str, str, int], urllib3.PoolManager] = {}

    def request(self, url: str, headers: Mapping[str, str], body: Any = None) -> urllib3.BaseHTTPResponse:
        """A GET, or a POST if there is a body. Follows no redirect."""
        address = urls.parse(url.partition("?")[0])
        if address.origin not in self._managers:
            self._managers[address.origin] = self._manager(address)
        return self._managers[address.origin].request(
            "GET" if body is None else "POST",
            url,
            body=body,
            headers={"User-Agent": "git/reconciler", **headers},  # Some hosts serve Git only to `git/`.
            timeout=calls.SILENCE_SECONDS,
            retries=False,
            redirect=False,
            preload_content=False,
        )

    def close(self) -> None:
        for manager in self._managers.values():
            manager.clear()

    def _manager(self, address: urls.Address) -> urllib3.PoolManager:
        proxy = self._proxy(address)
        socks = proxy if proxy and proxies.is_socks(proxy) else None
        options: dict[str, Any] = {}
        if address.scheme == "https":
            options["ssl_context"] = self._trust(verify=not self._credentials.towards(address).insecure)
        manager = self._through(proxy, options) if proxy and not socks else urllib3.PoolManager(**options)
        manager.pool_classes_by_scheme = {
            scheme: self._breakable(pool, socks) for scheme, pool in manager.pool_classes_by_scheme.items()
        }
        return manager

    def _proxy(self, address: urls.Address) -> URL | None:
        if self._credentials.proxy:
            return proxies.parse(self._credentials.proxy, "the GitRepo's proxy")
        return proxies.choose(URL(f"{address.scheme}://{address.authority}"), all_proxy=True)

    def _trust(self, *, verify: bool) -> ssl.SSLContext:
        authorities = text(base64.b64decode(self._credentials.ca_bundle)).encode()
        try:
            return tls.context(authorities, verify=verify)
        except tls.NoCertificate:
            raise ReconcilerError("caBundle holds no certificate; give it PEM text, in base64") from None

    def _through(self, proxy: URL, options: dict[str, Any]) -> urllib3.ProxyManager:
        login = {"Proxy-Authorization": basic(proxy.user, proxy.password or "")} if proxy.user else {}
        trust = self._trust(verify=True) if proxy.scheme == "https" else None
        return urllib3.ProxyManager(
            str(proxy.origin()), proxy_headers=login, proxy_ssl_context=trust, **options
        )

    def _breakable(self, pool: Any, socks: URL | None) -> Any:
        call = self._call

        def make(*arguments: Any, **options: Any) -> Any:
            made = pool(*arguments, **options)
            made.ConnectionCls = _CONNECTIONS[made.scheme]
            made.conn_kw.update(call=call, socks=socks)
            return made

        return make


class _Adopted(urllib3.connection.HTTPConnection):
    def __init__(self, *arguments: Any, call: calls.Call, socks: URL | None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._call = call
        self._socks = socks

    def _new_conn(self) -> socket.socket:
        if self._socks:
            proxy = Proxy(*proxies.socks_arguments(self._socks))
            return self._call.adopt(proxy.connect(self.host, self.port, calls.SILENCE_SECONDS))
        return self._call.adopt(super()._new_conn())


class _AdoptedTLS(_Adopted, urllib3.connection.HTTPSConnection):
    def connect(self) -> None:
        super().connect()
        self.is_verified = True  # Otherwise every poll warns of the insecureSkipTLSVerify that was asked for.


_CONNECTIONS = {"http": _Adopted, "https": _AdoptedTLS}


def basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()
