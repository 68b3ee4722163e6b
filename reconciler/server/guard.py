"""Checks the token, host and origin of each HTTP request.

There is no cookie, so a browser attaches no credential by itself, and another site has none to borrow.
"""

import hmac
import ipaddress
import socket

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from reconciler.api.errors import ReconcilerError
from reconciler.server import pages
from reconciler.server.access import Tokens

_OPEN = {"/metrics", "/healthz", "/readyz", "/webhook"}
_CHALLENGE = {"WWW-Authenticate": "Bearer"}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def guard(tokens: Tokens) -> Middleware:
    private = _is_loopback(tokens.host)

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if private and request.path != "/webhook":  # A webhook is signed, and often arrives through a tunnel.
            _check_host(request)
        if request.path not in _OPEN:
            _check_token(request, tokens)
        try:
            return await handler(request)
        except ReconcilerError as error:
            raise web.HTTPConflict(text=f"{error}\n") from None

    return check


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)


def offers(request: web.Request, token: str) -> bool:
    offered = request.headers.get("Authorization", "").encode(errors="replace")
    return hmac.compare_digest(offered, f"Bearer {token}".encode())


def _check_token(request: web.Request, tokens: Tokens) -> None:
    full = offers(request, tokens.full)
    if not (full or offers(request, tokens.read)):
        if request.path == "/":
            headers = _CHALLENGE | pages.headers()
            raise web.HTTPUnauthorized(text=pages.sign_in(), content_type="text/html", headers=headers)
        raise web.HTTPUnauthorized(text="this needs the daemon's token\n", headers=_CHALLENGE)
    if request.method in ("GET", "HEAD"):
        return
    if not full:
        raise web.HTTPForbidden(text="this token is read-only\n")
    # A proxy in front may add the token to whatever a signed-in browser sends.
    if request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin" or _foreign_origin(request):
        raise web.HTTPForbidden(text="a request from another site can decide nothing\n")


def _foreign_origin(request: web.Request) -> bool:
    """Returns whether Origin names another site. Over plain HTTP, browsers send no Sec-Fetch-Site."""
    origin = request.headers.get("Origin")
    if not origin or "Sec-Fetch-Site" in request.headers:
        return False
    return origin.partition("://")[2] != request.host


def _check_host(request: web.Request) -> None:
    """Refuses a foreign Host header, which is what a site sends after DNS rebinding to this machine."""
    host = request.host.lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if name not in ("localhost", socket.gethostname().lower()) and _address(name) is None:
        raise web.HTTPMisdirectedRequest(
            text="on a loopback address, the daemon answers only to localhost or an IP address\n"
        )


def _is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
