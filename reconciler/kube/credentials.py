"""Turns a kubeconfig's context into an address, TLS settings and headers, as kubectl does.

The `kubernetes` package finds a pod's own cluster. Its KubeConfigLoader is not used, because it can sign in as
another user than kubectl would: it ignores impersonation, prefers a plugin to a token and a token to its file,
and goes on without a plugin that fails. It also leaves private keys in temporary files until the process ends.
"""

import asyncio
import contextlib
import os
import ssl
import time
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

import aiohttp
from yarl import URL

from reconciler.api.data import Object
from reconciler.api.errors import UsageError
from reconciler.kube.auth_plugins import Credential, Plugin, Renewable, oidc_token, shared_plugin
from reconciler.kube.kubeconfig import Address, Context, pem, refuse_contradictions, select
from reconciler.runtime import proxies, tls

_REREAD_SECONDS = 60  # Token files and certificates rotate.


@dataclass(frozen=True, slots=True, kw_only=True)
class Login:
    """A Login is all that a request needs to reach one API server as one user, until it expires."""

    server: str
    tls: ssl.SSLContext
    server_name: str | None
    proxy: URL | None = field(repr=False)  # The kubeconfig's own.
    headers: tuple[tuple[str, str], ...] = field(repr=False)
    expires: float


class Credentials:
    """Credentials own the current Login for one cluster, and read the kubeconfig again to renew it.

    After the first Login, the context and the server never change, whatever becomes of the kubeconfig.
    """

    def __init__(self, address: Address, *, urgent: bool = False) -> None:
        """The plugin of `urgent` credentials, such as those that renew a Lease, waits for no other plugin."""
        self._address = address
        self._urgent = urgent
        self._login = Renewable[Login]()
        self._plugin: Plugin | None = None  # Its answer is kept only while some cluster holds it.
        self._issued: Credential | None = None

    async def login(self, rejected: Login | None = None) -> Login:
        """Returns the current Login. However many callers bring a `rejected` one, it is renewed once."""
        return await self._login.get(lambda: self._renew(rejected), rejected)

    async def _renew(self, rejected: Login | None) -> Login:
        previous = self._login.current
        try:
            context = await asyncio.to_thread(lambda: select(self._address) or _in_cluster())
            login = await self._log_in(context, refused=rejected is not None and rejected is previous)
        except tls.NoCertificate:
            raise UsageError("the kubeconfig's certificate authority is not PEM text; correct it") from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            # These messages can quote a kubeconfig's entry.
            cause = type(error).__name__
            if isinstance(error, OSError) and error.filename:
                cause = f"{error.filename}: {error.strerror}"
            raise UsageError(
                f"cannot load the cluster's credentials ({cause}); try them with kubectl"
            ) from None
        # A later `kubectl config use-context` must not send this cluster's objects to another.
        self._address = replace(self._address, context=context.name)
        if previous and previous.server != login.server:
            raise UsageError(f"context {context.name!r} now names another server; restart to follow it")
        return login

    async def _log_in(self, context: Context, *, refused: bool) -> Login:
        refuse_contradictions(context)
        cluster = context.cluster
        server = _server(context)
        authority = pem(cluster, "certificate-authority")
        credential = Credential()
        authorization = ""
        if server.username:
            login = (urllib.parse.unquote(server.username), urllib.parse.unquote(server.password or ""))
            authorization = aiohttp.encode_basic_auth(*login)
        elif server.scheme == "https":  # kubectl sends a user's credentials only over TLS.
            credential = await self._credential(context, authority, refused=refused)
            if credential.token:
                authorization = f"Bearer {credential.token}"
            elif username := context.user.get("username"):
                authorization = aiohttp.encode_basic_auth(username, context.user.get("password") or "")
        headers = [("Authorization", authorization.strip())] if authorization else []
        headers += _impersonation(context.user)
        if not all(value.isprintable() for _, value in headers):
            raise UsageError(
                "the kubeconfig's token or user has a line break or control character; remove it"
            )
        proxy = cluster.get("proxy-url")
        return Login(
            server=f"{server.scheme}://{server.netloc.rpartition('@')[2]}{server.path.rstrip('/')}",
            tls=tls.context(
                authority,
                system_roots=not authority,
                verify=not cluster.get("insecure-skip-tls-verify"),
                certificate=credential.certificate,
                key=credential.key,
            ),
            server_name=cluster.get("tls-server-name") or None,
            proxy=proxies.parse(proxy, "the kubeconfig's proxy-url") if proxy else None,
            headers=tuple(headers),
            expires=min(credential.expires, time.time() + _REREAD_SECONDS),
        )

    async def _credential(self, context: Context, authority: bytes, *, refused: bool) -> Credential:
        """Prefers a token or password to an auth-provider, and runs a plugin only if there is nothing else."""
        user = context.user
        certificate = pem(user, "client-certificate")
        token = _token(user)
        key = pem(user, "client-key") if certificate else b""
        if not (token or user.get("username")):
            if user.get("auth-provider"):
                return replace(await oidc_token(context), certificate=certificate, key=key)
            if user.get("exec") and not certificate:
                self._plugin = shared_plugin(
                    user["exec"], context.cluster, authority, queued=not self._urgent
                )
                self._issued = await self._plugin.issue(self._issued if refused else None)
                return self._issued
        return Credential(token=token, certificate=certificate, key=key)


def _in_cluster() -> Context:
    # Importing this package takes a fifth of a second.
    from kubernetes.aio.config import incluster_config
    from kubernetes.aio.config.config_exception import ConfigException

    if incluster_config.SERVICE_HOST_ENV_NAME not in os.environ:
        raise UsageError(
            "no kubeconfig was found, and this is not a pod; pass --kubeconfig or set KUBECONFIG"
        )
    token = incluster_config.SERVICE_TOKEN_FILENAME
    authority = incluster_config.SERVICE_CERT_FILENAME
    found = SimpleNamespace(api_key={})
    try:
        incluster_config.InClusterConfigLoader(token, authority, try_refresh_token=False).load_and_set(found)
    except ConfigException as error:
        raise ValueError(str(error)) from None
    return Context("", {"server": found.host, "certificate-authority": authority}, {"tokenFile": token})


def _server(context: Context) -> urllib.parse.SplitResult:
    """Parses the address. With no scheme it is HTTP, as in kubectl, unless there is a user or a TLS setting."""
    text = (context.cluster.get("server") or "").strip()
    if "://" not in text:
        tls_settings = ("certificate-authority", "certificate-authority-data", "insecure-skip-tls-verify")
        secure = context.user or any(map(context.cluster.get, tls_settings))
        text = f"https://{text}" if secure else f"http://{text}"
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(text)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    raise UsageError("the kubeconfig's server is not an address such as https://host:6443; correct it")


def _impersonation(user: Object) -> Iterator[tuple[str, str]]:
    for name, header in (("as", "Impersonate-User"), ("as-uid", "Impersonate-Uid")):
        if user.get(name):
            yield header, str(user[name])
    for group in user.get("as-groups") or []:
        yield "Impersonate-Group", group
    for key, values in (user.get("as-user-extra") or {}).items():
        for value in values:
            yield f"Impersonate-Extra-{urllib.parse.quote(key, safe='')}", value


def _token(user: Object) -> str:
    """Prefers the token file, which rotates. `token` stands in while the file is empty or unreadable."""
    inline: str = user.get("token") or ""
    if not user.get("tokenFile"):
        return inline
    try:
        token = Path(user["tokenFile"]).read_text().strip() or inline
    except OSError:
        if not inline:
            raise
        token = inline
    if not token:
        raise UsageError(f"the token file {user['tokenFile']} is empty; put the token in it")
    return token
