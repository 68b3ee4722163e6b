"""The first process of a node's namespaces. When it ends, the kernel ends every process of the node.

It makes the machine's files read-only for the node, and then creates a socket whenever its owner asks for one. A
socket stays in the network where it was created, so the owner can use it to reach the node from outside.
"""

import ctypes
import os
import signal
import socket
import struct
import subprocess
import sys

_MOUNT_SETATTR = 442  # The number of this system call, from Linux 5.12, is the same on every architecture.
_AT_FDCWD = -100
_AT_RECURSIVE = 0x8000
_MOUNT_ATTR_RDONLY = 1
# The kubelet, containerd and the CNI plugins have paths in these folders that no setting moves.
PRIVATE_FOLDERS = ("/run", "/var/lib", "/var/log")
_KERNEL_SETTINGS = ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus")


def main(owner_address: str) -> None:
    owner = socket.socket(socket.AF_UNIX)
    owner.connect(owner_address)
    owner.recv(1)  # The owner has mapped the user ids.
    _isolate_mounts()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the orphans that we inherit.
    owner.sendall(b".")
    while owner.recv(1):
        with socket.socket() as created:
            socket.send_fds(owner, [b"."], [created.fileno()])


def _isolate_mounts() -> None:
    """Root in the node may be root on the machine, so only read-only mounts protect cgroups and sysctls."""
    _make_all_mounts_read_only()
    _mount("-t", "proc", "proc", "/proc")
    _mount("--bind", "/proc/sys/net", "/proc/sys/net")  # These settings belong to the node's own network.
    for path in filter(os.path.exists, _KERNEL_SETTINGS):
        _mount("--rbind", path, path)
        _mount("-o", "remount,bind,ro", path)
    for folder in PRIVATE_FOLDERS:
        _mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", folder)
    _mount("--make-rshared", "/")  # Containers must see the volumes that the kubelet mounts.


def _make_all_mounts_read_only() -> None:
    """Unlike `mount -o remount`, this also covers mounts that are hidden or that this user cannot enter."""
    attributes = struct.pack("QQQQ", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.syscall(_MOUNT_SETATTR, _AT_FDCWD, b"/", _AT_RECURSIVE, attributes, len(attributes)):
        sys.exit(f"mount_setattr, which needs Linux 5.12, failed: {os.strerror(ctypes.get_errno())}")


def _mount(*arguments: str) -> None:
    if subprocess.run(["mount", "--no-mtab", *arguments]).returncode:
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
