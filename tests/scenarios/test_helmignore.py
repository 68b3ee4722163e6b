"""An object that `.helmignore` takes out of a chart is held, since its file is still there."""

import pytest

from tests.scenarios.test_upgrade import first_release  # noqa: F401
from tests.support import objects as o
from tests.support.bundles import chart
from tests.support.charts import config_map_if
from tests.support.removals import alive, held, synced

STAYS = o.config_map("stays")
# Nothing in the data file says which object comes from it.
FROM_DATA = """\
{{- range $name, $_ := .Files.Glob "boards/*" }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ base $name | trimSuffix ".off" }}}
{{- end }}
"""
BOARDS = chart("app", {"stays": STAYS, "boards": FROM_DATA}, files={"boards/board.off": "{}"})


def names(app):
    return alive(app.server, "ConfigMap", app.namespace).keys()


def test_a_new_pattern_holds_and_an_old_one_does_not(cli, app, tools):
    retired = {"app/templates/old.yaml.off": config_map_if("true", "'{{ .Release.Name }}'")}
    gated = {"app/templates/gated.yaml": config_map_if("true", "gated")}
    app.repo.commit(BOARDS | retired | gated | {"app/.helmignore": "*.yaml.off\n"})
    app.cli("sync")
    assert names(app) == {"stays", "board", "gated"}

    app.repo.commit({"app/templates/gated.yaml": None})
    assert held(synced(cli, *app.source)) == {} and names(app) == {"stays", "board"}

    app.repo.commit({"app/.helmignore": "*.off\n"})
    assert "now leaves out: app/boards/board.off" in held(synced(cli, *app.source))["board"]
    assert names(app) == {"stays", "board"}


@pytest.mark.usefixtures("tools")
def test_what_the_first_release_deployed_and_helm_would_not_is_held(first_release, cli, app):  # noqa: F811
    retired = {"app/templates/old.yaml.off": o.config_map("old"), "app/.helmignore": "*.off\n"}
    unless = {"stays": o.config_map("b"), "a": config_map_if("not (.Files.Get `.env`)", "no-env")}
    hidden = chart("hidden", unless, files={".env": "A=1"})
    cleared = {"clusterSelector": {}, "helm": {"values": {"web": None}, "valuesFiles": ["prod.yaml"]}}
    fleet = {"helm": {"values": {"web": {"public": True}}}, "targetCustomizations": [cleared]}
    templates = {"stays": o.config_map("c"), "a": config_map_if(".Values.web.public", "public")}
    nulls = chart("nulls", templates, fleet=fleet, files={"prod.yaml": "web: {port: 80}"})
    app.repo.commit(BOARDS | retired | hidden | nulls)
    assert cli("sync", *app.source, env=first_release).returncode == 0
    before = set(names(app))

    assert held(synced(cli, *app.source)).keys() == {"old", "board", "no-env", "public"}
    assert names(app) == before

    synced(cli, *app.source, "--approve")
    assert names(app) == {"stays", "b", "c"}
