"""Real Git servers on loopback. Each serves every repository below a folder, by its relative path."""

import asyncio
import base64
import contextlib
import http.server
import os
import select
import shutil
import socket
import socketserver
import subprocess
import threading
from pathlib import Path
from urllib.parse import urlsplit

import asyncssh
import pytest

from reconciler.api.errors import TransientError
from reconciler.runtime.installer import cache_dir, install_from_conda
from tests.support.certificates import Chain


def program(name, package=None):
    """The path of a program. If it is missing, its conda-forge `package` is fetched, or the test skipped.

    A fetched package is added to the end of PATH, where the product and the program's helpers look for it.
    """
    if package and not shutil.which(name):
        try:
            os.environ["PATH"] += os.pathsep + str(
                install_from_conda(cache_dir() / f"test-{package}", {name: package})
            )
        except TransientError as error:
            pytest.skip(f"{name} is not installed, and {error}")
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def ssh_key(path):
    """Writes a key pair, and returns the public key's line."""
    subprocess.run(
        [program("ssh-keygen", "openssh"), "-q", "-t", "ed25519", "-N", "", "-f", path], check=True
    )
    return Path(f"{path}.pub").read_text().strip()


def basic(username, password):
    return "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()


def _git_environment(**more):
    return {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", **more}


class Listener(socketserver.ThreadingTCPServer):
    """Calls `serve(connection)` in a thread for each connection, while used as a context manager."""

    daemon_threads, block_on_close, request_queue_size = True, False, 128

    def __init__(self, serve=None):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.serve = self.server_address[1], serve or self.serve

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, request, client_address):
        with contextlib.suppress(OSError):
            self.serve(request)


class HttpServer(Listener):
    """`git http-backend`. Change the attributes at any time.

    `logins` are the Authorization headers that it accepts (see `basic`); with none, anybody may read.
    `intercept(request)` may answer in Git's place, with (status, headers, body).
    """

    def __init__(self, root, *, tls=False, logins=(), protocol_2=True, chain=None):
        super().__init__()
        self.root, self.logins, self.protocol_2 = root, list(logins), protocol_2
        self.intercept = lambda request: None
        self.requests, self.bytes_sent = [], 0
        self._tls = self.ca = None
        if tls or chain:
            chain = chain or Chain(root / f".tls-{self.port}")
            self._tls = chain.server_context()
            self.ca = chain.root
        self.origin = f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"

    def url(self, repo):
        return f"{self.origin}/{repo.path.relative_to(self.root)}"

    def serve(self, connection):
        with self._tls.wrap_socket(connection, server_side=True) if self._tls else connection.dup() as peer:
            _Request(peer, ("127.0.0.1", 0), self)

    def answer(self, request):
        self.requests.append(request)
        if answer := self.intercept(request):
            return answer
        if self.logins and request.headers["Authorization"] not in self.logins:
            return 401, {"WWW-Authenticate": "Basic"}, b""
        target = urlsplit(request.path)
        env = _git_environment(
            GIT_PROJECT_ROOT=str(self.root),
            GIT_HTTP_EXPORT_ALL="1",
            GIT_PROTOCOL=request.headers.get("Git-Protocol", "") if self.protocol_2 else "",
            REQUEST_METHOD=request.command,
            PATH_INFO=target.path,
            QUERY_STRING=target.query,
            CONTENT_TYPE=request.headers.get("Content-Type", ""),
        )
        output = subprocess.run(["git", "http-backend"], env=env, input=request.body, capture_output=True)
        head, _, body = output.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        self.bytes_sent += len(body)
        return int(headers.pop("Status", "200")[:3]), headers, body


class _Request(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, body = self.server.answer(self)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class GitDaemon(Listener):
    def __init__(self, root):
        super().__init__()
        self.root = root

    def url(self, repo):
        return f"git://127.0.0.1:{self.port}/{repo.path.relative_to(self.root)}"

    def serve(self, connection):
        command = ["git", "daemon", "--inetd", "--export-all", f"--base-path={self.root}"]
        subprocess.run(command, env=_git_environment(), stdin=connection, stdout=connection)


class SshServer(Listener):
    """An SSH server in front of git-shell. `secret` holds a key that it accepts, and its host key.

    OpenSSH's sshd would depend on the machine: under root it needs a system account and a folder of its
    own, and it admits only a user whose account is unlocked and has a shell.
    """

    def __init__(self, folder, *, protocol_2=True):
        super().__init__()
        program("ssh", "openssh")
        self._folder = folder
        self._protocol_2 = protocol_2
        folder.mkdir(parents=True, exist_ok=True)
        known_hosts = f"[127.0.0.1]:{self.port} {ssh_key(folder / 'host')}\n"
        ssh_key(folder / "client")
        self.secret = {
            "ssh-privatekey": (folder / "client").read_bytes(),
            "known_hosts": known_hosts.encode(),
        }

    def url(self, repo):
        return f"ssh://git@127.0.0.1:{self.port}{repo.path}"

    def serve(self, connection):
        with contextlib.suppress(asyncssh.Error):
            asyncio.run(self._serve(connection.dup()))

    async def _serve(self, connection):
        session = await asyncssh.run_server(
            connection,
            server_host_keys=[self._folder / "host"],
            authorized_client_keys=str(self._folder / "client.pub"),
            process_factory=self._run_git,
            encoding=None,
        )
        await session.wait_closed()

    async def _run_git(self, request):
        version = request.env.get("GIT_PROTOCOL", "") if self._protocol_2 else ""
        pipe = subprocess.PIPE
        command = ["git", "shell", "-c", request.command]
        env = _git_environment(GIT_PROTOCOL=version)
        git = await asyncio.create_subprocess_exec(*command, env=env, stdin=pipe, stdout=pipe, stderr=pipe)
        feeding = asyncio.create_task(_copy(request.stdin, git.stdin))
        feeding.add_done_callback(lambda _: git.stdin.close())
        try:
            await asyncio.gather(_copy(git.stdout, request.stdout), _copy(git.stderr, request.stderr))
            request.exit(await git.wait())
        finally:
            feeding.cancel()
            await git.communicate()  # Git ends with its input, if the client has hung up.


async def _copy(reader, writer):
    with contextlib.suppress(OSError, asyncssh.Error):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()


class HttpProxy(Listener):
    """A forward proxy to loopback ports. `seen` holds the head of each connection's first request."""

    def __init__(self, login=None):
        super().__init__()
        self.login, self.seen, self.url = login, [], f"http://127.0.0.1:{self.port}"

    def serve(self, connection):
        head = connection.recv(65536)
        self.seen.append(head.decode(errors="replace"))
        if self.login and f"Proxy-Authorization: {self.login}" not in self.seen[-1]:
            connection.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
            return
        method, target = self.seen[-1].split()[:2]
        port = urlsplit(f"//{target}" if method == "CONNECT" else target).port
        with socket.create_connection(("127.0.0.1", port)) as onward:
            if method == "CONNECT":
                connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                onward.sendall(head)
            _relay(connection, onward)


class SocksProxy(Listener):
    """A SOCKS5 proxy to loopback ports, whatever host is asked for. `seen` holds those hosts' names."""

    def __init__(self, login=None):
        super().__init__()
        self.login = login
        self.seen = []
        self.url = f"socks5://127.0.0.1:{self.port}"

    def serve(self, connection):
        def read(count):
            return connection.recv(count, socket.MSG_WAITALL)

        read(read(2)[1])
        connection.sendall(b"\5\2" if self.login else b"\5\0")
        if self.login:
            user = read(read(2)[1]).decode()
            password = read(read(1)[0]).decode()
            connection.sendall(b"\1\0" if (user, password) == self.login else b"\1\1")
            if (user, password) != self.login:
                return
        is_name = read(4)[3] == 3
        self.seen.append(read(read(1)[0]).decode() if is_name else socket.inet_ntoa(read(4)))
        with socket.create_connection(("127.0.0.1", int.from_bytes(read(2)))) as onward:
            connection.sendall(b"\5\0\0\1" + bytes(6))
            _relay(connection, onward)


def _relay(connection, onward):
    other = {connection: onward, onward: connection}
    while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
        other[ready].sendall(data)
