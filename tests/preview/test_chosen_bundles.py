"""`validate --bundle` reports on the chosen bundles, and renders only the others that bear on them."""

import asyncio

import pytest

from reconciler.api.errors import UsageError
from reconciler.config.inputs import Inputs
from reconciler.preview.validation import find_problems
from reconciler.render.renderer import Renderer
from tests.cli.test_validate_objects import CHART, QUOTED, bundles, widget, widgets
from tests.support import objects as o
from tests.support.repo import write_files

FILES = bundles(
    web={
        "fleet.yaml": {"dependsOn": [{"name": "typo"}, {"name": "broken"}], "colour": "red"},
        "a.yaml": [widget("gadget", size="large"), o.config_map("rival-settings")],
    },
    operator={"crd.yaml": widgets(size={"type": "integer"})},
    rival={
        "Chart.yaml": CHART,
        "templates/a.yaml": "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {{ .Release.Name }}-settings\n",
    },
    typo={"fleet.yaml": {"dependsOn": [{"name": "nothing"}], "shade": "blue"}, "a.yaml": QUOTED},
    broken={"fleet.yaml": {"keepResorces": True}},
    failing={"Chart.yaml": CHART, "templates/a.yaml": '{{ fail "unfit" }}'},
)


@pytest.fixture
def validate(tmp_path, tools):
    write_files(tmp_path / "shop", FILES)
    source = str(tmp_path / "shop")
    return lambda *patterns: asyncio.run(
        find_problems(Inputs(state_dir=tmp_path / "state", source=source, bundles=patterns))
    )


def test_only_the_chosen_bundles_are_reported_and_few_others_rendered(validate, monkeypatch):
    rendered = set()
    render = Renderer.render

    def recording(self, tree, recipe, context):
        rendered.add(recipe.directory)
        return render(self, tree, recipe, context)

    monkeypatch.setattr(Renderer, "render", recording)

    found = validate("w*")

    assert [(each["severity"], each["file"]) for each in found] == [
        ("error", "web/a.yaml"),
        ("error", "web/fleet.yaml"),
        ("warning", "web/fleet.yaml"),
    ]
    assert "bundles rival and web both declare" in found[1]["message"]
    assert rendered == {"web", "operator", "rival"}


def test_a_bundle_that_cannot_be_read_can_be_chosen(validate):
    assert [each["file"] for each in validate("broken")] == ["broken/fleet.yaml"]


def test_a_pattern_that_matches_no_bundle_is_a_usage_error(validate):
    with pytest.raises(UsageError, match="wbe"):
        validate("web", "wbe")
