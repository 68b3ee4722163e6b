import json
import subprocess

import pytest

from tests.shipping.pods import Pod
from tests.support.git_servers import HttpServer, program


@pytest.fixture
def helm(tools, environment, tmp_path):
    def run(*arguments, values=None, check=True):
        if values is not None:
            (tmp_path / "values.json").write_text(json.dumps(values))
            arguments += ("--values", tmp_path / "values.json")
        done = subprocess.run([tools / "helm", *arguments], env=environment(), capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def restricted(server, namespace):
    """A namespace that enforces the restricted Pod Security level."""
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    server.patch("Namespace", namespace, None, {"metadata": {"labels": labels}})
    return namespace


@pytest.fixture
def git(repo):
    with HttpServer(repo.path.parent) as running:
        yield running


@pytest.fixture
def pods(server, tools, tmp_path):
    """Makes a workload's Pods, or only those with the given ordinals."""
    probe = [program("bwrap", "bubblewrap"), "--unshare-user", "--ro-bind", "/", "/", "true"]
    if refusal := subprocess.run(probe, capture_output=True, text=True).stderr:
        pytest.skip(f"a Pod needs a private mount namespace: {refusal}")
    made = []

    def make(workload, ordinals=None):
        new = [
            Pod(server, workload, n, tmp_path, tools) for n in ordinals or range(workload["spec"]["replicas"])
        ]
        made.extend(new)
        return new

    yield make
    for pod in (pod for pod in made if pod.process):
        pod.process.kill()
        print(f"--- {pod.name} ---\n{pod.log}")
