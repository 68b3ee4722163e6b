"""A cluster's address and current credentials, renewed as they expire."""

import asyncio
import base64
import contextlib
import os
import ssl
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, lru_cache
from pathlib import Path
from types import SimpleNamespace

from kubernetes.aio.config import incluster_config
from kubernetes.aio.config.config_exception import ConfigException
from kubernetes.aio.config.kube_config import KubeConfigLoader

from reconciler.kube import plugin
from reconciler.kube.kubeconfig import Address, Context, select
from reconciler.model.data import Object
from reconciler.model.errors import ReconcilerError, UsageError

_REREAD_SECONDS = 60  # Token files and certificates rotate.
_EXPIRY_MARGIN_SECONDS = 10


@dataclass(frozen=True, slots=True, kw_only=True)
class Login:
    server: str
    tls: ssl.SSLContext
    server_name: str | None
    proxy: str | None = field(repr=False)
    headers: tuple[tuple[str, str], ...] = field(repr=False)
    expires: float


class Credentials:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._login: Login | None = None
        self._renewing = asyncio.Lock()
        self._failure: ReconcilerError | None = None

    async def login(self, rejected: Login | None = None) -> Login:
        """However many callers bring the same rejected login, it is renewed once."""
        if self._login and self._login is not rejected and time.time() < self._login.expires:
            return self._login
        stale, earlier_failure = self._login, self._failure
        async with self._renewing:
            if self._login and self._login is not stale:
                return self._login
            if self._failure and self._failure is not earlier_failure:
                raise self._failure  # Those who waited for a plugin that hung do not each run it again.
            try:
                self._login = await self._renew()
            except ReconcilerError as error:
                self._failure = error
                raise
            return self._login

    async def _renew(self) -> Login:
        try:
            context = await asyncio.to_thread(select, self._address) or _in_cluster()
            login = await _log_in(context)
        except (ConfigException, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            # The library's messages can quote a whole kubeconfig entry.
            cause = type(error).__name__
            if isinstance(error, OSError) and error.filename:
                cause = f"{error.filename}: {error.strerror}"
            raise UsageError(
                f"cannot load the cluster's credentials ({cause}); try them with kubectl"
            ) from None
        # A later `kubectl config use-context` must not send this cluster's objects to another.
        self._address = replace(self._address, context=context.name)
        if self._login and self._login.server != login.server:
            raise UsageError(f"context {context.name!r} now names another server; restart to follow it")
        return login


def _in_cluster() -> Context:
    if incluster_config.SERVICE_HOST_ENV_NAME not in os.environ:
        raise UsageError(
            "no kubeconfig was found, and this is not a pod; pass --kubeconfig or set KUBECONFIG"
        )
    token, authority = incluster_config.SERVICE_TOKEN_FILENAME, incluster_config.SERVICE_CERT_FILENAME
    found = SimpleNamespace(api_key={})
    incluster_config.InClusterConfigLoader(token, authority, try_refresh_token=False).load_and_set(found)
    return Context("", {"server": found.host, "certificate-authority": authority}, {"tokenFile": token})


async def _log_in(context: Context) -> Login:
    cluster, user = context.cluster, context.user
    certificate, key = _pem(user, "client-certificate"), _pem(user, "client-key")
    authority = _pem(cluster, "certificate-authority")
    if user.get("exec"):
        issued = await plugin.issue(user["exec"], cluster, authority)
        authorization = f"Bearer {issued['token']}" if issued.get("token") else None
        certificate, key = issued.get("clientCertificateData", certificate), issued.get("clientKeyData", key)
        stamp = issued.get("expirationTimestamp")
        expires = (
            datetime.fromisoformat(stamp).timestamp() - _EXPIRY_MARGIN_SECONDS if stamp else float("inf")
        )
    else:
        authorization, expires = await _static_authorization(user), time.time() + _REREAD_SECONDS
    headers = [("Authorization", authorization.strip())] if authorization else []
    headers += _impersonation(user)
    if not all(value.isprintable() for _, value in headers):
        raise UsageError("the kubeconfig's token or user has a line break or control character; remove it")
    server = _url(cluster.get("server") or "", "server")
    proxy = cluster.get("proxy-url")
    verify = not cluster.get("insecure-skip-tls-verify")
    return Login(
        server=server,
        tls=_tls(authority, certificate, key, verify),
        server_name=cluster.get("tls-server-name"),
        proxy=_url(proxy, "proxy-url") if proxy else _proxy_for(server),
        headers=tuple(headers),
        expires=max(expires, time.time() + 1),
    )


def _url(text: str, name: str) -> str:
    url = (text if "://" in text else f"https://{text}").strip().rstrip("/")
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise UsageError(f"the kubeconfig's {name} is not an address such as https://host:6443; correct it")


def _impersonation(user: Object) -> Iterator[tuple[str, str]]:
    for name, header in (("as", "Impersonate-User"), ("as-uid", "Impersonate-Uid")):
        if user.get(name):
            yield header, str(user[name])
    yield from (("Impersonate-Group", group) for group in user.get("as-groups") or [])
    for key, values in (user.get("as-user-extra") or {}).items():
        yield from ((f"Impersonate-Extra-{urllib.parse.quote(key, safe='')}", value) for value in values)


async def _static_authorization(user: Object) -> str | None:
    """A token, token file, password or OIDC provider."""
    if user.get("tokenFile"):  # It wins in kubectl, and is the one that rotates.
        user = {key: value for key, value in user.items() if key != "token"}
    config = {
        "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
        "clusters": [{"name": "only", "cluster": {}}],
        "users": [{"name": "only", "user": user}],
    }
    found = SimpleNamespace(api_key={})
    await KubeConfigLoader(config, active_context="only").load_and_set(found)
    authorization: str | None = found.api_key.get("BearerToken")
    return authorization


def _pem(block: Object, name: str) -> str:
    if data := block.get(f"{name}-data"):
        return base64.b64decode(data).decode()
    return Path(block[name]).read_text() if block.get(name) else ""


@lru_cache(maxsize=16384)
def _tls(authority: str, certificate: str, key: str, verify: bool) -> ssl.SSLContext:
    """Cached because connections are pooled by context: only a changed certificate needs new ones."""
    context = ssl.create_default_context(cadata=authority or None)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Go accepts, and many clusters use, laxer certificates.
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate:
        with tempfile.NamedTemporaryFile("w") as file:  # OpenSSL takes a key only from a file.
            file.write(f"{certificate}\n{key}")
            file.flush()
            context.load_cert_chain(file.name)
    return context


@cache
def _proxy_for(server: str) -> str | None:
    url = urllib.parse.urlsplit(server)
    local = url.hostname in ("localhost", "127.0.0.1", "::1")
    return (
        None
        if local or urllib.request.proxy_bypass(url.netloc)
        else urllib.request.getproxies().get(url.scheme)
    )
