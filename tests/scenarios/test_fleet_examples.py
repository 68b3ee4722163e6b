"""Fleet's own examples, against what Fleet made of them."""

from pathlib import Path

import pytest
import yaml

EXAMPLES = Path(__file__).parents[3] / "shared" / "corpus" / "fleet-examples"
pytestmark = pytest.mark.skipif(
    not EXAMPLES.is_dir(), reason="needs the shared folder of other projects' test files"
)


def by_key(text):
    """Without Fleet's marks."""
    found = {}
    for obj in filter(None, yaml.safe_load_all(text)):
        metadata = obj["metadata"]
        for section in ("labels", "annotations"):
            kept = {
                k: v
                for k, v in (metadata.pop(section, None) or {}).items()
                if not k.startswith("objectset.rio")
            }
            metadata |= {section: kept} if kept else {}
        found[obj["kind"], metadata["namespace"], metadata["name"]] = obj
    return found


def expected(env):
    files = sorted((EXAMPLES / "tests" / "expected" / "multi-cluster").glob(f"*/{env}-output.yaml"))
    assert files
    return by_key("\n---\n".join(file.read_text() for file in files))


@pytest.mark.parametrize("env", ["dev", "test", "prod"])
def test_they_render_as_under_fleet(cli, tools, env):
    done = cli("render", EXAMPLES, "--path", "multi-cluster", "--label", f"env={env}")
    assert done.returncode == 0
    assert by_key(done.stdout) == expected(env)


def test_they_deploy_and_stay_quiet(cli, server, namespace):
    assert cli("sync", EXAMPLES / "simple", "--namespace", namespace).returncode == 0
    assert len(server.list("Deployment", namespace)) == len(server.list("Service", namespace)) == 3

    arguments = (EXAMPLES, "--path", "multi-cluster", "--label", "env=prod")
    assert cli("sync", *arguments).returncode == 0
    for (kind, place, name), obj in expected("prod").items():
        live = server.get(kind, name, place)
        assert live["spec"].get("replicas", 1) == obj["spec"].get("replicas", 1)
        assert live["spec"].get("type", "ClusterIP") == obj["spec"].get("type", "ClusterIP")
    assert cli("diff", *arguments).returncode == 0
