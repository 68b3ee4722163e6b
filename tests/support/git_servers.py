"""Real Git servers on loopback. Each serves every repository below a folder, by its relative path."""

import asyncio
import base64
import contextlib
import fcntl
import getpass
import http.server
import os
import select
import shutil
import socket
import socketserver
import ssl
import subprocess
import threading
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from reconciler.tools.programs import cache_dir


def program(name, package=None):
    """The path of a program. If it is missing, its conda-forge `package` is fetched, or the test skipped."""
    prefix = cache_dir() / f"test-{package}"
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", str(prefix / "bin"), str(prefix / "sbin")])
    if package and not shutil.which(name, path=path):
        prefix.mkdir(parents=True, exist_ok=True)
        with prefix.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                asyncio.run(_install(package, prefix))
            except Exception as error:
                pytest.skip(f"{name} is not installed, and {package} cannot be fetched: {error}")
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not installed")


async def _install(package, prefix):
    import rattler

    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [package], virtual_packages=machine)
    await rattler.install(records, target_prefix=prefix, show_progress=False)


def ssh_key(path):
    """Writes a key pair, and returns the public key's line."""
    subprocess.run([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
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

    def __init__(self, root, *, tls=False, logins=(), protocol_2=True):
        super().__init__()
        self.root, self.logins, self.protocol_2 = root, list(logins), protocol_2
        self.intercept = lambda request: None
        self.requests, self.bytes_sent = [], 0
        self.origin = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self._tls, self.ca = _certificate(root / f".tls-{self.port}") if tls else (None, None)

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


def _certificate(folder):
    folder.mkdir(parents=True)
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    options = "-x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    openssl = program("openssl", "openssl")
    subprocess.run([openssl, "req", *options.split(), *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, certificate.read_bytes()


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
    """OpenSSH's sshd in front of git-shell. `secret` holds a key that it accepts, and its host key."""

    def __init__(self, folder, *, protocol_2=True):
        super().__init__()
        self._sshd = program("sshd", "openssh")
        if os.geteuid() == 0:  # Then sshd wants an empty folder, and each build has its own place for it.
            Path("/run/sshd" if self._sshd.startswith("/usr/") else "/var/empty").mkdir(exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
        known_hosts = f"[127.0.0.1]:{self.port} {ssh_key(folder / 'host')}\n"
        ssh_key(folder / "client")
        self.secret = {
            "ssh-privatekey": (folder / "client").read_bytes(),
            "known_hosts": known_hosts.encode(),
        }
        self._config = folder / "sshd_config"
        self._config.write_text(
            f"HostKey {folder}/host\nAuthorizedKeysFile {folder}/client.pub\nStrictModes no\n"
            "PasswordAuthentication no\nKbdInteractiveAuthentication no\nKexAlgorithms curve25519-sha256\n"
            f"AcceptEnv {'GIT_PROTOCOL' if protocol_2 else 'NOTHING'}\n"
            f'ForceCommand {shutil.which("git")} shell -c "$SSH_ORIGINAL_COMMAND"\n'
        )

    def url(self, repo):
        return f"ssh://{getpass.getuser()}@127.0.0.1:{self.port}{repo.path}"

    def serve(self, connection):
        subprocess.run([self._sshd, "-i", "-e", "-f", self._config], stdin=connection, stdout=connection)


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
            other = {connection: onward, onward: connection}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)
