"""Input that is damaged, incomplete or only a pointer fails its bundle, and costs no object."""

import pytest

from reconciler.model.yaml_writer import write_documents
from tests.support import objects as o
from tests.support.chart_servers import chart_files
from tests.support.fleets import Fleet
from tests.support.removals import alive

FIRST = write_documents([o.config_map("first")])
SECOND = write_documents([o.config_map("second")])
STYLES = {
    "raw": ("app.yaml", {}),
    "overlay": ("overlays/live/app.yaml", {"fleet.yaml": "yaml: {overlays: [live]}"}),
    "template": ("templates/app.yaml", chart_files({})),
    "kustomize": ("app.yaml", {"kustomization.yaml": "resources: [app.yaml]"}),
}


@pytest.mark.parametrize("style", STYLES)
def test_a_forgotten_separator_deletes_nothing(app, style):
    path, others = STYLES[style]
    app.repo.commit({path: FIRST, **others})
    app.cli("sync")
    before = alive(app.server, "ConfigMap", app.namespace)

    app.repo.commit({path: FIRST + SECOND})
    for command in ("validate", "sync"):
        said = app.cli(command, status=1)
        assert path in said and "a second manifest overwrites the one above it" in said
    assert alive(app.server, "ConfigMap", app.namespace) == before

    app.repo.commit({path: f"{FIRST}---\n{SECOND}"})
    app.cli("sync")
    assert app.uid("ConfigMap", "first") == before["first"] and app.uid("ConfigMap", "second")


def test_a_forgotten_separator_in_the_configuration_is_refused(cli, repo, server, tmp_path):
    fleet = Fleet(server, tmp_path, repo, {"one": {}, "two": {}})
    repo.commit({"app.yaml": o.config_map("app", version="1")})
    assert cli("sync", "--config", fleet.path).returncode == 0

    fleet.path.write_text(fleet.path.read_text().replace("---\n", "", 1))
    done = cli("sync", "--config", fleet.path)
    assert done.returncode == 2 and "a second manifest overwrites" in done.stderr
    assert fleet.versions() == {"one": "1", "two": "1"}
