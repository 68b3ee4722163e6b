"""A kubeconfig's `auth-provider` of the kind `oidc`.

Many issuers accept a refresh token only once. So all clusters that hold one refresh token share one refresh,
and the new tokens are written back to the kubeconfig, as kubectl does.
"""

import asyncio
import base64
import logging
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote_plus

import aiohttp
import orjson
from yarl import URL

from reconciler.api import limits
from reconciler.api.data import Json, Object, dig, digest
from reconciler.api.errors import ReconcilerError, TransientError, UsageError
from reconciler.kube import kubeconfig
from reconciler.kube.renewal import EXPIRY_MARGIN_SECONDS, Renewable, renewal_time
from reconciler.runtime import http, tls

log = logging.getLogger(__name__)

_TIMEOUT = aiohttp.ClientTimeout(total=30)


@dataclass(frozen=True, slots=True, repr=False)
class IdToken:
    text: str
    expires: float


class _Grant:
    """One login at an issuer: its latest refresh token, and the ID token that came with it."""

    def __init__(self, refresh_token: str) -> None:
        self.refresh_token = refresh_token
        self.id_token = Renewable[IdToken]()
        self.warned = False  # Whether the log has said that the tokens cannot be saved.


# Each grant is listed under every refresh token that it has had. A kubeconfig that is in a Secret, or that
# cannot be written, still holds the first.
_grants: dict[str, _Grant] = {}


async def id_token(context: kubeconfig.Context) -> IdToken:
    config = context.user["auth-provider"].get("config") or {}
    stored = config.get("id-token") or ""
    if _expiry(stored) > time.time() + EXPIRY_MARGIN_SECONDS:
        return IdToken(stored, renewal_time(_expiry(stored)))
    for name in ("refresh-token", "idp-issuer-url", "client-id"):
        if not config.get(name):
            raise UsageError(f"the kubeconfig has no valid id-token, and no {name} to get one; log in again")
    grant = _grants.setdefault(_key(config, config["refresh-token"]), _Grant(config["refresh-token"]))
    # A caller that is cancelled must not lose the issuer's only answer.
    return await asyncio.shield(_renew_and_save(grant, config, context))


async def _renew_and_save(grant: _Grant, config: Object, context: kubeconfig.Context) -> IdToken:
    """Each user who holds the grant is updated, even if another user's cluster did the refresh."""
    token = await grant.id_token.get(lambda: _refresh(grant, config))
    tokens = {"id-token": token.text, "refresh-token": grant.refresh_token}
    try:
        await asyncio.to_thread(kubeconfig.save_tokens, context, tokens)
    except ReconcilerError as error:
        if grant.refresh_token != config["refresh-token"] and not grant.warned:
            grant.warned = True
            log.warning("the new OIDC refresh token will be lost when this process ends: %s", error)
    if not token.text:
        raise UsageError("the OIDC issuer gave no id_token; log in again, with the scope openid")
    return token


async def _refresh(grant: _Grant, config: Object) -> IdToken:
    answer = await _ask_issuer(config, grant.refresh_token)
    grant.refresh_token = str(dig(answer, "refresh_token") or grant.refresh_token)
    _grants[_key(config, grant.refresh_token)] = grant
    token = str(dig(answer, "id_token") or "")
    return IdToken(token, renewal_time(_expiry(token)))


async def _ask_issuer(config: Object, refresh_token: str) -> Json:
    authority = kubeconfig.pem(config, "idp-certificate-authority")
    trust = tls.context(authority, system_roots=not authority)
    discovery = URL(config["idp-issuer-url"].rstrip("/") + "/.well-known/openid-configuration")
    client_id = config["client-id"]
    secret = config.get("client-secret") or ""
    form = {"grant_type": "refresh_token", "refresh_token": refresh_token}
    async with http.Session() as session:
        status, answer = await _call(session, "GET", discovery, trust=trust, allow_redirects=True)
        endpoint = dig(answer, "token_endpoint")
        if status != 200 or not isinstance(endpoint, str):
            raise TransientError(
                f"the OIDC issuer names no token_endpoint (HTTP {status}); check the kubeconfig's idp-issuer-url"
            )
        # Issuers differ in where they want the client's login. Go's oauth2 tries the header, then the form.
        header = {"Authorization": aiohttp.encode_basic_auth(quote_plus(client_id), quote_plus(secret))}
        status, answer = await _call(session, "POST", URL(endpoint), trust=trust, data=form, headers=header)
        if status != 200 or dig(answer, "error"):
            form["client_id"] = client_id
            if secret:
                form["client_secret"] = secret
            status, answer = await _call(session, "POST", URL(endpoint), trust=trust, data=form)
    if status >= 500 or status == 429:
        raise TransientError(f"the OIDC issuer answered {status}")
    if status != 200 or dig(answer, "error"):
        raise UsageError(f"the OIDC issuer refuses the refresh token (HTTP {status}); log in again")
    return answer


async def _call(session: http.Session, method: str, url: URL, **options: Any) -> tuple[int, Json]:
    """The status, and the body if that is JSON. An error quotes nothing, since requests hold secrets."""
    try:
        async with session.request(method, url, timeout=_TIMEOUT, **options) as response:
            body = await http.read_at_most(response, limits.MIB)
    except (aiohttp.ClientError, TimeoutError, http.TooLarge) as error:
        raise TransientError(f"the OIDC issuer cannot be reached ({type(error).__name__})") from None
    try:
        return response.status, orjson.loads(body)
    except orjson.JSONDecodeError:
        return response.status, None


def _key(config: Object, refresh_token: str) -> str:
    return digest(config["idp-issuer-url"], config["client-id"], refresh_token)


def _expiry(token: str) -> float:
    """The `exp` claim of a JWT, or 0 if it cannot be read."""
    try:
        return float(orjson.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"])
    except (ValueError, LookupError, TypeError):
        return 0
