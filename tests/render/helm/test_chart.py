import base64
import json

import pytest

from reconciler.api.errors import InputError, InputErrors
from tests.support.chart_servers import chart_files, config_map, tarball, under

CRD = "apiVersion: apiextensions.k8s.io/v1\nkind: CustomResourceDefinition\nmetadata: {name: %s}\n"


def chart(data, **files):
    return chart_files({"templates/map.yaml": config_map(data), **files})


def test_release_and_values_reach_the_chart(runner):
    files = chart(
        "release: '{{ .Release.Name }} {{ .Release.Namespace }} {{ .Release.IsUpgrade }}'\n"
        "values: '{{ .Values.kept }} {{ .Values.given }} {{ hasKey .Values \"gone\" }}'",
        **{"values.yaml": "kept: a\ngiven: b\ngone: c\n"},
    )
    data = runner.data(files, values={"given": "B", "gone": None}, upgrade=True)
    assert data == {"release": "rel shop true", "values": "a B false"}


def test_values_are_typed_as_in_a_values_file(runner):
    show = "all: {{ range .Values }}{{ . }}/{{ kindOf . }},{{ end }}"
    from_file = runner.data(chart(show, **{"values.yaml": "a: 10000000\nb: 1.5\nc: 3\nd: 'y'\ne: '1e3'\n"}))
    assert (
        runner.data(chart(show), values={"a": 10000000, "b": 1.5, "c": 3, "d": "y", "e": "1e3"}) == from_file
    )


def test_any_text_survives_the_way_to_helm(runner):
    text = "".join(map(chr, range(0x100))) + " \u2028 \u2029\ufeff\uffff😀\n---\n" + "x" * 5000
    data = runner.data(chart("text: {{ b64enc .Values.text }}"), values={"text": text})
    assert base64.b64decode(data["text"]).decode() == text


def test_hooks_stay_and_tests_go(runner):
    hook = "apiVersion: batch/v1\nkind: Job\nmetadata: {name: %s, annotations: {helm.sh/hook: '%s'}}\n"
    hooks = {"one": "pre-install", "two": "test", "three": "test-success", "four": "test, post-upgrade"}
    files = chart_files({"templates/jobs.yaml": "---\n".join(hook % pair for pair in hooks.items())})
    found = [document.value["metadata"] for document in runner.render(files).objects]
    assert {each["name"]: each["annotations"]["helm.sh/hook"] for each in found} == {
        "one": "pre-install",
        "four": "test, post-upgrade",
    }


def test_objects_and_crds_are_traced_to_their_files(runner):
    dependencies = [
        {"name": "db", "alias": "store", "version": "1.0.0"},
        {"name": "off", "version": "1.0.0", "condition": "enabled"},
    ]
    files = chart_files(dependencies=dependencies) | {
        "crds/two.yaml": f"---\n{CRD % 'a'}---\n{CRD % 'b'}".encode(),
        "charts/db-1.0.0.tgz": tarball(
            under("db", chart_files(name="db") | {"crds/c.yaml": (CRD % "c").encode()})
        ),
        **under("charts/other", chart_files({"crds/d.yaml": CRD % "d"}, name="off")),
    }
    rendered = runner.render(files, values={"enabled": False})
    assert {d.value["metadata"]["name"]: d.path for d in rendered.objects} == {
        "app": "shop/templates/map.yaml",
        "store": "shop/charts/db-1.0.0.tgz/templates/map.yaml",
    }
    assert [(d.value["metadata"]["name"], d.path, d.line) for d in rendered.chart_crds] == [
        ("a", "shop/crds/two.yaml", 2),
        ("b", "shop/crds/two.yaml", 6),
        ("c", "shop/charts/db-1.0.0.tgz/crds/c.yaml", 1),
    ]


def test_repeated_key_takes_the_last_value(runner):
    assert runner.data(chart("a: first\na: last")) == {"a": "last"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_files_give_the_same_chart(runner, encoding):
    extra = {
        "templates/_x.tpl": '{{ define "x" }}one\ntwo{{ end }}',
        "values.yaml": "word: héllo\n",
        "values.schema.json": '{\n"required": ["word"]}',
    }
    clean = chart('a: {{ include "x" . | quote }}\nb: {{ .Values.word }}', **extra)
    saved = {name: data.decode().replace("\n", "\r\n").encode(encoding) for name, data in clean.items()}
    assert runner.data(saved) == {"a": "one\ntwo", "b": "héllo"}
    assert runner.load(saved).digest == runner.load(clean).digest


def test_release_name_is_never_a_flag(runner):
    with pytest.raises(InputError, match="release name"):
        runner.render(chart_files(), release_name="--help")


def test_helm_sees_nothing_of_the_environment(runner, monkeypatch):
    monkeypatch.setenv("HELM_DRIVER", "no-such-driver")
    monkeypatch.setenv("HELM_KUBEAPISERVER", "not a URL")
    assert runner.versions(chart_files()) == {"app": "1.0.0"}


def test_dns_is_on_unless_disabled(runner):
    files = chart("ip: '{{ getHostByName \"localhost\" }}'")
    assert runner.data(files)["ip"] in ("127.0.0.1", "::1")
    assert runner.data(files, helm={"disableDNS": True}) == {"ip": ""}


def test_offline_lookup_is_empty_with_a_warning(runner):
    rendered = runner.render(chart('found: \'{{ lookup "v1" "Secret" "a" "b" | len }}\''))
    assert rendered.objects[0].value["data"] == {"found": "0"}
    assert rendered.warnings == ["shop: with no cluster to ask, `lookup` finds nothing"]


def test_schema_is_checked_unless_skipped(runner):
    files = chart("a: b", **{"values.schema.json": '{"properties": {"pin": {"pattern": "^x"}}}'})
    with pytest.raises(InputError, match=r"shop/values.schema.json: .*at '/pin': \*\*\* does not match"):
        runner.render(files, values={"pin": '12"3'})
    assert runner.data(files, values={"pin": "123"}, helm={"skipSchemaValidation": True}) == {"a": "b"}


@pytest.mark.parametrize("key", ["$ref", "$dynamicRef", "$schema"])
@pytest.mark.parametrize("scheme", ["file://", ""])
def test_schema_cannot_read_files(runner, tmp_path, key, scheme):
    (tmp_path / "private.json").write_text('{"required": ["private-word"]}')
    schema = json.dumps({key: f"{scheme}{tmp_path}/private.json"})
    rendered = runner.render(chart("a: b", **{"values.schema.json": schema}))
    assert "shop/values.schema.json: values are not checked" in rendered.warnings[0]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a: {{ nope }}", 'shop/templates/map.yaml:6: helm: function "nope" not defined'),
        ("a: {{ .Values.no.such }}", "shop/templates/map.yaml:6: helm: at <.Values.no.such>: nil pointer"),
        ('a: {{ required "set the size" .Values.size }}', "shop/templates/map.yaml:6: helm: set the size"),
        ('a: {{ include "x" . }}', "shop/templates/_x.tpl:2: helm: at <.Values.no.such>"),
        ("a: b: c", "shop/templates/map.yaml: helm: error converting YAML to JSON: yaml: line 6"),
    ],
)
def test_errors_name_the_file_and_line(runner, line, expected):
    with pytest.raises(InputError) as raised:
        runner.render(chart(line, **{"templates/_x.tpl": '{{ define "x" }}\n{{ .Values.no.such }}{{ end }}'}))
    assert str(raised.value).startswith(expected)


@pytest.mark.parametrize(
    "line",
    [
        '{{ fail (printf "bad %s" .Values.password) }}',
        "{{ fail (b64enc .Values.password) }}",
        "{{ fail (toString .Values) }}",
        "{{ fail (toString .Values.pin) }}",
        "a: { {b: {{ upper .Values.password }} } }",
        "a: *{{ upper .Values.password }}",
        "a: !!int {{ upper .Values.password }}",
        "a: {{ range .Values.password }}{{ end }}",
        "a: {{ mustToDate `2006` .Values.password }}",
    ],
)
def test_errors_quote_no_values(runner, line):
    with pytest.raises(InputError, match=r"shop/templates/map\.yaml") as raised:
        runner.render(chart(line), values={"password": "marker-hunter2", "pin": 73519264})
    for leak in ("hunter2", base64.b64encode(b"marker").decode().lower(), "3519264"):
        assert leak not in str(raised.value).lower()


@pytest.mark.parametrize("slip", ["{pw:hunter2: 1}", "*hunter2", "!!int hunter2", "{{hunter2: a}}"])
def test_errors_quote_no_default_values(runner, slip):
    closed = '{"properties": {"auth": {"type": "object", "additionalProperties": false}}}'
    with pytest.raises(InputError, match="shop/values") as raised:
        runner.render(chart_files({"values.yaml": f"auth: {slip}", "values.schema.json": closed}))
    assert "hunter2" not in str(raised.value)


def test_missing_dependency_is_an_error_when_updates_are_off(runner):
    files = chart_files(dependencies=[{"name": "db", "version": "1.0.0", "repository": "file://../db"}])
    with pytest.raises(InputError, match=r"shop/Chart.yaml: helm: .*missing in charts/ directory: db"):
        runner.render(files, helm={"disableDependencyUpdate": True})


def test_file_dependencies_come_from_the_repository(runner):
    def needs(name, where):
        return [{"name": name, "version": "1.x", "repository": f"file://{where}"}]

    files = chart_files(dependencies=needs("db", "../lib/db"))
    repository = under(
        "lib/db", chart_files(name="db", version="1.2.0", dependencies=needs("base", "../base"))
    )
    repository |= under("lib/base", chart_files(name="base"))
    assert runner.versions(files, repository=repository) == {"app": "1.0.0", "db": "1.2.0", "base": "1.0.0"}
    loaded = runner.load(files, repository=repository)
    assert (loaded.reads, loaded.floating) == ({"lib/db", "lib/base"}, False)


@pytest.mark.parametrize(
    ("where", "problem"),
    [
        ("file://../../db", "outside the repository"),
        ("file:///db", "outside the repository"),
        ("file://../db", "is not at db"),
        ("file://.", "depends on itself"),
        ("@stable", "its repository is no URL"),
    ],
)
def test_unreachable_dependencies(runner, where, problem):
    with pytest.raises(InputError, match=problem):
        runner.load(chart_files(dependencies=[{"name": "db", "repository": where}]))


def test_chart_name_cannot_be_a_path(runner):
    with pytest.raises(InputErrors, match=r"shop/Chart.yaml:2: name should be a name without slashes"):
        runner.load(chart_files(name="../up"))


@pytest.mark.parametrize(
    ("line", "counted"),
    [
        ("a: b", set()),
        ("a: Files {{/* .Files */}}", set()),
        ('a: {{ .Files.Get "conf/a.ini" }}', {"conf/a.ini"}),
        ('a: {{ ($.Files.Glob "conf/*").AsConfig }}', {"conf/a.ini"}),
        ("a: {{ .Files.Get .Values.name }}", {"conf/a.ini", "other.txt", "README.md"}),
        ("a: {{ tpl .Values.text . }}", {"conf/a.ini", "other.txt"}),
    ],
)
def test_digest_counts_only_files_that_can_be_read(runner, line, counted):
    extras = dict.fromkeys(("conf/a.ini", "other.txt", "README.md"), b"one")
    before = runner.load(chart(line, **extras)).digest
    assert {n for n in extras if runner.load(chart(line, **extras | {n: b"two"})).digest != before} == counted


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"templates/a.yaml": "a: {{ randAlphaNum 5 }}"}, True),
        ({"templates/a.yaml": 'a: {{- printf "}}" (now) -}}'}, True),
        ({"templates/a.yaml": 'a: {{ tpl "{{ uuidv4 }}" . }}'}, True),
        ({"templates/a.yaml": "# {{ $ca := genCA `x` 1 }}"}, True),
        (under("charts/db", chart_files({"templates/_a.tpl": "{{\nlookup 1 }}"}, name="db")), True),
        ({"templates/a.yaml": "{{ tpl .Values.a . }}", "values.yaml": "a: '{{ now }}'"}, True),
        ({"templates/a.yaml": '{{ tpl (.Files.Get "f") . }}', "f": "{{ now }}"}, True),
        (
            {
                "templates/a.yaml": "{{ tpl .Values.a . }}",
                "values.yaml": "# {{ now }}",
                "README.md": "{{ now }}",
            },
            False,
        ),
        ({"templates/a.yaml": "{{ .Values.a }}", "values.yaml": "a: '{{ now }}'"}, False),
        (
            {"templates/a.yaml": 'now {{- /* it\'s }} lookup */ -}} {{ .Values.now "now" $now }} lookup'},
            False,
        ),
    ],
)
def test_per_cluster(runner, files, expected):
    assert runner.load(chart_files(files)).per_cluster is expected
