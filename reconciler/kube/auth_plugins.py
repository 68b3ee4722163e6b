"""Gets the credentials that a kubeconfig does not hold itself: from an `exec` plugin, or an OIDC issuer.

Each credential is renewed once for all the clusters that share it. Plugins run a few at a time. Many issuers
accept a refresh token only once, so new tokens are written back to the kubeconfig, as kubectl does.

The `kubernetes` package does neither job rightly. Its ExecProvider cannot stop a plugin, hides its prompts,
does not tell it the cluster, and quotes its output in errors. Its OpenIDRequestor does not verify the issuer's
certificate unless it is given an authority, and sends the client's login only in a header.
"""

import asyncio
import base64
import contextlib
import logging
import math
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar
from urllib.parse import quote_plus
from weakref import WeakKeyDictionary, WeakValueDictionary

import aiohttp
import orjson
from yarl import URL

from reconciler.api import limits
from reconciler.api.data import Json, Object, dig, digest
from reconciler.api.errors import ReconcilerError, TransientError, UsageError
from reconciler.kube import kubeconfig
from reconciler.runtime import http, tls

log = logging.getLogger(__name__)

_EXPIRY_MARGIN_SECONDS = 10
_PLUGIN_SECONDS = 60
_PLUGINS_AT_ONCE = 8  # A cloud's command line takes a second of processor time and 100 MB.
_SLOW_PLUGIN_SECONDS = 15  # After this a plugin gives up its slot, so that hung ones block no others.
_ISSUER_TIMEOUT = aiohttp.ClientTimeout(total=30)


class Expiring(Protocol):
    @property
    def expires(self) -> float: ...


T = TypeVar("T", bound=Expiring)


class Renewable(Generic[T]):
    """A Renewable owns one expiring value that many callers share.

    However many callers find the value stale at once, it is renewed once, and all get that result or failure.
    """

    def __init__(self) -> None:
        self.current: T | None = None
        self._renewing = asyncio.Lock()
        self._failure: ReconcilerError | None = None

    async def get(self, renew: Callable[[], Awaitable[T]], rejected: T | None = None) -> T:
        """Returns the current value, after renewing it if it has expired or a server has `rejected` it."""
        if self.current and self.current is not rejected and time.time() < self.current.expires:
            return self.current
        stale = self.current
        earlier_failure = self._failure
        async with self._renewing:
            if self.current and self.current is not stale:
                return self.current
            if self._failure and self._failure is not earlier_failure:
                raise self._failure  # Those who waited for a plugin that hung do not each run it again.
            try:
                self.current = await renew()
            except ReconcilerError as error:
                self._failure = error
                raise
            return self.current


def _renewal_time(expiry: float) -> float:
    """Returns when to replace a credential that has just been issued: a little early, but never at once."""
    return max(expiry - _EXPIRY_MARGIN_SECONDS, time.time() + 1)


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Credential:
    """A Credential is what a client shows to say who it is: a token, a certificate with its key, or both."""

    token: str = ""
    certificate: bytes = b""
    key: bytes = b""
    expires: float = math.inf


@dataclass(frozen=True, slots=True, kw_only=True)
class _Invocation:
    """An invocation is all that a plugin is told. Equal ones get the same answer, so they share it."""

    command: tuple[str, ...] = field(repr=False)
    env: tuple[tuple[str, str], ...] = field(repr=False)
    interactive: bool
    queued: bool
    install_hint: str


class Plugin:
    """A Plugin owns the latest answer to one invocation. It lasts for as long as some cluster holds it."""

    def __init__(self, call: _Invocation) -> None:
        self._call = call
        self._credential = Renewable[Credential]()

    async def issue(self, rejected: Credential | None) -> Credential:
        return await self._credential.get(self._renew, rejected)

    async def _renew(self) -> Credential:
        """Runs the plugin. An error quotes nothing that the plugin printed, as that may be a secret."""
        remedy = "run kubectl with the same kubeconfig to see why"
        try:
            async with _PluginPool.of_this_loop().turn(self._call):
                status, output = await _run_plugin(self._call)
            if status == 0:
                return _parse_exec_credential(output)
            problem = f"failed with exit status {status}"
        except TimeoutError:
            problem = f"was stopped after {_PLUGIN_SECONDS:g} seconds"
        except OSError as error:
            problem = f"cannot be started ({error.strerror})"
            remedy = self._call.install_hint or "install it, or correct the kubeconfig"
        except (ValueError, TypeError):
            problem = "gave neither a token nor a certificate with its key"
        raise TransientError(f"the credential plugin {Path(self._call.command[0]).name} {problem}; {remedy}")


class _PluginPool:
    """A pool owns the plugins of one event loop, and limits how many of them run at once."""

    _by_loop: "WeakKeyDictionary[asyncio.AbstractEventLoop, _PluginPool]" = WeakKeyDictionary()

    def __init__(self) -> None:
        self.plugins = WeakValueDictionary[_Invocation, Plugin]()
        self._slots = asyncio.Semaphore(_PLUGINS_AT_ONCE)
        self._terminal = asyncio.Lock()

    @classmethod
    def of_this_loop(cls) -> "_PluginPool":
        return cls._by_loop.setdefault(asyncio.get_running_loop(), cls())

    def turn(self, call: _Invocation) -> contextlib.AbstractAsyncContextManager[None]:
        """Waits until a plugin may run. Those that may prompt run one at a time, as they share the terminal."""
        if not call.queued:
            return contextlib.nullcontext()
        return self._terminal if call.interactive else self._slot()

    @contextlib.asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        await self._slots.acquire()
        with contextlib.ExitStack() as held:
            held.callback(self._slots.release)
            timer = asyncio.get_running_loop().call_later(_SLOW_PLUGIN_SECONDS, held.close)
            held.callback(timer.cancel)
            yield


def shared_plugin(config: Object, cluster: Object, authority: bytes, *, queued: bool) -> Plugin:
    """Returns the plugin of a user's `exec` entry. Unless it is `queued`, it waits for no other plugin."""
    if not (config.get("command") and config.get("apiVersion")):
        raise UsageError("the kubeconfig's exec entry needs a command and an apiVersion; add them")
    interactive = _is_interactive(config.get("interactiveMode"))
    spec: Object = {"interactive": interactive}
    if config.get("provideClusterInfo"):
        spec["cluster"] = _cluster_info(cluster, authority)
    request = {"apiVersion": config["apiVersion"], "kind": "ExecCredential", "spec": spec}
    env = {each["name"]: str(each.get("value") or "") for each in config.get("env") or []}
    env["KUBERNETES_EXEC_INFO"] = orjson.dumps(request).decode()
    call = _Invocation(
        command=(config["command"], *map(str, config.get("args") or [])),
        env=tuple(sorted(env.items())),
        interactive=interactive,
        queued=queued,
        install_hint=" ".join((config.get("installHint") or "").split()),
    )
    return _PluginPool.of_this_loop().plugins.setdefault(call, Plugin(call))


def _is_interactive(mode: str | None) -> bool:
    if mode != "Always":
        return mode != "Never" and os.isatty(0) and sys.stderr.isatty()
    if not os.isatty(0):
        raise UsageError(
            "the kubeconfig's credential plugin has interactiveMode Always, and there is no terminal; "
            "use credentials that need no prompt"
        )
    return True


def _cluster_info(cluster: Object, authority: bytes) -> Object:
    keys = ("server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url", "disable-compression")
    info = {key: cluster.get(key) for key in keys}
    info["certificate-authority-data"] = base64.b64encode(authority).decode()
    extensions = {each["name"]: each.get("extension") for each in cluster.get("extensions") or []}
    info["config"] = extensions.get("client.authentication.k8s.io/exec")
    return {key: value for key, value in info.items() if value}


def _parse_exec_credential(output: bytes) -> Credential:
    """Reads an ExecCredential. Raises ValueError or TypeError if it is unusable."""
    answer = orjson.loads(output)

    def status(name: str) -> str:
        return str(dig(answer, "status", name) or "")

    expiry = status("expirationTimestamp")
    credential = Credential(
        token=status("token"),
        certificate=status("clientCertificateData").encode(),
        key=status("clientKeyData").encode(),
        expires=_renewal_time(datetime.fromisoformat(expiry).timestamp()) if expiry else math.inf,
    )
    if bool(credential.certificate) != bool(credential.key) or not (
        credential.token or credential.certificate
    ):
        raise ValueError
    return credential


async def _run_plugin(call: _Invocation) -> tuple[int, bytes]:
    """Returns a plugin's exit status and output. Unless it is interactive, its children are killed with it."""
    stream = None if call.interactive else asyncio.subprocess.DEVNULL
    process = await asyncio.create_subprocess_exec(
        *call.command,
        env=os.environ | dict(call.env),
        stdin=stream,
        stdout=asyncio.subprocess.PIPE,
        stderr=stream,
        start_new_session=not call.interactive,
    )
    try:
        async with asyncio.timeout(_PLUGIN_SECONDS):
            output, _ = await process.communicate()
    except BaseException:
        with contextlib.suppress(ProcessLookupError):
            kill = os.kill if call.interactive else os.killpg
            kill(process.pid, signal.SIGKILL)
        with contextlib.suppress(TimeoutError):  # A child that was not stopped may keep the pipe open.
            await asyncio.wait_for(process.communicate(), 1)
        raise
    return await process.wait(), output


class _Grant:
    """A grant owns one login at an issuer: its latest refresh token, and the ID token that came with it."""

    def __init__(self, refresh_token: str) -> None:
        self.refresh_token = refresh_token
        self.id_token = Renewable[Credential]()
        self.warned = False  # Whether the log has said that the tokens cannot be saved.


# Each grant is listed under every refresh token that it has had. A kubeconfig that is in a Secret, or that
# cannot be written, still holds the first.
_grants: dict[str, _Grant] = {}


async def oidc_token(context: kubeconfig.Context) -> Credential:
    """Returns the ID token of a user whose `auth-provider` is `oidc`, refreshing it if necessary."""
    config = context.user["auth-provider"].get("config") or {}
    stored = config.get("id-token") or ""
    if _expiry(stored) > time.time() + _EXPIRY_MARGIN_SECONDS:
        return Credential(token=stored, expires=_renewal_time(_expiry(stored)))
    for name in ("refresh-token", "idp-issuer-url", "client-id"):
        if not config.get(name):
            raise UsageError(f"the kubeconfig has no valid id-token, and no {name} to get one; log in again")
    grant = _grants.setdefault(_grant_key(config, config["refresh-token"]), _Grant(config["refresh-token"]))
    # A caller that is cancelled must not lose the issuer's only answer.
    return await asyncio.shield(_renew_and_save(grant, config, context))


async def _renew_and_save(grant: _Grant, config: Object, context: kubeconfig.Context) -> Credential:
    """Saves the grant's current tokens for this user, even if another user's cluster did the refresh."""
    credential = await grant.id_token.get(lambda: _refresh(grant, config))
    tokens = {"id-token": credential.token, "refresh-token": grant.refresh_token}
    try:
        await asyncio.to_thread(kubeconfig.save_tokens, context, tokens)
    except ReconcilerError as error:
        if grant.refresh_token != config["refresh-token"] and not grant.warned:
            grant.warned = True
            log.warning("the new OIDC refresh token will be lost when this process ends: %s", error)
    if not credential.token:
        raise UsageError("the OIDC issuer gave no id_token; log in again, with the scope openid")
    return credential


async def _refresh(grant: _Grant, config: Object) -> Credential:
    answer = await _ask_issuer(config, grant.refresh_token)
    grant.refresh_token = str(dig(answer, "refresh_token") or grant.refresh_token)
    _grants[_grant_key(config, grant.refresh_token)] = grant
    token = str(dig(answer, "id_token") or "")
    return Credential(token=token, expires=_renewal_time(_expiry(token)))


async def _ask_issuer(config: Object, refresh_token: str) -> Json:
    authority = kubeconfig.pem(config, "idp-certificate-authority")
    trust = tls.context(authority, system_roots=not authority)
    discovery = URL(config["idp-issuer-url"].rstrip("/") + "/.well-known/openid-configuration")
    client_id = config["client-id"]
    secret = config.get("client-secret") or ""
    form = {"grant_type": "refresh_token", "refresh_token": refresh_token}
    async with http.Session() as session:
        status, answer = await _request(session, "GET", discovery, trust=trust, allow_redirects=True)
        endpoint = dig(answer, "token_endpoint")
        if status != 200 or not isinstance(endpoint, str):
            raise TransientError(
                f"the OIDC issuer names no token_endpoint (HTTP {status}); check the kubeconfig's idp-issuer-url"
            )
        # Issuers differ in where they want the client's login. Go's oauth2 tries the header, then the form.
        header = {"Authorization": aiohttp.encode_basic_auth(quote_plus(client_id), quote_plus(secret))}
        status, answer = await _request(
            session, "POST", URL(endpoint), trust=trust, data=form, headers=header
        )
        if status != 200 or dig(answer, "error"):
            form["client_id"] = client_id
            if secret:
                form["client_secret"] = secret
            status, answer = await _request(session, "POST", URL(endpoint), trust=trust, data=form)
    if status >= 500 or status == 429:
        raise TransientError(f"the OIDC issuer answered {status}")
    if status != 200 or dig(answer, "error"):
        raise UsageError(f"the OIDC issuer refuses the refresh token (HTTP {status}); log in again")
    return answer


async def _request(session: http.Session, method: str, url: URL, **options: Any) -> tuple[int, Json]:
    """Returns the status, and the body if that is JSON. An error quotes nothing, as requests hold secrets."""
    try:
        async with session.request(method, url, timeout=_ISSUER_TIMEOUT, **options) as response:
            body = await http.read_at_most(response, limits.MIB)
    except (aiohttp.ClientError, TimeoutError, http.TooLarge) as error:
        raise TransientError(f"the OIDC issuer cannot be reached ({type(error).__name__})") from None
    try:
        return response.status, orjson.loads(body)
    except orjson.JSONDecodeError:
        return response.status, None


def _grant_key(config: Object, refresh_token: str) -> str:
    return digest(config["idp-issuer-url"], config["client-id"], refresh_token)


def _expiry(token: str) -> float:
    """Returns the `exp` claim of a JWT, or 0 if it cannot be read."""
    try:
        return float(orjson.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"])
    except (ValueError, LookupError, TypeError):
        return 0
