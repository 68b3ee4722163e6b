"""Which version a range chooses. The real helm asks the same server."""

import subprocess

import pytest
import yaml

from reconciler.api.errors import InputError, ReconcilerError
from tests.support.chart_servers import oci_registry
from tests.support.registry_pages import RegistryPages


@pytest.fixture
def helm_picks(tools, tmp_path):
    def pick(version, *chart):
        command = [tools / "helm", "show", "chart", "--plain-http", f"--version={version}", *chart]
        done = subprocess.run(command, env={"HOME": str(tmp_path)}, capture_output=True, text=True)
        found = [line for line in done.stdout.splitlines() if line.startswith("version: ")]
        return str(yaml.safe_load(found[0])["version"]) if done.returncode == 0 else None

    return pick


@pytest.fixture
def we_pick(runner):
    def pick(version, **helm):
        try:
            chart = runner.load(helm=helm | {"version": version})
        except ReconcilerError:
            return None
        return yaml.safe_load(chart.files()["Chart.yaml"])["version"]

    return pick


def test_index(serve, helm_picks, we_pick):
    server = serve(tls=False)
    for version in (
        "1.0.0",
        "v1.1.0",
        "1.2.0+a",
        "1.2.0+b",
        "1.3.0-rc.1",
        "2.1",
        "2.1.5",
        "3.0.0",
        "20240101",
    ):
        server.publish(version, removed=version == "3.0.0")
    server.publish("2.2.0", urls=[])
    expected = {
        "": "20240101",
        "^1": "1.2.0+a",
        "1.2.0+b": "1.2.0+b",
        "1.1.0": "v1.1.0",
        "^1.0.0-0": "1.3.0-rc.1",
        "2.1": "2.1",
        "~2.1": "2.1.5",
        "3.x": "3.0.0",
        "^2": None,  # The entry with no URL is not passed over for an older one.
    }
    repo = f"{server.url}/stable"
    assert {version: helm_picks(version, "app", f"--repo={repo}") for version in expected} == expected
    assert {version: we_pick(version, repo=repo, chart="app") for version in expected} == expected


def test_registry(serve, helm_picks, we_pick):
    registry = RegistryPages(serve(tls=False))
    for version in ("1.0.0", "1.0.1+a", "1.0.1+b", "1.2.0-rc.1", "v1.3.0", "1.4", "01.5.0", "4815162"):
        registry.publish(version)
    registry.publish("1.1.0", "v1.1.0", image=True)
    registry.publish("0.5.0", in_index=True)
    expected = {
        "": "1.0.1+a",
        ">=1": "1.0.1+a",
        "^1.0.0-0": "1.2.0-rc.1",
        "1.0.1+b": "1.0.1+b",
        "v1.3.0": "v1.3.0",
        "1.4": "1.4",
        "4815162": "4815162",
        "<1": "0.5.0",
        "1.3.0": None,
        ">=2": None,
        "v1.1.0": None,
    }
    assert {version: helm_picks(version, registry.url) for version in expected} == expected
    assert {version: we_pick(version, repo=registry.url) for version in expected} == expected


def test_where_helm_finds_no_chart_a_range_looks_further(runner, serve, helm_picks, we_pick):
    registry = RegistryPages(serve(tls=False))
    for version in ("1.0.0", "v2.0.0"):
        registry.publish(version)
    for version in ("1.1.0", "v2.1.0", "3.0.0"):
        registry.publish(version, image=True)
    registry.publish("1.0.0", "my_tag")
    assert [helm_picks(version, registry.url) for version in ("^1", "^2")] == [None, None]
    assert [we_pick(version, repo=registry.url) for version in ("^1", "^2")] == ["1.0.0", "v2.0.0"]
    assert we_pick("my_tag", repo=registry.url) == "1.0.0"
    with pytest.raises(InputError, match=r"3\.0\.0 is not a Helm chart"):
        runner.load(helm={"repo": registry.url, "version": "^3"})


def test_an_index_entry_with_an_untagged_oci_url_keeps_its_version(serve, tmp_path, helm_picks, we_pick):
    server = serve(tls=False)
    repo = f"{server.url}/stable"
    with oci_registry(tmp_path, private=False) as registry:
        for version in ("1.0.0", "1.1.0+b", "2.0.0"):
            registry.publish(version)
            server.publish(version, urls=[f"{registry.url}/app"], digest="")
        expected = {"1.0.0": "1.0.0", "^1": "1.1.0+b", "": "2.0.0"}
        assert {version: helm_picks(version, "app", f"--repo={repo}") for version in expected} == expected
        assert {version: we_pick(version, repo=repo, chart="app") for version in expected} == expected
