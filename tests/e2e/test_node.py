"""The sandbox's node itself: the demo on it, its isolation from the machine, and its end."""

import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from reconciler.sandbox.client import ApiError
from reconciler.sandbox.processes import SandboxError
from reconciler.sandbox.programs import busybox
from tests.support import objects
from tests.support.demo import follow_the_demo
from tests.support.processes import alive, descendants
from tests.support.wait import until

IS_READ_ONLY = "import os, sys; print(bool(os.statvfs(sys.argv[1]).f_flag & os.ST_RDONLY))"
OWNER = """
import sys
from reconciler.sandbox.node.cluster import cluster_with_node
from reconciler.sandbox.node.images import web_server
from tests.support import objects, pods
with cluster_with_node() as node:
    node.load(web_server("localhost/web:1", port=8080))
    node.server.create(objects.deployment("web", image="localhost/web:1"))
    pods.ready_pods(node, "default", 1)
    print("ready", flush=True)
    sys.stdin.read()
"""


@pytest.mark.timeout(400)
def test_the_demo_runs_real_containers(tools, environment, tmp_path):
    story, printed = follow_the_demo(environment(), tmp_path / "output")
    assert "Real containers run" in story
    assert re.search(r"pod/web-\S+ +1/1 +Running", printed), printed


def test_the_node_cannot_write_to_the_machine_or_leave_its_own_network(node, tmp_path):
    with pytest.raises(SandboxError, match="Read-only"):
        node.run("touch", tmp_path / "file")
    for path in ("/sys/fs/cgroup", "/proc/sys/kernel/panic", "/proc/sys/vm/overcommit_memory", "/proc/irq"):
        assert node.run(sys.executable, "-c", IS_READ_ONLY, path) == "True\n", path
    with pytest.raises(ApiError, match="disallowed by cluster policy"):
        node.server.create(objects.deployment("root", container={"securityContext": {"privileged": True}}))
    assert "default" not in node.run(busybox(), "ip", "route")


def test_nothing_is_left_of_a_node_whose_owner_is_killed(tools, environment, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("t")  # A socket's path must be short.
    mounts = Path("/proc/self/mounts").read_text()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = environment({"TMPDIR": temporary})
    with subprocess.Popen([sys.executable, "-c", OWNER], env=env, **pipes) as owner:
        assert owner.stdout.readline() == "ready\n"
        started = descendants(owner.pid)
        assert "httpd" in {psutil.Process(pid).name() for pid in started if alive(pid)}
        owner.kill()

    until(lambda: not any(map(alive, started)))
    until(lambda: not list(temporary.iterdir()))
    assert Path("/proc/self/mounts").read_text() == mounts
