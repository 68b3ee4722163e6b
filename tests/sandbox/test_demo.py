import contextlib
import os
import signal
import tempfile
import threading

import pytest

from reconciler.api.yaml_reader import read_documents
from reconciler.sandbox.demo import _enter_all, samples_folder
from reconciler.sandbox.node.cluster import cluster_with_node
from reconciler.sandbox.processes import SandboxError
from tests.support.demo import follow_the_demo
from tests.support.wait import until


@pytest.mark.timeout(300)
def test_the_demo_simulates_pods_where_namespaces_are_forbidden(tools, environment, tmp_path):
    """tests/e2e has the demo with real containers."""
    unshare = tmp_path / "unshare"
    unshare.write_text("#!/bin/sh\necho 'unshare failed: Operation not permitted' >&2; exit 1")
    unshare.chmod(0o755)
    env = environment({"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"})
    story, _ = follow_the_demo(env, tmp_path / "output")
    assert "Pods are simulated" in story
    assert "Operation not permitted" in story


def test_the_samples_render_as_their_readme_says(tools, cli):
    done = cli("render", samples_folder(), "--path", "apps", "--label", "env=prod")
    assert done.returncode == 0
    rendered = [document.value for document in read_documents(done.stdout.encode(), "output")]
    replicas = {
        obj["metadata"]["name"]: obj["spec"]["replicas"] for obj in rendered if obj["kind"] == "Deployment"
    }
    assert replicas == {"shop": 2, "web": 3}


def test_a_long_tmpdir_is_named_as_the_cause(tmp_path, monkeypatch):
    folder = tmp_path / ("x" * 100)
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with pytest.raises(SandboxError, match="shorten TMPDIR"), cluster_with_node():
        pass


def test_ctrl_c_is_answered_while_a_cluster_still_starts(monkeypatch):
    said = []
    answered_in_time = []
    monkeypatch.setattr("reconciler.sandbox.demo._heading", said.append)

    @contextlib.contextmanager
    def slow_cluster():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        answered_in_time.append(until(lambda: said))
        yield

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), contextlib.ExitStack() as stack:
            _enter_all(stack, [slow_cluster()])
    finally:
        signal.signal(signal.SIGINT, before)
    until(lambda: answered_in_time)
    assert said[0].startswith("Stopping")
