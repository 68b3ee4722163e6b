"""The image's size, and how soon it is ready on a real node, beside the released image. It needs `make e2e`."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.table import Row
from reconciler.runtime.installer import install_renderers
from reconciler.sandbox.node.cluster import Node, cluster_with_node
from tests.support import objects
from tests.support.git_servers import HttpServer
from tests.support.pods import Pod, ready_pods
from tests.support.repo import Repo
from tests.support.shipped import (
    CHART,
    IMAGE,
    IMAGE_ARCHIVE,
    RELEASED_IMAGE,
    RELEASED_IMAGE_ARCHIVE,
    released_chart,
)
from tests.support.wait import until

_RUNS = 5
_BASELINE = "0.1.0"


def run(_: int) -> Iterator[Row]:
    archives = (IMAGE_ARCHIVE, RELEASED_IMAGE_ARCHIVE)
    if not all(archive.exists() for archive in archives):
        raise SystemExit("this benchmark needs the images that `make e2e` builds")
    ours, theirs = (archive.stat().st_size / 1e6 for archive in archives)
    yield Row("Size, unpacked", ours, "MB", _BASELINE, theirs)

    with tempfile.TemporaryDirectory() as temporary, cluster_with_node() as node:
        folder = Path(temporary)
        for archive in archives:
            node.load(archive)
        repo = Repo(folder / "repos/shop")
        repo.commit({"a.yaml": objects.config_map("settings", colour="red")})
        with HttpServer(repo.path.parent) as git:
            node.expose(git.port)
            url = git.url(repo).replace("127.0.0.1", node.address)
            ours, theirs = (
                median(_container_seconds(node, image, url) for _ in range(_RUNS))
                for image in (IMAGE, RELEASED_IMAGE)
            )
            yield Row("From the container's start until `/readyz` passes", ours, "s", _BASELINE, theirs)
            ours, theirs = (
                median(_chart_seconds(node, chart, image, url) for _ in range(_RUNS))
                for chart, image in ((CHART, IMAGE), (released_chart(folder), RELEASED_IMAGE))
            )
            yield Row("From `helm install` until both Pods are Ready", ours, "s", _BASELINE, theirs)


def _new_namespace(node: Node) -> str:
    name = f"run-{time.monotonic_ns()}"
    node.server.create(objects.namespace(name))
    until(lambda: node.server.get("ServiceAccount", "default", name))
    return name


def _remove_pods(node: Node, namespace: str) -> None:
    node.server.kubectl("delete", "statefulsets,pods", "--all", "-n", namespace)
    until(lambda: not node.server.list("Pod", namespace))


def _container_seconds(node: Node, image: str, url: str) -> float:
    """A Pod's status has only whole seconds, so the container prints the machine's uptime as it starts."""
    namespace = _new_namespace(node)
    rights = ("--clusterrole=admin", f"--serviceaccount={namespace}:default")
    node.server.kubectl("create", "rolebinding", "admin", *rights, "-n", namespace)
    script = (
        f"cat /proc/uptime; exec tini -- reconciler run {url} --namespace={namespace} --listen=0.0.0.0:8080"
    )
    container = {"name": "reconciler", "image": image, "command": ["sh", "-c", script]}
    # The kubelet reports a Pod's address up to a second late, unless an init container has made it wait.
    first = container | {"name": "first", "command": ["sleep", "2"]}
    spec = {"initContainers": [first], "containers": [container]}
    node.server.create(objects.manifest("v1", "Pod", "daemon", namespace, spec=spec))
    pod = Pod(node, namespace, "daemon")
    until(lambda: pod.live["status"].get("podIP"))
    until(lambda: pod.http("/readyz") == 200)
    ready_at = time.clock_gettime(time.CLOCK_BOOTTIME)
    ready_pods(node, namespace, 1)
    seconds = ready_at - float(pod.log.split()[0])
    _remove_pods(node, namespace)
    return seconds


def _chart_seconds(node: Node, chart: Path, image: str, url: str) -> float:
    namespace = _new_namespace(node)
    values = f"--set=repo={url},rbac.scope=namespace,image.tag={image.rpartition(':')[2]}"
    command = [install_renderers() / "helm", "install", "reconciler", chart, "-n", namespace, values]
    env = {"HOME": str(node.folder), "KUBECONFIG": str(node.server.kubeconfig)}
    started = time.perf_counter()
    subprocess.run(command, env=env, check=True, capture_output=True)
    ready_pods(node, namespace, 2)
    seconds = time.perf_counter() - started
    _remove_pods(node, namespace)
    return seconds
