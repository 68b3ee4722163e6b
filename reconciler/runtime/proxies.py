"""Chooses the proxy for a URL by the rules of Go's `httpproxy` package, which kubectl and helm follow."""

import ipaddress
import os
import re
from collections.abc import Mapping
from functools import lru_cache

from python_socks import ProxyType
from yarl import URL

from reconciler.api.errors import UsageError

_SOCKS_SCHEMES = ("socks5", "socks5h")
_SOCKS_PORT = 1080
_HOST_AND_PORT = re.compile(r"\[(.*)\]:(\d*)|([^:]*):(\d*)")

_IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address


def choose(url: URL, environ: Mapping[str, str] = os.environ, *, all_proxy: bool = False) -> URL | None:
    """Returns the proxy that the environment names for `url`, or None for a direct connection.

    Go ignores ALL_PROXY and Git does not, so `all_proxy` makes that variable the last choice.
    """
    name = f"{url.scheme.upper()}_PROXY"
    if all_proxy and not _variable(environ, name):
        name = "ALL_PROXY"
    proxy = _variable(environ, name)
    if not proxy or _is_exempt(url.raw_host or "", url.port, _variable(environ, "NO_PROXY")):
        return None
    return parse(proxy, name)


def parse(text: str, setting: str) -> URL:
    """Parses a proxy's address. The error names `setting` and does not quote `text`, which may hold a password."""
    text = text.strip()
    try:
        url = URL(text if "://" in text else f"http://{text}")
        if url.host and url.port != 0 and url.scheme in ("http", "https", *_SOCKS_SCHEMES):
            return url
    except ValueError:
        pass
    raise UsageError(f"{setting} is not an http://, https:// or socks5:// address; correct it")


def is_socks(proxy: URL) -> bool:
    return proxy.scheme in _SOCKS_SCHEMES


def socks_arguments(proxy: URL) -> tuple[ProxyType, str, int, str | None, str | None, bool]:
    """Returns the arguments of python-socks's `Proxy`. As in Go, the proxy resolves the host's name."""
    return ProxyType.SOCKS5, proxy.raw_host or "", proxy.port or _SOCKS_PORT, proxy.user, proxy.password, True


def is_loopback(host: str) -> bool:
    address = _ip_address(host)
    return address.is_loopback if address else host == "localhost"


def _variable(environ: Mapping[str, str], name: str) -> str:
    return environ.get(name) or environ.get(name.lower(), "")


@lru_cache(maxsize=16384)  # Every request to every cluster asks.
def _is_exempt(host: str, port: int | None, no_proxy: str) -> bool:
    rules = (rule.strip() for rule in no_proxy.lower().split(","))
    return is_loopback(host) or any(_covers(rule, host, port) for rule in rules if rule)


def _covers(rule: str, host: str, port: int | None) -> bool:
    """Tells whether one entry of NO_PROXY matches. A malformed entry matches nothing."""
    if rule == "*":
        return True
    address = _ip_address(host)
    if "/" in rule:
        try:
            return address is not None and address in ipaddress.ip_network(rule, strict=False)
        except ValueError:
            return False
    if parts := _HOST_AND_PORT.fullmatch(rule):
        rule = parts[1] or parts[3] or ""
        if (parts[2] or parts[4]) not in (None, "", str(port)):
            return False
    if address:
        return address == _ip_address(rule)
    domain = _punycode(rule.removeprefix("*.").removeprefix("."))
    only_subdomains = rule.startswith((".", "*."))
    return bool(rule) and (host.endswith(f".{domain}") or (host == domain and not only_subdomains))


def _ip_address(text: str) -> _IpAddress | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped
    return address


def _punycode(domain: str) -> str:
    try:
        return domain.encode("idna").decode()
    except UnicodeError:
        return domain
