"""A real etcd on loopback."""

import contextlib
import platform
import socket
from collections.abc import Iterator

from reconciler.runtime.install import install_control_plane
from reconciler.sandbox.processes import Process, free_port, scratch_folder


@contextlib.contextmanager
def etcd() -> Iterator[str]:
    """Runs an etcd that any number of API servers may share, and yields its URL."""
    program = install_control_plane() / "etcd"
    port = free_port()
    url, peer = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{free_port()}"
    flags = [
        "--data-dir=data",
        f"--listen-client-urls={url}",
        f"--advertise-client-urls={url}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
        "--unsafe-no-fsync",  # The data ends with the process anyway.
        "--heartbeat-interval=20",
        "--election-timeout=100",  # A lone member still waits out one election before it serves.
        f"--quota-backend-bytes={8 * 2**30}",
    ]
    env = {"ETCD_UNSUPPORTED_ARCH": "arm64"} if platform.machine() in ("arm64", "aarch64") else {}
    with scratch_folder() as folder:
        process = Process([program, *flags], folder / "etcd.log", env)
        try:
            process.until(lambda: _listening(port), "etcd to listen")
            yield url
        finally:
            process.kill()


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
