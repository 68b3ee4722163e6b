"""In these tests `server` has a scheduler, controllers and a real node, which holds the image."""

import contextlib

import pytest

from reconciler.sandbox.node.cluster import cluster_with_node
from reconciler.sandbox.node.images import Image, web_server
from tests.e2e.support import SHELL, WEB
from tests.support.certificates import Chain
from tests.support.git_servers import HttpServer
from tests.support.shipped import CHART, IMAGE_ARCHIVE


@pytest.fixture(scope="session")
def node(etcd_url):
    assert IMAGE_ARCHIVE.exists(), "these tests need the image; run `make e2e`"
    with cluster_with_node(etcd_url=etcd_url, audit=True) as running:
        running.load(IMAGE_ARCHIVE)
        running.load(Image(names=[SHELL]))
        running.load(web_server(f"{WEB}:1", f"{WEB}:2", port=8080))
        yield running


@pytest.fixture(scope="session")
def server(node):
    return node.server


@pytest.fixture
def namespace(server, namespace):
    """A new namespace. If the test fails, pytest shows its events and the logs of its Pods."""
    yield namespace
    print(server.kubectl("get", "pods,events", "-n", namespace, check=False))
    for pod in server.list("Pod", namespace):
        logs = ("logs", pod["metadata"]["name"], "--all-containers", "--prefix", "--tail=60")
        print(server.kubectl(*logs, "-n", namespace, check=False))
    server.delete("Namespace", namespace)


@pytest.fixture
def restricted(server, namespace):
    """A namespace that enforces the restricted Pod Security level."""
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    server.patch("Namespace", namespace, None, {"metadata": {"labels": labels}})
    return namespace


@pytest.fixture
def repo(make_repo, namespace):
    """Its name is unique, because the tests share a cluster, and a ledger is named after its repository."""
    return make_repo(namespace)


@pytest.fixture
def serve_git(node, repo, tmp_path):
    """Starts a Git server that Pods can reach. Its `url` is the one for Pods."""
    with contextlib.ExitStack() as stack:

        def start(*, tls=False, logins=()):
            chain = Chain(tmp_path / "tls", node.address) if tls else None
            git = stack.enter_context(HttpServer(repo.path.parent, chain=chain, logins=logins))
            node.expose(git.port)
            git.origin = git.origin.replace("127.0.0.1", node.address)
            return git

        yield start


@pytest.fixture
def git(serve_git):
    return serve_git()


@pytest.fixture
def install(helm, restricted):
    """Installs or upgrades the chart, by default in the `restricted` namespace."""

    def run(values, *, chart=CHART, namespace=restricted):
        helm("upgrade", "--install", "reconciler", chart, "--namespace", namespace, values=values)

    return run
