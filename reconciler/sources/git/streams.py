"""Git's protocol over a plain stream: through `ssh`, or to a `git://` port."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

from dulwich.client import TraditionalGitClient
from dulwich.protocol import Protocol

from reconciler.runtime import programs
from reconciler.sources import urls
from reconciler.sources.git import call as calls
from reconciler.sources.git.credentials import Credentials

Connection = tuple[Protocol, Callable[[], bool], IO[bytes] | None]

# These win over the user's ssh configuration. A shared connection would skip the host key check.
_SSH_OPTIONS = (
    "BatchMode=yes",
    "StrictHostKeyChecking=yes",
    "NoHostAuthenticationForLocalhost=no",
    "UpdateHostKeys=no",
    "ControlPath=none",
    "ForwardAgent=no",
    "ClearAllForwardings=yes",
    "LogLevel=ERROR",
    "SetEnv=GIT_PROTOCOL=version=2",
)


class _StreamClient(TraditionalGitClient):
    def __init__(self, address: urls.Address, credentials: Credentials, call: calls.Call) -> None:
        super().__init__(quiet=True)
        self._address, self._credentials, self._call = address, credentials, call
        self._open = contextlib.ExitStack()
        self._path = address.path[1:] if address.path.startswith("/~") else address.path

    def close(self) -> None:
        self._open.close()

    def _protocol(self, incoming: IO[bytes], write: Callable[[bytes], int | None]) -> Protocol:
        return Protocol(self._call.metered(incoming.read), write)


def _nothing_yet() -> bool:
    """We offer one commit, so there is no reason to read an answer before the request is complete."""
    return False


class DaemonClient(_StreamClient):
    def _connect(self, cmd: bytes, path: str | bytes, protocol_version: int | None = None) -> Connection:
        _, host, port = self._address.origin
        connection = self._open.enter_context(socket.create_connection((host, port), calls.SILENCE_SECONDS))
        self._call.adopt(connection)
        protocol = self._protocol(self._open.enter_context(connection.makefile("rb")), connection.sendall)
        extras = f"host={self._address.authority}\0\0version=2"
        protocol.send_cmd(b"git-" + cmd, self._path.encode(), extras.encode())
        return protocol, _nothing_yet, None


class SshClient(_StreamClient):
    def _connect(self, cmd: bytes, path: str | bytes, protocol_version: int | None = None) -> Connection:
        quoted = self._path.replace("'", r"'\''").replace("!", r"'\!'")  # The only quoting git-shell reads.
        command = [programs.find("ssh"), "-Tx", *self._arguments(), f"git-{cmd.decode()} '{quoted}'"]
        pipe = subprocess.PIPE
        ssh = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)

        def stop() -> None:
            if ssh.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(ssh.pid, signal.SIGKILL)

        self._open.enter_context(ssh)
        self._open.callback(stop)
        self._call.on_end(stop)
        assert ssh.stdin and ssh.stdout
        requests = ssh.stdin.fileno()

        def write(data: bytes) -> None:
            with contextlib.suppress(BrokenPipeError):  # The next read finds out why, from ssh's own words.
                os.write(requests, data)

        return self._protocol(ssh.stdout, write), _nothing_yet, ssh.stderr

    def _arguments(self) -> list[str]:
        options = [*_SSH_OPTIONS, f"ConnectTimeout={calls.SILENCE_SECONDS:.0f}", "ServerAliveInterval=10"]
        if key := self._credentials.get("ssh-privatekey"):
            options += [f'IdentityFile="{self._file(key)}"', "IdentitiesOnly=yes", "IdentityAgent=none"]
        if hosts := self._credentials.get("known_hosts"):
            options += [f'UserKnownHostsFile="{self._file(hosts)}"', "GlobalKnownHostsFile=/dev/null"]
        address = self._address
        port = ["-p", str(address.port)] if address.port else []
        user = ["-l", address.user] if address.user else []
        return [*(f"-o{option}" for option in options), *port, *user, "--", address.host]

    def _file(self, content: str) -> str:
        return self._open.enter_context(_private_file(content.strip() + "\n"))


@contextlib.contextmanager
def _private_file(content: str) -> Iterator[str]:
    """On Linux the file has no name and is on no disk, so not even `kill -9` leaves a key behind."""
    if sys.platform == "linux":
        with os.fdopen(os.memfd_create("ssh"), "wb", buffering=0) as memory:
            os.fchmod(memory.fileno(), 0o600)
            memory.write(content.encode())
            yield f"/proc/{os.getpid()}/fd/{memory.fileno()}"  # ssh closes the descriptors it inherits.
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(content.encode())
            yield file.name
