"""Stands in for nodes where none can run."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from reconciler.sandbox.client import Client
from reconciler.sandbox.processes import SandboxError

BROKEN_TAG = "broken"  # A Pod with such an image never starts.
_POD_POLL_SECONDS = 0.5


@contextlib.contextmanager
def simulated_pods(clusters: Sequence[Client]) -> Iterator[None]:
    """Marks Pods as running and ready. No container runs."""
    finished = threading.Event()

    def run() -> None:
        while not finished.wait(_POD_POLL_SECONDS):
            for cluster in clusters:
                with contextlib.suppress(SandboxError):  # A Pod has just gone, or the server is stopped.
                    _mark_ready(cluster)

    thread = threading.Thread(target=run, name="ready-pods")
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _mark_ready(cluster: Client) -> None:
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    conditions = [
        {"type": name, "status": "True", "lastTransitionTime": now}
        for name in ("Initialized", "ContainersReady", "Ready")
    ]
    patch = {"status": {"phase": "Running", "conditions": conditions}}
    for pod in cluster.list("Pod"):
        broken = any(container["image"].endswith(f":{BROKEN_TAG}") for container in pod["spec"]["containers"])
        if pod["status"]["phase"] == "Pending" and not broken:
            name = pod["metadata"]["name"]
            namespace = pod["metadata"]["namespace"]
            cluster.patch("Pod", name, namespace, patch, subresource="status")
