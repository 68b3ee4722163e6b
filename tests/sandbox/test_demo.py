import os

import pytest

from reconciler.api.yaml_reader import read_documents
from reconciler.sandbox.demo import samples_folder
from tests.support.demo import follow_the_demo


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
