"""One run of helm serves several namespaces only where the result is what helm would give for each."""

import base64

import pytest

from reconciler.api.fleet import Helm
from reconciler.render.helm import command
from reconciler.render.job import Context
from tests.support.chart_servers import ChartRunner, chart_files, config_map

PRINTS = "namespace: {{ .Release.Namespace | quote }}"
ENCODED = base64.b64encode(b'namespace: "b"').decode()


@pytest.mark.parametrize(
    ("data", "files", "values", "runs", "expected"),
    [
        ("a: '{{ .Release.Name }}'", {"templates/NOTES.txt": "{{ .Release.Namespace }}"}, {}, 1, "rel"),
        (PRINTS, {}, {}, 1, "b"),
        ("a: '{{ .Release.Namespace | upper }}'", {}, {}, 2, "B"),
        ("a: '{{ index . `Release` `Namespace` | upper }}'", {}, {}, 2, "B"),
        ("a: '{{ tpl .Values.text . }}'", {}, {"text": "{{ upper .Release.Namespace }}"}, 2, "B"),
        (
            "a: '{{ tpl .Values.text . | b64enc }}'",
            {"values.yaml": f"text: |-\n  {PRINTS}\n"},
            {},
            2,
            ENCODED,
        ),
        (
            "a: '{{ include `x` . | trim | b64enc }}'",
            {"templates/_x.tpl": f"{{{{ define `x` }}}}\n{PRINTS}\n{{{{ end }}}}"},
            {},
            2,
            ENCODED,
        ),
        (
            "a: '{{ include (print .Template.BasePath `/_x`) . | b64enc }}'",
            {"templates/_x": PRINTS},
            {},
            2,
            ENCODED,
        ),
    ],
)
def test_namespaces_share_a_run_if_the_chart_only_prints_them(
    tools, tmp_path, monkeypatch, data, files, values, runs, expected
):
    runner, calls, run_helm = ChartRunner(tmp_path), [], command.run_helm
    monkeypatch.setattr(command, "run_helm", lambda *given: calls.append(given) or run_helm(*given))

    async def work(charts):
        chart = await runner.loading(charts, chart_files({"templates/map.yaml": config_map(data), **files}))
        contexts = (Context(release_name="rel", namespace=name, values=values) for name in "ab")
        return [await charts.template(chart, Helm(), context) for context in contexts]

    [document] = runner.run(work)[1].objects
    assert (list(document.value["data"].values()), len(calls)) == ([expected], runs)
