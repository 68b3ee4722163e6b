"""Runs a kubeconfig's credential plugin.

The `kubernetes` package's own runner cannot stop a plugin, hides its prompts and does not tell it the cluster.
"""

import asyncio
import base64
import contextlib
import os
import signal
import sys
from pathlib import Path

import orjson

from reconciler.model.data import Object, dig
from reconciler.model.errors import TransientError

_SECONDS = 60
_CLUSTER_FIELDS = (
    "server",
    "tls-server-name",
    "insecure-skip-tls-verify",
    "proxy-url",
    "disable-compression",
)
_EXTENSION = "client.authentication.k8s.io/exec"


async def issue(config: Object, cluster: Object, authority: str) -> Object:
    """The `status` of its ExecCredential. Nothing that it prints is quoted, as that may be a secret."""
    interactive = config.get("interactiveMode") != "Never" and os.isatty(0) and sys.stderr.isatty()
    spec: Object = {"interactive": interactive}
    if config.get("provideClusterInfo"):
        spec["cluster"] = _cluster_info(cluster, authority)
    request = {"apiVersion": config["apiVersion"], "kind": "ExecCredential", "spec": spec}
    env = os.environ | {each["name"]: each["value"] for each in config.get("env") or []}
    env["KUBERNETES_EXEC_INFO"] = orjson.dumps(request).decode()
    problem = "failed"
    try:
        output = await _run([config["command"], *(config.get("args") or [])], env, interactive=interactive)
        status = dig(orjson.loads(output), "status")
        if isinstance(status, dict) and (status.get("token") or status.get("clientCertificateData")):
            return status
    except TimeoutError:
        problem = f"was stopped after {_SECONDS:g} seconds"
    except OSError as error:
        problem = f"cannot be started ({error.strerror})"
    except orjson.JSONDecodeError:
        pass
    raise TransientError(
        f"the credential plugin {Path(config['command']).name} {problem}; "
        "run kubectl with the same kubeconfig to see why"
    )


def _cluster_info(cluster: Object, authority: str) -> Object:
    info = {key: cluster.get(key) for key in _CLUSTER_FIELDS}
    info["certificate-authority-data"] = base64.b64encode(authority.encode()).decode()
    extensions = {each["name"]: each.get("extension") for each in cluster.get("extensions") or []}
    info["config"] = extensions.get(_EXTENSION)
    return {key: value for key, value in info.items() if value}


async def _run(command: list[str], env: dict[str, str], *, interactive: bool) -> bytes:
    """Its output, or nothing if it failed. Unless it may need the terminal, its children are stopped with it."""
    stream = None if interactive else asyncio.subprocess.DEVNULL
    process = await asyncio.create_subprocess_exec(
        *command,
        env=env,
        stdin=stream,
        stdout=asyncio.subprocess.PIPE,
        stderr=stream,
        start_new_session=not interactive,
    )
    try:
        async with asyncio.timeout(_SECONDS):
            output, _ = await process.communicate()
    except BaseException:
        with contextlib.suppress(ProcessLookupError):
            (os.kill if interactive else os.killpg)(process.pid, signal.SIGKILL)
        raise
    return b"" if process.returncode else output
