"""Runs kubeconfigs' credential plugins: a few at a time, and once for all clusters that make the same call.

The `kubernetes` package's own runner cannot stop a plugin, hides its prompts and does not tell it the cluster.
"""

import asyncio
import base64
import contextlib
import math
import os
import signal
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from weakref import WeakKeyDictionary, WeakValueDictionary

import orjson

from reconciler.api.data import Object, dig
from reconciler.api.errors import TransientError, UsageError
from reconciler.kube.renewal import Renewable, renewal_time

_SECONDS = 60
_AT_ONCE = 8  # A cloud's command line takes a second of processor time and 100 MB.
_SLOW_SECONDS = 15  # After this a plugin gives up its place, so that hung ones do not stop other clusters.
_CLUSTER_FIELDS = (
    "server",
    "tls-server-name",
    "insecure-skip-tls-verify",
    "proxy-url",
    "disable-compression",
)
_EXTENSION = "client.authentication.k8s.io/exec"


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Issued:
    token: str
    certificate: bytes
    key: bytes
    expires: float


@dataclass(frozen=True, slots=True, kw_only=True)
class _Call:
    """All that a plugin is told. Equal calls get the same answer, so they share one."""

    command: tuple[str, ...] = field(repr=False)
    env: tuple[tuple[str, str], ...] = field(repr=False)
    interactive: bool
    queued: bool
    install_hint: str


class Plugin:
    """One call of a plugin, and its latest answer. It lasts for as long as some cluster holds it."""

    def __init__(self, call: _Call) -> None:
        self._call = call
        self._issued = Renewable[Issued]()

    async def issue(self, rejected: Issued | None) -> Issued:
        return await self._issued.get(self._renew, rejected)

    async def _renew(self) -> Issued:
        """Nothing that the plugin prints is quoted, as that may be a secret."""
        remedy = "run kubectl with the same kubeconfig to see why"
        try:
            async with _Runs.of_this_loop().turn(self._call):
                status, output = await _run(self._call)
            if status == 0:
                return _parse(output)
            problem = f"failed with exit status {status}"
        except TimeoutError:
            problem = f"was stopped after {_SECONDS:g} seconds"
        except OSError as error:
            problem = f"cannot be started ({error.strerror})"
            remedy = self._call.install_hint or "install it, or correct the kubeconfig"
        except (ValueError, TypeError):
            problem = "gave neither a token nor a certificate with its key"
        raise TransientError(f"the credential plugin {Path(self._call.command[0]).name} {problem}; {remedy}")


class _Runs:
    """The plugins of one event loop, and the limit on how many run."""

    _by_loop: "WeakKeyDictionary[asyncio.AbstractEventLoop, _Runs]" = WeakKeyDictionary()

    def __init__(self) -> None:
        self.plugins = WeakValueDictionary[_Call, Plugin]()
        self._places = asyncio.Semaphore(_AT_ONCE)
        self._terminal = asyncio.Lock()

    @classmethod
    def of_this_loop(cls) -> "_Runs":
        return cls._by_loop.setdefault(asyncio.get_running_loop(), cls())

    def turn(self, call: _Call) -> contextlib.AbstractAsyncContextManager[None]:
        """Plugins that may ask a question run one at a time, since they share the terminal."""
        if not call.queued:
            return contextlib.nullcontext()
        return self._terminal if call.interactive else self._place()

    @contextlib.asynccontextmanager
    async def _place(self) -> AsyncIterator[None]:
        await self._places.acquire()
        with contextlib.ExitStack() as held:
            held.callback(self._places.release)
            timer = asyncio.get_running_loop().call_later(_SLOW_SECONDS, held.close)
            held.callback(timer.cancel)
            yield


def shared(config: Object, cluster: Object, authority: bytes, *, queued: bool) -> Plugin:
    """The plugin of a user's `exec` entry. Unless it is `queued`, it does not wait for other plugins."""
    if not (config.get("command") and config.get("apiVersion")):
        raise UsageError("the kubeconfig's exec entry needs a command and an apiVersion; add them")
    interactive = _is_interactive(config.get("interactiveMode"))
    spec: Object = {"interactive": interactive}
    if config.get("provideClusterInfo"):
        spec["cluster"] = _cluster_info(cluster, authority)
    request = {"apiVersion": config["apiVersion"], "kind": "ExecCredential", "spec": spec}
    env = {each["name"]: str(each.get("value") or "") for each in config.get("env") or []}
    env["KUBERNETES_EXEC_INFO"] = orjson.dumps(request).decode()
    call = _Call(
        command=(config["command"], *map(str, config.get("args") or [])),
        env=tuple(sorted(env.items())),
        interactive=interactive,
        queued=queued,
        install_hint=" ".join((config.get("installHint") or "").split()),
    )
    return _Runs.of_this_loop().plugins.setdefault(call, Plugin(call))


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
    info = {key: cluster.get(key) for key in _CLUSTER_FIELDS}
    info["certificate-authority-data"] = base64.b64encode(authority).decode()
    extensions = {each["name"]: each.get("extension") for each in cluster.get("extensions") or []}
    info["config"] = extensions.get(_EXTENSION)
    return {key: value for key, value in info.items() if value}


def _parse(output: bytes) -> Issued:
    """Reads an ExecCredential. Raises ValueError or TypeError if it is unusable."""
    answer = orjson.loads(output)

    def status(name: str) -> str:
        return str(dig(answer, "status", name) or "")

    expiry = status("expirationTimestamp")
    issued = Issued(
        token=status("token"),
        certificate=status("clientCertificateData").encode(),
        key=status("clientKeyData").encode(),
        expires=renewal_time(datetime.fromisoformat(expiry).timestamp()) if expiry else math.inf,
    )
    if bool(issued.certificate) != bool(issued.key) or not (issued.token or issued.certificate):
        raise ValueError
    return issued


async def _run(call: _Call) -> tuple[int, bytes]:
    """Its exit status and output. Unless it may need the terminal, its children are stopped with it."""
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
        async with asyncio.timeout(_SECONDS):
            output, _ = await process.communicate()
    except BaseException:
        with contextlib.suppress(ProcessLookupError):
            (os.kill if call.interactive else os.killpg)(process.pid, signal.SIGKILL)
        with contextlib.suppress(TimeoutError):  # A child that was not stopped may keep the pipe open.
            await asyncio.wait_for(process.communicate(), 1)
        raise
    return await process.wait(), output
