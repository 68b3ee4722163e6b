"""A cluster's address and current credentials, chosen from its kubeconfig as kubectl chooses them."""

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
from kubernetes.aio.config import incluster_config
from kubernetes.aio.config.config_exception import ConfigException
from yarl import URL

from reconciler.api.data import Object
from reconciler.api.errors import UsageError
from reconciler.kube import oidc, plugin
from reconciler.kube.kubeconfig import Address, Context, pem, refuse_contradictions, select
from reconciler.kube.renewal import Renewable
from reconciler.runtime import proxies, tls

_REREAD_SECONDS = 60  # Token files and certificates rotate.


@dataclass(frozen=True, slots=True, kw_only=True)
class Login:
    server: str
    tls: ssl.SSLContext
    server_name: str | None
    proxy: URL | None = field(repr=False)  # The kubeconfig's own.
    headers: tuple[tuple[str, str], ...] = field(repr=False)
    expires: float


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class _Proof:
    """What a client shows to say who it is."""

    authorization: str = ""
    certificate: bytes = b""
    key: bytes = b""
    expires: float = float("inf")


class Credentials:
    """Gives the current Login for one cluster, and reads its kubeconfig again when that expires or is refused."""

    def __init__(self, address: Address, *, urgent: bool = False) -> None:
        """The plugin of `urgent` credentials, such as those that renew a Lease, waits for no other plugin."""
        self._address = address
        self._urgent = urgent
        self._login = Renewable[Login]()
        self._plugin: plugin.Plugin | None = None  # Its answer is kept only while some cluster holds it.
        self._issued: plugin.Issued | None = None

    async def login(self, rejected: Login | None = None) -> Login:
        """However many callers bring the same rejected login, it is renewed once."""
        return await self._login.get(lambda: self._renew(rejected), rejected)

    async def _renew(self, rejected: Login | None) -> Login:
        previous = self._login.current
        try:
            context = await asyncio.to_thread(select, self._address) or _in_cluster()
            login = await self._log_in(context, refused=rejected is not None and rejected is previous)
        except tls.NoCertificate:
            raise UsageError("the kubeconfig's certificate authority is not PEM text; correct it") from None
        except (ConfigException, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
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
        if server.username:
            login = (urllib.parse.unquote(server.username), urllib.parse.unquote(server.password or ""))
            proof = _Proof(authorization=aiohttp.encode_basic_auth(*login))
        elif server.scheme == "https":
            proof = await self._prove(context, authority, refused=refused)
        else:
            proof = _Proof()  # kubectl sends a user's credentials only over TLS.
        headers = [("Authorization", proof.authorization.strip())] if proof.authorization else []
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
                certificate=proof.certificate,
                key=proof.key,
            ),
            server_name=cluster.get("tls-server-name") or None,
            proxy=proxies.parse(proxy, "the kubeconfig's proxy-url") if proxy else None,
            headers=tuple(headers),
            expires=min(proof.expires, time.time() + _REREAD_SECONDS),
        )

    async def _prove(self, context: Context, authority: bytes, *, refused: bool) -> _Proof:
        """A token or password wins over an auth-provider. A plugin runs only if the user has nothing else."""
        user = context.user
        certificate = pem(user, "client-certificate")
        proof = _Proof(
            authorization=_static_authorization(user),
            certificate=certificate,
            key=pem(user, "client-key") if certificate else b"",
        )
        if user.get("auth-provider") and not proof.authorization:
            token = await oidc.id_token(context)
            return replace(proof, authorization=f"Bearer {token.text}", expires=token.expires)
        if proof.authorization or proof.certificate or not user.get("exec"):
            return proof
        self._plugin = plugin.shared(user["exec"], context.cluster, authority, queued=not self._urgent)
        self._issued = issued = await self._plugin.issue(self._issued if refused else None)
        return _Proof(
            authorization=f"Bearer {issued.token}" if issued.token else "",
            certificate=issued.certificate,
            key=issued.key,
            expires=issued.expires,
        )


def _in_cluster() -> Context:
    if incluster_config.SERVICE_HOST_ENV_NAME not in os.environ:
        raise UsageError(
            "no kubeconfig was found, and this is not a pod; pass --kubeconfig or set KUBECONFIG"
        )
    token, authority = incluster_config.SERVICE_TOKEN_FILENAME, incluster_config.SERVICE_CERT_FILENAME
    found = SimpleNamespace(api_key={})
    incluster_config.InClusterConfigLoader(token, authority, try_refresh_token=False).load_and_set(found)
    return Context("", {"server": found.host, "certificate-authority": authority}, {"tokenFile": token})


def _server(context: Context) -> urllib.parse.SplitResult:
    """Without a scheme, an address is plain HTTP as in kubectl, unless there are credentials or TLS settings."""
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
    yield from (("Impersonate-Group", group) for group in user.get("as-groups") or [])
    for key, values in (user.get("as-user-extra") or {}).items():
        yield from ((f"Impersonate-Extra-{urllib.parse.quote(key, safe='')}", value) for value in values)


def _static_authorization(user: Object) -> str:
    if token := _token(user):
        return f"Bearer {token}"
    if user.get("username"):
        return aiohttp.encode_basic_auth(user["username"], user.get("password") or "")
    return ""


def _token(user: Object) -> str:
    """The token file wins, being the one that rotates. `token` stands in while that is empty or unreadable."""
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
