"""What a chart may read, and where it may send it."""

import json

import pytest

from tests.support import objects as o
from tests.support.bundles import chart
from tests.support.fleets import document

pytestmark = pytest.mark.usefixtures("tools")


@pytest.fixture
def render(cli, repo, server, namespace, tmp_path):
    """Deploys a chart whose ConfigMap holds the result of an expression. Returns that, or else the error."""

    def deploy(expression, fleet=None, **spec):
        template = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: seen}\ndata:\n"
        template += f"  it: {{{{ {expression} | quote }}}}\n"
        repo.commit(chart("app", {"seen": template}, fleet=fleet))
        config = tmp_path / "config.yaml"
        config.write_text(
            json.dumps(document("GitRepo", "shop", repo=repo.url, targetNamespace=namespace, **spec))
        )
        done = cli("sync", "--config", config)
        return done.stderr if done.returncode else server.get("ConfigMap", "seen", namespace)["data"]["it"]

    return deploy


def test_a_confined_repository_reads_nothing_of_other_tenants(render, server, namespace):
    other = server.create(o.namespace(f"{namespace}-other"))["metadata"]["name"]
    server.create(o.config_map("settings", other, data={"values.yaml": "key: private"}))
    server.create(o.config_map("settings", namespace, key="own"))

    for arguments in (f'"ConfigMap" "{other}" "settings"', '"Namespace" "" ""', '"PersistentVolume" "" ""'):
        assert "is not allowed to read" in render(f'lookup "v1" {arguments} | toJson')
    elsewhere = {"helm": {"valuesFrom": [{"configMapKeyRef": {"name": "settings", "namespace": other}}]}}
    assert "may not be read" in render(".Values.key", elsewhere)

    assert render('(lookup "v1" "ConfigMap" .Release.Namespace "settings").data.key') == "own"
    assert (
        "private" not in (everywhere := render('lookup "v1" "ConfigMap" "" "" | toJson'))
        and "own" in everywhere
    )
    assert render('(lookup "v1" "Namespace" "" .Release.Namespace).metadata.name') == namespace
    assert render('lookup "storage.k8s.io/v1" "StorageClass" "" "absent" | toJson') == "{}"


def test_a_chart_resolves_names_only_if_the_configuration_allows_it(render):
    resolve = 'getHostByName "localhost"'

    assert render(resolve) == ""
    assert render(resolve, helmEnableDNS=True) in ("127.0.0.1", "::1")
    assert render(resolve, {"helm": {"disableDNS": True}}, helmEnableDNS=True) == ""
