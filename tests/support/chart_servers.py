"""Chart servers on loopback, and what tests of charts have in common."""

import asyncio
import base64
import contextlib
import hashlib
import io
import shutil
import socket
import ssl
import subprocess
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from reconciler.api.config import GitRepo
from reconciler.api.fleet import Helm
from reconciler.api.tree import Tree, TreeEntry
from reconciler.api.yaml_writer import write_documents
from reconciler.render.helm.command import Charts
from reconciler.render.job import Access, Context
from reconciler.sandbox.authority import Authority
from reconciler.sandbox.processes import free_port
from tests.support.wait import until

USER, PASSWORD = "reader", "open-sesame"
BASIC = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
AUTHORITY = Authority()
_HTPASSWD = "reader:$2a$04$abcdefghijklmnopqrstuuXcjcm5avyCiJoD2uS24xa2lb6fjMB3G"


def config_map(data, name="settings"):
    """A template whose data is the given lines."""
    lines = "".join(f"  {line}\n" for line in data.splitlines())
    return f"apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\ndata:\n{lines}"


def chart_files(files=None, *, name="app", version="1.0.0", **metadata):
    """By default the chart renders a ConfigMap with its name and version."""
    if files is None:
        files = {"templates/map.yaml": config_map("version: '{{ .Chart.Version }}'", "{{ .Chart.Name }}")}
    described = write_documents([{"apiVersion": "v2", "name": name, "version": version, **metadata}])
    files = {"Chart.yaml": described, **files}
    return {path: text.encode() if isinstance(text, str) else text for path, text in files.items()}


def under(folder, files):
    return {f"{folder}/{path}": data for path, data in files.items()}


def tarball(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for path, data in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def access(secret=None, secrets=None, **spec):
    """`secret` is added to the loopback authority's certificate in the Secret that helmSecretName names."""
    data = {"cacerts": AUTHORITY.certificate} | {key: value.encode() for key, value in (secret or {}).items()}
    spec = {"repo": "https://git.example.org/x", "helmSecretName": "helm", **spec}
    repo = GitRepo.model_validate({"metadata": {"name": "platform"}, "spec": spec})
    return Access(repo, {"helm": data, **(secrets or {})})


def signed_in(pattern):
    return access({"username": USER, "password": PASSWORD}, helmRepoURLRegex=pattern)


class _Files:
    """A tree's objects, whose ids are their paths."""

    def __init__(self, files):
        self.blob = files.__getitem__
        self._files = files

    def listing(self, id):
        prefix = f"{id}/" if id else ""
        names = {path.removeprefix(prefix).split("/")[0] for path in self._files if path.startswith(prefix)}
        return {n: TreeEntry("file" if prefix + n in self._files else "dir", prefix + n) for n in names}


class ChartRunner:
    """Loads and renders with a new `Charts` each time, as after a restart. The chart's folder is `shop`."""

    def __init__(self, state_dir):
        self.state_dir = state_dir

    def run(self, work):
        async def main():
            charts = Charts(self.state_dir)
            try:
                return await work(charts)
            finally:
                await charts.close()

        return asyncio.run(main())

    def loading(self, charts, files=None, *, helm=None, repository=None, given=None):
        tree = Tree(_Files(under("shop", files or {}) | (repository or {})), "")
        options = Helm.model_validate(helm or {})
        return charts.load(files, options, tree=tree, directory="shop", access=given or access())

    def load(self, files=None, **options):
        return self.run(lambda charts: self.loading(charts, files, **options))

    def render(self, files=None, *, helm=None, repository=None, given=None, **context):
        async def work(charts):
            chart = await self.loading(charts, files, helm=helm, repository=repository, given=given)
            settings = {"release_name": "rel", "namespace": "shop", "values": {}} | context
            return await charts.template(chart, Helm.model_validate(helm or {}), Context(**settings))

        return self.run(work)

    def data(self, files=None, **options):
        """The data of the only object."""
        (document,) = self.render(files, **options).objects
        return document.value["data"]

    def versions(self, files=None, **options):
        """For charts with the default template: name -> version."""
        objects = [document.value for document in self.render(files, **options).objects]
        return {obj["metadata"]["name"]: obj["data"]["version"] for obj in objects}


def _write_certificate(folder):
    pair = AUTHORITY.server()
    (folder / "server.crt").write_bytes(pair.certificate)
    (folder / "server.key").write_bytes(pair.key)
    return folder / "server.crt", folder / "server.key"


class ChartServer(ThreadingHTTPServer):
    """Serves `pages`: bytes, or a function from the request to (status, headers, body)."""

    def __init__(self, folder, *, private=False, tls=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*_write_certificate(folder))
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.private, self.pages, self.entries = private, {}, {}
        self.requests = []  # (path, Authorization)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, version, name="app", files=None, **entry):
        """Adds a chart to the repository at /stable. Returns its archive's path."""
        archive = tarball(under(name, files or chart_files(name=name, version=version)))
        file = f"{name}-{version}.tgz"
        sha256 = hashlib.sha256(archive).hexdigest()
        entry = {"name": name, "version": version, "urls": [file], "digest": sha256} | entry
        self.entries.setdefault(name, []).append(entry)
        index = write_documents([{"apiVersion": "v1", "entries": self.entries}])
        self.pages |= {f"/stable/{file}": archive, "/stable/index.yaml": index.encode()}
        return f"/stable/{file}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        page = self.server.pages.get(self.path.partition("?")[0])
        if self.server.private and self.headers["Authorization"] != BASIC:
            status, headers, body = 401, {}, b""
        else:
            status, headers, body = page(self) if callable(page) else (200 if page else 404, {}, page or b"")
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Registry:
    """The real registry. Charts get in through the real `helm push`."""

    def __init__(self, folder, port, flags):
        self._folder, self._flags = folder, flags
        self.url = f"oci://127.0.0.1:{port}/charts"

    def publish(self, version, name="app"):
        """Returns the manifest's digest."""
        archive = self._folder / "chart.tgz"
        archive.write_bytes(tarball(under(name, chart_files(name=name, version=version))))
        command = [shutil.which("helm"), "push", archive, self.url, *self._flags]
        done = subprocess.run(command, env={"HOME": str(self._folder)}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return (done.stdout + done.stderr).partition("Digest: ")[2].split()[0]


@contextlib.contextmanager
def oci_registry(folder, *, private):
    """With TLS and a password if private, and otherwise over plain HTTP."""
    program = shutil.which("docker-registry")
    if program is None:
        pytest.skip("docker-registry is not installed (apt-get install docker-registry)")
    port, flags = free_port(), ["--plain-http"]
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": f"127.0.0.1:{port}"},
    }
    if private:
        certificate, key = _write_certificate(folder)
        (folder / "ca.crt").write_bytes(AUTHORITY.certificate)
        (folder / "htpasswd").write_text(_HTPASSWD)
        config["http"]["tls"] = {"certificate": str(certificate), "key": str(key)}
        config["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}
        flags = [f"--ca-file={folder / 'ca.crt'}", f"--username={USER}", f"--password={PASSWORD}"]
    (folder / "config.yaml").write_text(write_documents([config]))
    with (folder / "log").open("w") as log:
        process = subprocess.Popen([program, "serve", folder / "config.yaml"], stdout=log, stderr=log)
    try:
        until(lambda: _is_listening(port), describe=(folder / "log").read_text)
        yield Registry(folder, port, flags)
    finally:
        process.kill()
        process.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
