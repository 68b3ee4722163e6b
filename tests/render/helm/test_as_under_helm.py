"""Ways in which a chart once differed from helm's, each in its smallest form."""

from functools import reduce

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.data import compose, deep_merge, encode
from reconciler.render.helm.actions import reads_revision
from tests.render.helm.test_cluster import WIDGET_CRD, View
from tests.support.chart_servers import chart_files, config_map, under

KEYS = st.sampled_from("ab")
VALUES = st.dictionaries(
    KEYS, st.recursive(st.sampled_from([None, 1, [2]]), lambda v: st.dictionaries(KEYS, v))
)
SHOWS_VALUES = {"templates/map.yaml": config_map("values: {{ toJson .Values | quote }}")}


@settings(derandomize=True, max_examples=300, deadline=None)
@given(VALUES, st.lists(VALUES, min_size=1, max_size=4))
def test_composed_layers_merge_as_they_do_one_by_one(base, layers):
    assert encode(deep_merge(base, reduce(compose, layers))) == encode(reduce(deep_merge, layers, base))


def test_a_map_that_replaces_is_a_change_from_one_that_merges():
    assert compose({"a": None}, {"a": {"b": 1}}) != compose({}, {"a": {"b": 1}})


def test_the_documents_of_a_values_file_are_merged(shop):
    files = {
        "fleet.yaml": "helm: {valuesFiles: [v.yaml]}",
        "v.yaml": "a: {x: 1, z: 1}\n---\n---\na: {z: 2}\n",
    }
    assert shop.scan(files).bundles["shop"].spec.helm.values == {"a": {"x": 1, "z": 2}}


@pytest.mark.parametrize(
    ("defaults", "expected"), [("a: 1\nb: 2", '{"b":2}'), ("a: 1\nb: '${ 2 }'", '{"a":null,"b":"${ 2 }"}')]
)
def test_a_null_removes_a_default_that_is_also_listed_as_a_values_file(shop, tools, defaults, expected):
    files = {"values.yaml": defaults, "prod.yaml": "a: null"}
    files["fleet.yaml"] = "helm: {valuesFiles: [values.yaml, prod.yaml]}"
    assert shop.objects(chart_files(SHOWS_VALUES | files))["settings"]["data"] == {"values": expected}


@pytest.mark.parametrize(
    "more",
    [
        {"requirements.yaml": b"# Moved to Chart.yaml.\n"},
        {"Chart.yaml": b"apiVersion: v2\nName: app\nversion: 1.0.0\nDependencies: [%b]\n---\nname: other\n"},
    ],
)
def test_dependencies_are_found_where_helm_finds_them(runner, more):
    entry = b"{name: db, version: 1.0.0, Repository: 'file://../db'}"
    files = chart_files(dependencies=[{"name": "db", "version": "1.0.0", "repository": "file://../db"}])
    files |= {name: data.replace(b"%b", entry) for name, data in more.items()}
    assert runner.versions(files, repository=under("db", chart_files(name="db"))).keys() == {"app", "db"}


@pytest.mark.parametrize("repository", ["", "@stable"])
def test_a_subchart_goes_without_a_dependency_that_has_no_url(runner, repository):
    db = chart_files(name="db", dependencies=[{"name": "common", "version": "1.x", "repository": repository}])
    assert runner.versions(chart_files() | under("charts/db", db)).keys() == {"app", "db"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"{{ $.Release.Revision }}", True),
        (b'{{ include "revision" .Release }}', True),
        (b"{{ toYaml .Release }}", True),
        (b'{"a": "{{ index . \\"Release\\" \\"Revision\\" }}"}', True),
        (b'{{ include "x" (dict "Values" .Values "Release" $.Release) }} kind: ControllerRevision', False),
        (b"# See .Release for more. {{ .Release.Name }}", False),
    ],
)
def test_ways_to_read_the_revision(text, expected):
    assert reads_revision(text) is expected


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("branch", ["'true'", "'{{ required `set it` .Values.crds.word }}'"])
def test_the_kinds_of_a_subchart_are_served_if_it_is_enabled(runner, server, enabled, branch):
    asks = "{{ if .Capabilities.APIVersions.Has `own.example.org/v1` }}%s{{ else }}'false'{{ end }}"
    needs = [{"name": "crds", "version": "1.0.0", "condition": "crds.enabled"}]
    files = chart_files({"templates/map.yaml": config_map("served: " + asks % branch)}, dependencies=needs)
    files |= under(
        "charts/crds", chart_files({"crds/w.yaml": WIDGET_CRD, "values.yaml": "word: true"}, name="crds")
    )
    data = runner.data(files, cluster=View(server), values={"crds": {"enabled": enabled}})
    assert data == {"served": str(enabled).lower()}
