"""A cluster with one node. The control plane runs on loopback as ever, and the node in its own namespaces."""

import contextlib
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from reconciler.interpret.health import conditions, is_true
from reconciler.sandbox.node import settings
from reconciler.sandbox.node.images import Image
from reconciler.sandbox.node.namespaces import Namespaces, namespaces
from reconciler.sandbox.node.relay import http_connect, relay
from reconciler.sandbox.processes import SandboxError, scratch_folder
from reconciler.sandbox.programs import (
    busybox,
    container_runtime_root,
    install_container_runtime,
    install_kubelet,
)
from reconciler.sandbox.server import SERVICE_ADDRESS, Server, control_plane

_NAME = "node"
_LONGEST_SOCKET_PATH = 107
_PAUSE = Image(names=[settings.PAUSE_IMAGE], entrypoint=["sh", "-c", "trap exit TERM; sleep inf & wait"])


class Node:
    """Owns the containerd and kubelet of one node, and the relays between its network and the machine's."""

    address = settings.NODE_ADDRESS
    api_url = f"https://{SERVICE_ADDRESS}"

    def __init__(self, server: Server, inside: Namespaces, folder: Path, stack: contextlib.ExitStack) -> None:
        self.server = server
        self.folder = folder
        self.run = inside.run
        self.spawn = inside.start
        self._inside = inside
        self._stack = stack

    def load(self, image: Image | Path) -> None:
        """Makes an image, or an archive as `docker save` writes it, available to Pods."""
        if isinstance(image, Image):
            archive = self.folder / "image.tar"
            image.write(archive)
        else:
            archive = image.resolve()
        self.run(
            "ctr", "--namespace=k8s.io", "images", "import", "--snapshotter", settings.snapshotter(), archive
        )

    def expose(self, port: int, *, at: tuple[str, int] | None = None) -> None:
        """Lets Pods reach a port of the machine's loopback, by default as the same port of the node's address."""
        listener = self._inside.new_socket()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(at or (self.address, port))
        self._stack.enter_context(relay(listener, lambda _: socket.create_connection(("127.0.0.1", port))))

    def connect(self, address: str, port: int) -> socket.socket:
        """Opens a connection to a Pod or to the node."""
        connection = self._inside.new_socket()
        try:
            connection.connect((address, port))
        except OSError:
            connection.close()
            raise
        return connection

    def start(self) -> None:
        self._start_network()
        self._start_containerd()
        self.load(_PAUSE)
        self._start_kubelet()

    def _start_network(self) -> None:
        """There is no kube-proxy and no DNS. The `kubernetes` Service is the only one whose address works."""
        self.run(busybox(), "ip", "link", "set", "lo", "up")
        for address in (self.address, SERVICE_ADDRESS):
            self.run(busybox(), "ip", "address", "add", f"{address}/32", "dev", "lo")
        self.expose(self.server.port, at=(SERVICE_ADDRESS, 443))
        proxy = socket.socket(socket.AF_UNIX)
        proxy.bind(str(_proxy_socket(self.folder)))
        self._stack.enter_context(relay(proxy, http_connect(self.connect)))

    def _start_containerd(self) -> None:
        cni_settings = self.folder / "cni"
        cni_settings.mkdir()
        (cni_settings / "pods.conflist").write_text(json.dumps(settings.cni()))
        config = self.folder / "containerd.toml"
        config.write_text(settings.containerd(install_container_runtime() / "usr/lib/cni", cni_settings))
        process = self._inside.start("containerd", ["containerd", "--config", config])
        self._stack.callback(process.kill)
        process.until(self._containerd_listens, "containerd to listen")

    def _containerd_listens(self) -> bool:
        try:
            self.run("test", "-S", settings.CONTAINERD_SOCKET)
        except SandboxError:
            return False
        return True

    def _start_kubelet(self) -> None:
        config = self.folder / "kubelet.json"
        config.write_text(json.dumps(settings.kubelet(self.server.folder / "ca.crt")))
        kubeconfig = self.server.write_kubeconfig(self.folder / "kubeconfig", url=self.api_url)
        flags = [f"--config={config}", f"--kubeconfig={kubeconfig}", f"--hostname-override={_NAME}"]
        process = self._inside.start("kubelet", [install_kubelet(), *flags, f"--node-ip={self.address}"])
        self._stack.callback(process.kill)
        process.until(self._takes_pods, "the node to be ready", 60)
        # A node is ready also on a system that forbids what only a container needs, such as its own /proc.
        spec = {"containers": [{"name": "trial", "image": settings.PAUSE_IMAGE}]}
        self.server.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec})
        process.until(self._trial_runs, "a first container to run", 60)
        self.server.delete("Pod", "trial", gracePeriodSeconds=0)

    def _trial_runs(self) -> bool:
        pod = self.server.get("Pod", "trial")
        return bool(pod and pod["status"]["phase"] == "Running")

    def _takes_pods(self) -> bool:
        node = self.server.get("Node", _NAME)
        return bool(
            node and is_true(conditions(node["status"]).get("Ready")) and not node["spec"].get("taints")
        )


@contextlib.contextmanager
def cluster_with_node(
    name: str = "sandbox", *, etcd_url: str | None = None, audit: bool = False
) -> Iterator[Node]:
    """Runs an empty cluster with controllers, a scheduler and a ready node."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch_folder())
        if len(os.fsencode(_proxy_socket(folder))) > _LONGEST_SOCKET_PATH:
            raise SandboxError(f"the path of {folder.parent} is too long for a socket; shorten TMPDIR")
        runtime = container_runtime_root()
        # The namespaces come first, so that nothing is downloaded where they are forbidden.
        inside = stack.enter_context(namespaces(folder, [runtime / "usr/bin", runtime / "usr/sbin"]))

        egress = folder / "egress.json"
        egress.write_text(json.dumps(settings.egress_selector(_proxy_socket(folder))))
        flags = [
            f"--egress-selector-config-file={egress}",
            "--allow-privileged=false",  # Such a Pod could write to the machine's kernel settings.
            "--kubelet-preferred-address-types=InternalIP",
            "--kubelet-client-certificate=server.crt",
            "--kubelet-client-key=server.key",
        ]
        server = stack.enter_context(
            control_plane(
                name, etcd_url=etcd_url, audit=audit, controllers=True, service_accounts=True, flags=flags
            )
        )
        server.start_scheduler()
        node = Node(server, inside, folder, stack)
        node.start()
        yield node


def _proxy_socket(folder: Path) -> Path:
    return folder / "proxy.sock"
