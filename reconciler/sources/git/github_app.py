"""Trades a GitHub App's private key for an installation's token."""

import base64
import time

import orjson

from reconciler.api import limits
from reconciler.api.data import dig, digest, encode
from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.sources import urls
from reconciler.sources.git.credentials import APP_KEYS, Credentials
from reconciler.sources.git.web import Web

_REUSE_SECONDS = 45 * 60  # A token lasts an hour.
_tokens: dict[str, tuple[str, float]] = {}


def token(address: urls.Address, credentials: Credentials, web: Web) -> str:
    kept, until = _tokens.get(_key(credentials), ("", 0.0))
    if time.time() >= until:
        kept = _request(address, credentials, web)
        _tokens[_key(credentials)] = kept, time.time() + _REUSE_SECONDS
    return kept


def forget(credentials: Credentials) -> None:
    _tokens.pop(_key(credentials), None)


def api_url(address: urls.Address) -> str:
    if address.host == "github.com" or address.host.endswith(".ghe.com"):
        return f"https://api.{address.host}"
    return f"{address.scheme}://{address.authority}/api/v3"


def _key(credentials: Credentials) -> str:
    return digest(credentials.home and credentials.home.origin, *map(credentials.get, APP_KEYS))


def _request(address: urls.Address, credentials: Credentials, web: Web) -> str:
    app, installation, key = (credentials.get(name).strip() for name in APP_KEYS)
    if not (app and installation.isdecimal() and key):
        raise ReconcilerError(f"a GitHub App's Secret needs all of {', '.join(APP_KEYS)}")
    response = web.request(
        f"{api_url(address)}/app/installations/{installation}/access_tokens",
        {"Authorization": f"Bearer {_jwt(app, key)}", "Accept": "application/vnd.github+json"},
        b"",
    )
    issued = dig(orjson.loads(response.read(limits.MIB)), "token") if response.status == 201 else None
    if not isinstance(issued, str):
        raise TransientError(f"HTTP {response.status}: GitHub gave the App no token; check its ids and key")
    return issued


def _jwt(app: str, pem: str) -> str:
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import padding, rsa

    try:
        key = serialization.load_pem_private_key(pem.encode(), password=None)
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, rsa.RSAPrivateKey):
        raise ReconcilerError("github_app_private_key is not an RSA key; use the PEM file that GitHub gave")
    now = int(time.time())
    claims = {"iss": app, "iat": now - 60, "exp": now + 300}  # Both leave room for a clock that is off.
    signed = _part(encode({"alg": "RS256", "typ": "JWT"})) + b"." + _part(encode(claims))
    return (signed + b"." + _part(key.sign(signed, padding.PKCS1v15(), hashes.SHA256()))).decode()


def _part(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data).rstrip(b"=")
