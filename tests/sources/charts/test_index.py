import json
import time
import tracemalloc

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.errors import ReconcilerError
from reconciler.sources.charts import index
from reconciler.sources.charts.index import ChartVersion, read_versions

quick = settings(max_examples=100, derandomize=True, deadline=None)

ENTRY = """\
  - annotations:
      category: Database
      images: |
        - name: {name}
          image: registry.example.org/library/{name}:{version}-debian-12-r0
        - name: {name}-exporter
          image: registry.example.org/library/{name}-exporter:{version}-debian-12-r4
      licenses: Apache-2.0
    apiVersion: v2
    appVersion: {version}
    created: "2025-01-02T03:04:05.678901234Z"
    dependencies:
    - name: common
      repository: oci://registry.example.org/charts
      tags:
      - common
      version: 2.x.x
    description: A store for keys and values, which is described here at such length
      that its description is folded onto a second line, as most descriptions are.
    digest: {digest}
    home: https://example.org
    icon: https://example.org/assets/{name}/icon-220x234.png
    keywords:
    - {name}
    - database
    maintainers:
    - name: The maintainers
      url: https://example.org/charts
    name: {name}
    sources:
    - https://example.org/charts/{name}
    urls:
    - https://example.org/charts/{name}-{version}.tgz
    version: {version}
"""


def large_index(charts, versions):
    """An index with the layout and the fields of the largest public ones."""
    parts = ["apiVersion: v1\nentries:\n"]
    for chart in range(charts):
        parts.append(f"  chart{chart}:\n")
        parts += [
            ENTRY.format(name=f"chart{chart}", version=f"1.{n}.0", digest="a" * 64) for n in range(versions)
        ]
    return "".join([*parts, 'generated: "2025-01-02T03:04:05Z"\n']).encode()


def test_one_chart_of_a_large_index_is_read_quickly_and_in_little_memory():
    data = large_index(charts=120, versions=210)
    assert len(data) > 25_000_000
    tracemalloc.start()
    started = time.process_time()
    versions = read_versions(data, "chart119")
    seconds = time.process_time() - started
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(versions) == 210
    assert versions["1.7.0"] == ChartVersion("https://example.org/charts/chart119-1.7.0.tgz", "a" * 64)
    assert seconds < 1.5
    assert peak < 2_000_000


def test_index_as_yaml_and_as_json():
    entries = {
        "app": [
            {"dependencies": [{"version": "9"}], "version": "1.10", "urls": ["a", "b"]},
            {"version": "2"},
        ],
        "b": None,
    }
    document = {"apiVersion": "v1", "annotations": {"entries": []}, "entries": entries}
    for text in (json.dumps(document), yaml.dump(document).replace("'1.10'", "1.10")):
        assert read_versions(text.encode(), "app") == {
            "1.10": ChartVersion("a", ""),
            "2": ChartVersion("", ""),
        }
        assert read_versions(text.encode(), "b") == read_versions(text.encode(), "c") == {}


def test_comments_and_other_sections_do_not_mislead():
    data = b"""\
entries:
  app:
  - {version: 1.0.0, urls: [a]}
# A comment.

  # Another.
  -
    version: 2.0.0
  -dash:
  - {version: 3.0.0}
other:
  db:
  - {version: 4.0.0}
"""
    assert list(read_versions(data, "app")) == ["1.0.0", "2.0.0"]
    assert read_versions(data, "db") == {}


NAMES = st.sampled_from(["app", "app-2", "db", "1", "entries"])
NOTES = st.sampled_from(["", "two\n\n  db:\n  - version: 9\n", "entries:\n  app:\n", "word " * 30])


@quick
@given(
    st.dictionaries(NAMES, st.lists(NOTES, max_size=3)),
    st.sampled_from([2, 4]),
    st.sampled_from([None, '"', "|"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_every_layout_gives_the_same_versions(charts, indent, style, line_break):
    entries = {
        name: [{"description": note, "version": f"{n}.0.0", "urls": [name]} for n, note in enumerate(notes)]
        for name, notes in charts.items()
    }
    data = yaml.dump({"entries": entries}, indent=indent, default_style=style, line_break=line_break).encode()
    for name, listed in entries.items():
        assert read_versions(data, name) == {entry["version"]: ChartVersion(name, "") for entry in listed}


@quick
@given(
    st.lists(
        st.sampled_from(["entries:", "\n  app:", "urls:", "version: 1", "\n", " ", "- ", *"[]{},:", "*a"])
    )
)
def test_any_index_is_read_or_refused(pieces):
    assert isinstance(read_versions("".join(pieces).encode(), "app"), dict | None)


def test_there_is_a_limit_on_versions(monkeypatch):
    monkeypatch.setattr(index, "MOST_VERSIONS", 5)
    with pytest.raises(ReconcilerError, match="limit of 5 versions"):
        read_versions(large_index(1, 6), "chart0")
