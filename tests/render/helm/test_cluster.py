"""Capabilities, `lookup` and `valuesFrom`, against a real API server."""

import asyncio
import subprocess

import pytest
import urllib3

from reconciler.api.errors import InputError, ReconcilerError, TransientError
from reconciler.api.fleet import Helm
from reconciler.api.yaml_reader import read_documents
from reconciler.releases.values_from import ValuesReader, laid_over
from reconciler.render.helm.api_proxy import ApiProxy
from reconciler.render.job import Answer
from tests.support.chart_servers import chart_files, config_map, under
from tests.support.repo import write_files

PASSWORD_CHART = chart_files(
    {
        "templates/secret.yaml": """\
{{- $old := lookup "v1" "Secret" .Release.Namespace "db" }}
apiVersion: v1
kind: Secret
metadata: {name: db}
data:
  password: {{ dig "data" "password" (randAlphaNum 12 | b64enc) $old }}
"""
    }
)
WIDGET_CRD = """\
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.own.example.org}
spec:
  group: own.example.org
  names: {kind: Widget, plural: widgets}
  versions: [{name: v1, served: true}]
"""


class View:
    def __init__(self, server):
        self._server, self.asked = server, []
        self._pool = urllib3.PoolManager(ssl_context=server.tls)
        self.version = server.request("GET", "/version")["gitVersion"]
        groups = server.request("GET", "/apis")["groups"]
        self.api_versions = []
        for version in ["v1", *(each["groupVersion"] for group in groups for each in group["versions"])]:
            resources = server.request("GET", f"/api{'s' * ('/' in version)}/{version}")["resources"]
            self.api_versions += [version, *(f"{version}/{resource['kind']}" for resource in resources)]

    async def get(self, path_and_query, accept="application/json"):
        self.asked.append(path_and_query)
        headers = {"Authorization": f"Bearer {self._server.token}", "Accept": accept}
        response = self._pool.request("GET", self._server.url + path_and_query, headers=headers)
        return Answer(response.status, response.headers["Content-Type"], response.data)


@pytest.fixture
def view(server):
    return View(server)


def create(server, kind, name, namespace, **data):
    field = "stringData" if kind == "Secret" else "data"
    server.create(
        {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": namespace}, field: data}
    )


def test_same_objects_as_helm_with_the_real_server(runner, server, view, namespace, tmp_path):
    create(server, "ConfigMap", "seen", namespace, colour="blue")
    probe = config_map(
        "version: {{ .Capabilities.KubeVersion }}/{{ .Capabilities.KubeVersion.Minor }}\n"
        "apis: {{ sortAlpha .Capabilities.APIVersions | uniq | join `,` }}\n"
        "removed: '{{ .Capabilities.APIVersions.Has `policy/v1beta1` }}'\n"
        "one: {{ (lookup `v1` `ConfigMap` .Release.Namespace `seen`).data.colour }}\n"
        "all: '{{ len (lookup `v1` `ConfigMap` .Release.Namespace ``).items }}'\n"
        "uid: {{ (lookup `v1` `Namespace` `` .Release.Namespace).metadata.uid }}\n"
        "text: |\n  wrote it\n  last",
        "{{ .Chart.Name }}",
    )
    hook = "---\napiVersion: v1\nkind: Secret\n"
    hook += "metadata: {name: '{{ .Chart.Name }}', annotations: {helm.sh/hook: pre-install}}\n"
    aliases = [{"name": "db", "version": "1.0.0", "alias": alias} for alias in ("one", "two")]
    files = chart_files(
        {"templates/deep/map.yaml": probe + hook, "templates/NOTES.txt": "Hi"}, dependencies=aliases
    )
    files |= under("charts/db", chart_files({"templates/map.yaml": probe + hook}, name="db"))
    write_files(tmp_path / "chart", files)
    command = ["helm", "template", "rel", tmp_path / "chart", "-n", namespace, "--dry-run=server"]
    direct = subprocess.run([*command, "--kubeconfig", server.kubeconfig], capture_output=True, check=True)

    rendered = runner.render(files, cluster=view, namespace=namespace)

    assert [d.value for d in rendered.objects] == [d.value for d in read_documents(direct.stdout, "")]
    assert len(rendered.objects) == 6
    assert rendered.objects[0].value["data"]["removed"] == "false"
    assert not rendered.sensitive


def test_chart_without_lookup_asks_the_cluster_nothing(runner, view):
    assert runner.versions(chart_files(), cluster=view) == {"app": "1.0.0"}
    assert view.asked == []


def test_password_is_kept_once_it_exists(runner, server, view, namespace):
    first = runner.render(PASSWORD_CHART, cluster=view, namespace=namespace)
    assert not first.sensitive
    secret = first.objects[0].value
    server.create(secret | {"metadata": {"name": "db", "namespace": namespace}})

    second = runner.render(PASSWORD_CHART, cluster=view, namespace=namespace, upgrade=True)
    assert second.objects[0].value == secret
    assert second.sensitive
    assert runner.data(PASSWORD_CHART, cluster=view, namespace="not-made-yet") != secret["data"]


def test_kinds_that_are_not_installed_yet(runner, view):
    probe = config_map(
        "own: '{{ .Capabilities.APIVersions.Has `own.example.org/v1/Widget` }}'\n"
        "other: '{{ .Capabilities.APIVersions.Has `other.example.org/v1` }}'\n"
        "found: '{{ lookup `own.example.org/v1` `Widget` `a` `b` }}"
        "{{ lookup `other.example.org/v1` `Gadget` `` `` }}'"
    )
    custom = "---\napiVersion: %s.example.org/v1\nkind: %s\nmetadata: {name: x}\n"
    template = probe + custom % ("own", "Widget") + custom % ("other", "Gadget")
    rendered = runner.render(
        chart_files({"templates/a.yaml": template, "crds/w.yaml": WIDGET_CRD}), cluster=view
    )
    assert [d.value["kind"] for d in rendered.objects] == ["ConfigMap", "Gadget", "Widget"]
    assert rendered.objects[0].value["data"] == {"own": "true", "other": "false", "found": "map[]map[]"}
    assert [d.path for d in rendered.chart_crds] == ["shop/crds/w.yaml"]


@pytest.mark.parametrize("broken", ["/api/v1", "/api/v1/namespaces/shop/secrets/db"])
@pytest.mark.parametrize(
    ("status", "error"), [(None, TransientError), (503, TransientError), (403, ReconcilerError)]
)
def test_failed_lookup_never_looks_like_not_found(runner, view, broken, status, error):
    working = view.get

    async def get(path):
        if path == broken and status is None:
            raise TransientError("the connection was cut")
        return Answer(status, "text/plain", b"") if path == broken else await working(path)

    view.get = get
    with pytest.raises(ReconcilerError) as raised:
        runner.render(PASSWORD_CHART, cluster=view)
    assert raised.type is error


def test_lookup_in_values_works_but_not_one_that_would_be_shared(runner, view):
    files = chart_files({"templates/a.yaml": config_map("a: {{ tpl (join `` .Values.parts) . }}")})
    call = "up `v1` `Namespace` `` `default`).kind }}"
    assert runner.data(files, cluster=view, values={"parts": ["{{ (look" + call]}) == {"a": "Namespace"}
    with pytest.raises(InputError, match="put together while rendering"):
        runner.render(files, cluster=view, values={"parts": ["{{ (look", call]})


def test_error_hides_a_secret_that_was_looked_up(runner, server, view, namespace):
    create(server, "Secret", "db", namespace, password="marker-hunter2")
    template = "{{ $p := (lookup `v1` `Secret` .Release.Namespace `db`).data.password }}"
    template += "{{ fail (cat $p (b64dec $p)) }}"
    with pytest.raises(InputError, match=r"a.yaml:1: helm: \*\*\* \*\*\*;"):
        runner.render(chart_files({"templates/a.yaml": template}), cluster=view, namespace=namespace)


def test_relay_passes_on_only_plain_reads_with_its_token(runner, view):
    proxy = ApiProxy(view, runner.load(PASSWORD_CHART), lookups=True)

    async def statuses():
        async with proxy.serving() as url:
            requests = [
                ("GET", url.rpartition("/")[0] + "/wrong/api/v1/namespaces/default"),
                ("DELETE", url + "/api/v1/namespaces/default/configmaps/x"),
                ("GET", url + "/api/v1/namespaces/default/pods/x/log"),
                ("GET", url + "/api/v1/watch/namespaces"),
                ("GET", url + "/api/v1/namespaces?watch=true"),
            ]
            return [(await asyncio.to_thread(urllib3.request, *request)).status for request in requests]

    assert asyncio.run(statuses()) == [403, 403, 404, 404, 200]
    assert view.asked == ["/api/v1/namespaces"]


def resolve(view, namespace, *entries):
    helm = Helm.model_validate({"valuesFrom": list(entries)})

    async def declares_none():
        return {}

    layers = asyncio.run(ValuesReader(view, (), lambda key: False, declares_none).layers(helm, namespace))
    return laid_over({"db": {"host": "a", "user": "a", "password": "a"}}, layers)


def test_values_from_lays_sources_over_values_in_order(server, view, namespace):
    create(server, "ConfigMap", "plain", namespace, **{"values.yaml": "db: {user: b, password: b}"})
    create(server, "Secret", "hidden", namespace, other="db: {password: c}")
    entry = {"secretKeyRef": {"name": "hidden", "key": "other"}, "configMapKeyRef": {"name": "plain"}}
    assert resolve(view, namespace, entry) == {"db": {"host": "a", "user": "b", "password": "c"}}


@pytest.mark.parametrize(
    ("reference", "problem"),
    [
        ({"name": "absent"}, "does not exist"),
        ({"name": "bad"}, "has no key values.yaml"),
        ({"name": "bad", "key": "broken"}, "line 1: invalid YAML"),
        ({"name": "bad", "key": "text"}, "is not a map"),
        ({"name": "bad?watch=1"}, "does not exist"),
    ],
)
def test_values_from_errors_quote_nothing(server, view, namespace, reference, problem):
    create(server, "Secret", "bad", namespace, broken="hunter2: a: b", text="hunter2")
    with pytest.raises(TransientError, match=problem) as raised:
        resolve(view, namespace, {"secretKeyRef": reference})
    assert "hunter2" not in str(raised.value)
