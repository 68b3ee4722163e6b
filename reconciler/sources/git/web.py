"""HTTP requests for one call: trust, proxies, and sockets that the deadline can break."""

import base64
import contextlib
import ipaddress
import re
import socket
import ssl
import urllib.request
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import urllib3

from reconciler.model.errors import ReconcilerError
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
        insecure = self._credentials.towards(address).insecure
        proxy = proxy_for(address, self._credentials.proxy)
        tls: dict[str, Any] = {}
        if address.scheme == "https":
            tls["ssl_context"] = _trust(self._credentials.ca_bundle, insecure)
        manager = self._through(proxy, tls) if proxy else urllib3.PoolManager(**tls)
        manager.pool_classes_by_scheme = {
            scheme: self._breakable(pool) for scheme, pool in manager.pool_classes_by_scheme.items()
        }
        return manager

    def _through(self, proxy: str, tls: dict[str, Any]) -> urllib3.ProxyManager:
        try:
            address = urls.parse(proxy if "://" in proxy else f"http://{proxy}")
        except ReconcilerError:
            address = None
        if address is None or address.scheme not in ("http", "https"):
            raise ReconcilerError(f"the proxy {urls.redact(proxy)} is not an http:// or https:// URL")
        login = {"Proxy-Authorization": basic(address.user, address.password)} if address.user else {}
        trust = _trust(self._credentials.ca_bundle, False) if address.scheme == "https" else None
        return urllib3.ProxyManager(str(address), proxy_headers=login, proxy_ssl_context=trust, **tls)

    def _breakable(self, pool: Any) -> Any:
        call = self._call

        def make(*arguments: Any, **options: Any) -> Any:
            made = pool(*arguments, **options)
            made.ConnectionCls = _CONNECTIONS[made.scheme]
            made.conn_kw["call"] = call
            return made

        return make


class _Adopted(urllib3.connection.HTTPConnection):
    def __init__(self, *arguments: Any, call: calls.Call, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._call = call

    def _new_conn(self) -> socket.socket:
        return self._call.adopt(super()._new_conn())


class _AdoptedTLS(_Adopted, urllib3.connection.HTTPSConnection):
    def connect(self) -> None:
        super().connect()
        self.is_verified = True  # Otherwise every poll warns of the insecureSkipTLSVerify that was asked for.


_CONNECTIONS = {"http": _Adopted, "https": _AdoptedTLS}


def basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def proxy_for(address: urls.Address, configured: str) -> str:
    """The GitRepo's own proxy, or else the environment's unless NO_PROXY covers the host."""
    if configured:
        return configured
    proxies = urllib.request.getproxies_environment()
    exempt = re.split(r"[\s,]+", proxies.get("no", "").lower())
    if any(_covers(rule, address) for rule in exempt if rule):
        return ""
    return proxies.get(address.scheme) or proxies.get("all", "")


def _covers(rule: str, address: urls.Address) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(address.host) in ipaddress.ip_network(rule, strict=False)
    domain = rule.removesuffix(f":{address.origin[2]}").lstrip("*.").strip("[]")
    return rule == "*" or address.host == domain or address.host.endswith(f".{domain}")


@lru_cache(maxsize=32)  # Loading the system's roots takes longer than a poll.
def _trust(ca_bundle: str, insecure: bool) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif ca_bundle:
        pem = text(base64.b64decode(ca_bundle)).encode("ascii", errors="ignore").decode()
        try:
            context.load_verify_locations(cadata=pem)
        except (ssl.SSLError, ValueError):
            raise ReconcilerError("caBundle holds no certificate; give it PEM text, in base64") from None
    return context
