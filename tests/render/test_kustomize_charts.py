"""A kustomization's Helm charts give what `kustomize build --enable-helm` gives."""

import base64
import json
import os
import random
import shutil
import subprocess
from dataclasses import replace

import pytest

from reconciler.api.errors import InputError, InputErrors, ReconcilerError, TransientError
from reconciler.api.yaml_reader import read_documents
from reconciler.api.yaml_writer import write_documents
from reconciler.render import scratch
from reconciler.render.job import Context
from tests.support import chart_servers
from tests.support.chart_servers import AUTHORITY, ChartServer, chart_files, oci_registry, under
from tests.support.charts import PASSWORD
from tests.support.git_servers import HttpServer
from tests.support.objects import config_map

pytestmark = pytest.mark.usefixtures("tools")

REPORT = """\
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
data:
  chart: {{ .Chart.Name }}-{{ .Chart.Version }}
  values: {{ toJson .Values | quote }}
  kubernetes: {{ .Capabilities.KubeVersion.Version }}
  widgets: "{{ .Capabilities.APIVersions.Has "example.org/v1" }}"
  found: "{{ lookup "v1" "Namespace" "" "default" | len }}"
  unquoted: yes
"""
WORKLOAD = """\
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  annotations: {ratio: 1.0}
spec:
  template:
    spec:
      containers: [{name: app, image: nginx, envFrom: [{configMapRef: {name: extra}}]}]
"""
HOOK = "apiVersion: v1\nkind: Pod\nmetadata:\n  name: {{ .Release.Name }}-%s\n  annotations: {helm.sh/hook: %s}\n"
CRD = "apiVersion: apiextensions.k8s.io/v1\nkind: CustomResourceDefinition\nmetadata: {name: a.example.org}\n"
SMALL = {"templates/report.yaml": REPORT, "values.yaml": "colour: red\nsize: {cpu: 1, disk: 2}\nnone: null\n"}
FULL = SMALL | {
    "templates/workload.yaml": WORKLOAD,
    "templates/hook.yaml": HOOK % ("hook", "pre-install"),
    "templates/tests/test.yaml": HOOK % ("test", "test"),
    "crds/a.yaml": CRD,
    "values-large.yaml": "size: {cpu: 64}",
}


def local(files=SMALL, folder="charts/app"):
    return under(folder, chart_files(files))


def listing(*charts, **fields):
    """A kustomization whose charts are called `app` unless they say otherwise."""
    return {"helmCharts": [{"name": "app"} | chart for chart in charts], **fields}


def generator(**fields):
    return {
        "apiVersion": "builtin",
        "kind": "HelmChartInflationGenerator",
        "metadata": {"name": "g"},
        **fields,
    }


def by_identity(documents):
    values = [document.value for document in documents]
    return {(v["kind"], v["metadata"].get("namespace"), v["metadata"]["name"]): v for v in values}


@pytest.fixture
def charts(tmp_path):
    with ChartServer(tmp_path, tls=False) as server:
        for version in ("1.0.0", "1.1.0", "2.0.0-rc.1"):
            server.publish(version, files=chart_files(FULL, version=version))
        entries = [entry | {"name": "app"} for entry in server.entries["app"]]  # helm requires it.
        index = {"apiVersion": "v1", "entries": {"app": entries}}
        server.pages["/stable/index.yaml"] = write_documents([index]).encode()
        server.repo = f"{server.url}/stable"
        yield server


@pytest.fixture
def both(shop, tmp_path):
    """Renders the bundle `app`, requires the real command's objects, and returns them."""

    def render(files, env=None):
        ours = by_identity(shop.render(files | {"app/fleet.yaml": ""}, "shop-app").objects)
        checkout = shutil.copytree(shop.repo.path, tmp_path / f"checkout-{shop.repo.head}")
        command = ["kustomize", "build", "--enable-helm", "--load-restrictor=LoadRestrictionsNone", "app"]
        env = (
            os.environ | {"TMPDIR": str(tmp_path)} | (env or {})
        )  # A failing kustomize leaves folders there.
        done = subprocess.run(command, cwd=checkout, env=env, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        assert ours == by_identity(read_documents(done.stdout, ""))
        return ours

    return render


def test_every_field_of_a_chart_from_a_repository(both, charts):
    remote = {"repo": charts.repo, "version": "1.0.0"}
    kustomization = listing(
        remote | {"includeCRDs": True, "debug": True},
        remote | {"releaseName": "bare", "skipHooks": True, "kubeVersion": "1.29.3", "namespace": "own"},
        remote
        | {"nameTemplate": '{{ "NAMED" | lower }}', "skipTests": True, "apiVersions": ["example.org/v1"]},
        remote | {"releaseName": "large", "valuesFile": "charts/app-1.0.0/app/values-large.yaml"},
        {"repo": charts.repo, "releaseName": "range", "version": "^1.0"},
        {
            "repo": charts.repo,
            "releaseName": "next",
            "devel": True,
            "valuesFile": "../values/base.yaml",
            "valuesInline": {"size": {"cpu": 4}, "colour": "green"},
            "additionalValuesFiles": ["one.yaml", "two.yaml"],
        },
    )
    found = both(
        {
            "app/kustomization.yaml": kustomization,
            "values/base.yaml": "size: {cpu: 3, memory: 5}",
            "app/one.yaml": "colour: blue\nshape: round",
            "app/two.yaml": "shape: square\nsize: {disk: null}",
        }
    )
    assert found["ConfigMap", "default", "next"]["data"]["chart"] == "app-2.0.0-rc.1"
    assert ("Pod", None, "release-name-test") in found
    assert [path for path, _ in charts.requests].count(
        "/stable/app-1.0.0.tgz"
    ) == 2  # Once for each of the two.


def test_the_output_is_transformed_as_kustomize_does_it(both):
    without_test = "$patch: delete\napiVersion: v1\nkind: Pod\nmetadata: {name: web-test}"
    annotations = "- {op: add, path: /metadata/annotations, value: {a: b}}"
    kustomization = listing(
        {"releaseName": "web", "includeCRDs": True},
        {"releaseName": "other", "namespace": "elsewhere"},
        namespace="shop",
        namePrefix="x-",
        resources=["plain.yaml"],
        configMapGenerator=[{"name": "extra", "literals": ["a=b"]}],
        labels=[{"pairs": {"team": "a"}, "includeSelectors": True}],
        images=[{"name": "nginx", "newTag": "1.27"}],
        patches=[{"patch": without_test}, {"patch": annotations, "target": {"kind": "ConfigMap"}}],
    )
    files = {"app/kustomization.yaml": kustomization, "app/plain.yaml": config_map("plain")}
    found = both(files | local(FULL, "app/charts/app"))
    assert {("ConfigMap", "shop", "x-web"), ("ConfigMap", "elsewhere", "x-other")} <= found.keys()


def test_charts_in_bases_and_components_inherit_namespaces(both):
    home = {"chartHome": "../charts"}
    component = {"apiVersion": "kustomize.config.k8s.io/v1alpha1", "kind": "Component"}
    found = both(
        local()
        | {
            "app/kustomization.yaml": {
                "namespace": "top",
                "resources": ["../one", "../two", "../three", "../own"],
                "components": ["../part"],
                "buildMetadata": ["originAnnotations", "transformerAnnotations"],
            },
            "one/kustomization.yaml": {"resources": ["../base"], "namespace": "one", "namePrefix": "one-"},
            "two/kustomization.yaml": {"resources": ["../base"], "namespace": "two", "namePrefix": "two-"},
            "three/kustomization.yaml": {"resources": ["../base"], "namePrefix": "three-"},
            "base/kustomization.yaml": listing({"releaseName": "b"}, helmGlobals=home, resources=["a.yaml"]),
            "base/a.yaml": config_map("a"),
            "own/kustomization.yaml": listing({"releaseName": "own"}, helmGlobals=home, namespace="own"),
            "part/kustomization.yaml": component | listing({"releaseName": "part"}, helmGlobals=home),
        }
    )
    assert len(found) == 8


def test_the_old_list_and_the_generator(both, charts):
    old = {
        "chartName": "app",
        "chartVersion": "1.1.0",
        "chartRepoUrl": charts.repo,
        "releaseName": "old",
        "values": "values.yaml",
        "valuesLocal": {"colour": "green", "more": 1},
        "valuesMerge": "merge",
        "releaseNamespace": "ignored",
    }
    inline = write_documents([generator(name="app", chartHome="vendor", releaseName="inline")])
    found = both(
        local(folder="app/vendor/app")
        | {
            "app/kustomization.yaml": {
                "namespace": "shop",
                "helmChartInflationGenerator": [old, {"chartName": "app", "chartHome": "vendor"}],
                "generators": ["generators/chart.yaml", inline],
            },
            "app/generators/chart.yaml": generator(
                name="app", repo=charts.repo, version="1.0.0", releaseName="file", valuesFile="values.yaml"
            )
            | {"metadata": {"name": "file"}},
            "app/values.yaml": "colour: blue",
        }
    )
    assert {name for kind, _, name in found if kind == "ConfigMap"} == {
        "old",
        "release-name",
        "file",
        "inline",
    }


def test_a_committed_chart_wins_over_its_repository(both, charts):
    kustomization = listing({"repo": charts.repo, "version": "1.1.0"})
    both({"app/kustomization.yaml": kustomization} | local(folder="app/charts/app-1.1.0/app"))
    assert charts.requests == []


def test_a_private_registry_gets_the_configured_credentials(shop, both, tmp_path):
    with oci_registry(tmp_path, private=True) as registry:
        registry.publish("1.0.0", "charts")  # Its name repeats the last step of `repo`.
        files = {
            "app/kustomization.yaml": listing({"name": "charts", "repo": registry.url, "version": "1.0.0"})
        }
        files["app/kustomization.yaml"]["helmCharts"][0]["valuesFile"] = "values.yaml"
        files["app/values.yaml"] = ""
        login = {"username": chart_servers.USER.encode(), "password": chart_servers.PASSWORD.encode()}
        secrets = {"helm": login | {"cacerts": AUTHORITY.certificate}}
        shop.configure(secrets, helmSecretName="helm", helmRepoURLRegex="oci://other.invalid/")
        with pytest.raises(ReconcilerError, match=r"^app/kustomization.yaml:2: .*helmRepoURLRegex"):
            shop.render(files | {"app/fleet.yaml": ""}, "shop-app")

        shop.configure(secrets, helmSecretName="helm", helmRepoURLRegex=registry.url)
        auths = {registry.url.split("/")[2]: {"auth": chart_servers.BASIC.split()[1]}}
        (tmp_path / "auths.json").write_text(json.dumps({"auths": auths}))
        env = {
            "SSL_CERT_FILE": str(tmp_path / "ca.crt"),
            "HELM_REGISTRY_CONFIG": str(tmp_path / "auths.json"),
        }
        assert list(both(files, env)) == [("ConfigMap", None, "charts")]


def test_a_remote_base_brings_its_charts(shop, both, charts, make_repo, tmp_path):
    base = make_repo("team/base")
    kustomization = listing(
        {"releaseName": "near", "valuesFile": "values.yaml"},
        {"releaseName": "far", "repo": charts.repo, "version": "1.0.0"},
    )
    files = {"k/kustomization.yaml": kustomization, "k/values.yaml": "colour: blue"}
    base.commit(files | local(folder="k/charts/app"))
    with HttpServer(tmp_path / "repos", tls=True) as web:
        shop.configure(caBundle=base64.b64encode(web.ca).decode())
        (tmp_path / "git-ca.crt").write_bytes(web.ca)
        top = {"namespace": "shop", "resources": [f"{web.url(base)}//k?ref=main"]}
        found = both({"app/kustomization.yaml": top}, {"GIT_SSL_CAINFO": str(tmp_path / "git-ca.crt")})
    assert "blue" in found["ConfigMap", "shop", "near"]["data"]["values"]


SCALARS = ["1", "text", "true", "no", "y", "'off'", "1.50", "0644", "2024-01-02", "2024-01-02 03:04:05", "''"]


def values_text(choose, indent="", *, wins):
    """A key's name decides its shape, so that both sides agree on it. The side that wins may use `$patch`."""
    lines = []
    for key in choose.sample(["map1", "map2", "list", "scalar1", "scalar2", "unset"], choose.randint(2, 5)):
        if key == "unset" or choose.random() < 0.2:
            text = choose.choice(["null", "~", ""])
        elif key.startswith("map"):
            text = "{}" if len(indent) > 2 else "\n" + values_text(choose, indent + "  ", wins=wins)
        elif key == "list":
            text = f"[{{name: a, v: {choose.choice(SCALARS)}, none: null}}, {choose.choice(SCALARS)}]"
        else:
            text = choose.choice(SCALARS)
        lines.append(f"{indent}{key}: {text}")
    if indent and wins and choose.random() < 0.2:
        lines.append(f"{indent}$patch: {choose.choice(['replace', 'delete', 'merge'])}")
    return "\n".join(lines)


def test_generated_values_merge_as_in_kustomize(both):
    choose = random.Random(1)
    defaults = "scalar1: default\nunset: default\nmap1: {scalar1: default, unset: default, list: [default]}"
    files = local({"templates/report.yaml": REPORT, "values.yaml": defaults}, "app/charts/app")
    entries = []
    for index, merge in enumerate(["override", "merge", "override", "merge", "", "", "merge", "replace"]):
        file_wins = merge == "merge"
        inline = values_text(choose, wins=not file_wins)
        files[f"app/{index}.yaml"] = values_text(choose, wins=file_wins)
        entry = {"releaseName": f"r{index}", "valuesFile": f"{index}.yaml", "valuesMerge": merge}
        entries.append(entry | {"valuesInline": read_documents(inline.encode(), "")[0].value})
    entries.append({"valuesInline": {"unset": None, "map1": {"scalar2": 2}}})
    assert len(both(files | {"app/kustomization.yaml": listing(*entries)})) == 9


def test_aliases_that_the_merge_drops_are_pointed_out(shop, both):
    values = "a: &a {k: 1}\nb: *a\nc: {<<: *a, own: 2}\nlist: [*a, {<<: *a}]\nd: &d 1\ne: *d"
    kustomization = listing({"valuesFile": "values.yaml", "valuesInline": {"e": 2, "f": 3}})
    both(
        {"app/kustomization.yaml": kustomization, "app/values.yaml": values} | local(folder="app/charts/app")
    )
    warnings = shop.render(bundle="shop-app").warnings
    assert [warning.partition(": ")[0] for warning in warnings] == [f"app/values.yaml:{n}" for n in (2, 3, 6)]


def test_only_a_charts_own_inputs_render_it_again(shop):
    entry = {"valuesFile": "../values/a.yaml", "additionalValuesFiles": ["../values/b.yaml"]}
    kustomization = listing(entry, helmGlobals={"chartHome": "../charts"})
    files = {"app/kustomization.yaml": kustomization, "values/a.yaml": "a: 1", "values/b.yaml": "b: 1"}
    shop.link("charts/app/templates/linked.yaml", "../../../loose/linked.yaml")
    last = shop.prepare(files | local() | {"app/fleet.yaml": "", "loose/linked.yaml": ""}, "shop-app")
    shop.scan({"values/c.yaml": "c: 1", "charts/other/Chart.yaml": "", "loose/other": ""})
    assert last.current(shop.tree)
    assert shop.prepare({"charts/app/README.md": "Text"}, "shop-app").digest == last.digest
    for edit in (
        {"values/a.yaml": "a: 2"},
        {"values/b.yaml": "b: 2"},
        {"charts/app/values.yaml": "z: 1"},
        {"loose/linked.yaml": config_map("linked")},
        {"app/kustomization.yaml": kustomization | listing(entry | {"skipHooks": True})},
        {"app/kustomization.yaml": kustomization | listing(entry | {"valuesInline": {"a": 3}})},
    ):
        recipe = shop.prepare(edit, "shop-app")
        assert (last.current(shop.tree), recipe.digest == last.digest) == (False, False), edit
        last = recipe


@pytest.mark.parametrize(("version", "floats"), [("1.0.0", False), ("^1.0", True), ("", True)])
def test_a_version_floats_unless_it_is_exact(shop, charts, version, floats):
    recipe = shop.prepare({"kustomization.yaml": listing({"repo": charts.repo, "version": version})})
    assert (recipe.footprint.floating, recipe.per_cluster) == (floats, False)


def test_a_chart_without_a_namespace_gets_the_bundles(shop):
    recipe = shop.prepare(local(FULL) | {"kustomization.yaml": listing({})})
    context = Context(release_name="", namespace="team", values={})
    rendered = shop.run(shop.renderer.render(shop.tree, recipe, context))
    assert ("ConfigMap", "team", "release-name") in by_identity(rendered.objects)
    assert rendered.warnings == ()

    [warning] = shop.render({"kustomization.yaml": listing({}, namespace="shop")}).warnings
    assert warning.startswith("kustomization.yaml:2: ")
    assert "goes to default and not to shop; set `defaultNamespace: shop`" in warning


def test_each_use_of_a_random_chart_has_its_own_password(shop):
    files = local({"templates/db.yaml": PASSWORD}, "base/charts/app") | {
        "kustomization.yaml": {"resources": ["one", "two"]},
        "one/kustomization.yaml": {"resources": ["../base"], "namePrefix": "one-"},
        "two/kustomization.yaml": {"resources": ["../base"], "namePrefix": "two-"},
        "base/kustomization.yaml": listing({}),
    }
    assert shop.prepare(files).per_cluster
    assert len({obj["stringData"]["password"] for obj in shop.objects().values()}) == 2


def test_encrypted_values_are_decrypted_off_the_disk_and_have_decoys(shop, sops, monkeypatch):
    written, write = [], scratch._write
    monkeypatch.setattr(
        scratch, "_write", lambda to, files: (written.extend(files.values()), write(to, files))
    )
    schema = json.dumps({"properties": {"token": {"pattern": "^hunter"}}})
    entry = {"valuesFile": "a.yaml", "valuesInline": {"colour": "blue"}, "additionalValuesFiles": ["b.yaml"]}
    files = local(SMALL | {"values.schema.json": schema}) | {
        "kustomization.yaml": listing(entry),
        "a.yaml": sops.encrypt({"token": "hunter2-a"}),
        "b.yaml": sops.encrypt({"key": "hunter2-b", "port": 1}),
    }
    with pytest.raises(InputError, match=r"a\.yaml: .*there is no key"):
        shop.render(files)

    shop.access = replace(shop.access, needs_keys=False)
    recipe = shop.prepare()
    assert recipe.uses_stand_ins
    assert [(place.path, place.pointer) for place in recipe.unreadable] == [("b.yaml", "/port")]
    assert "hunter2" not in str(shop.objects())

    shop.configure({"keys": {"a.agekey": sops.key_file.read_bytes()}}, decryption={"secretName": "keys"})
    rendered = shop.render()
    values = json.loads(rendered.objects[0].value["data"]["values"])
    assert (values["token"], values["key"], rendered.sensitive) == ("hunter2-a", "hunter2-b", True)
    context = Context(release_name="", namespace="default", values={}, decoys=True)
    recipe = shop.prepare()
    decoys = str(shop.run(shop.renderer.render(shop.tree, recipe, context)).objects[0].value)
    assert "hunter2" not in decoys
    assert "blue" in decoys
    assert not any(b"hunter2" in data for data in written)

    failing = {"patch": "- {op: test, path: /data/values, value: x}", "target": {"kind": "ConfigMap"}}
    for change in (
        {"kustomization.yaml": listing(entry, patches=[failing])},
        {"charts/app/templates/fail.yaml": '{{ fail (print "bad " .Values.token .Values.key) }}'},
    ):
        with pytest.raises(InputError, match=r"kustomize failed|helm: bad") as error:
            shop.render(change)
        assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("- name: absent", r"yaml:2: the chart has no repo, and its folder charts/absent does not exist"),
        ("- name: app\nhelmGlobals: {chartHome: /etc}", r"yaml:2: .*lies outside the repository"),
        ("- name: ../../app", r"yaml:2: .*lies outside the repository"),
        ("- version: 1.0.0", r"yaml:2: helmCharts.0.name is missing"),
        ("- name: app\n  valueFile: a.yaml", r"yaml:3: unknown key 'valueFile'; rename it to 'valuesFile'"),
        ("- name: app\n  postRenderer: sh", r"yaml:3: unknown key 'postRenderer'; use one of"),
        ("- name: app\n  valuesMerge: deep", r"yaml:3: .*valuesMerge should be"),
        ("- name: app\n  valuesFile: absent.yaml", r"yaml:3: absent.yaml does not exist"),
        ("- name: app\n  valuesFile: /etc/hostname", r"yaml:3: .* is an absolute path"),
        ("- name: app\n  additionalValuesFiles:\n  - ../a.yaml", r"yaml:4: .*outside the repository"),
        ("- name: app\n  valuesFile: list.yaml", r"^list.yaml:1: values should be a map"),
        ("- name: app\n  valuesInline: {size: 1}", r"values.yaml: size is a map on one side"),
        ("- name: app\n  releaseName: --help", r"yaml:3: .*releaseName should be"),
        ('- name: app\n  namespace: "a\\0"', r"yaml:3: .*namespace should be one line"),
        ("- name: app\n  releaseName: a\n  nameTemplate: b", r"yaml:4: both releaseName and nameTemplate"),
        ("- name: app\n  nameTemplate: '{{ randAlpha 4 }}'", r"yaml:3: nameTemplate calls randAlpha"),
        ("- name: app\n  nameTemplate: '{{ env \"HOME\" }}'", r"yaml:3: nameTemplate calls env"),
        ("- name: app\n  kubeVersion: new", r"invalid kube version.*named at kustomization.yaml:2"),
        ("- name: other\n  name: app", r"yaml:3: a second chart overwrites"),
        ("- name: other\nhelmCharts:\n- name: app", r"helmCharts is set twice"),
        ("- {name: a, repo: 'file:///charts'}", r"^kustomization.yaml:2: the chart's address is not valid"),
        ("- name: app\n" * 101, r"yaml:102: the bundle has more than 100 charts"),
        ("- name: app\n- name: app", r"already registered"),
        ("- name: app\nresources: [.]", r"cycle"),
        ("transformers: [generator.yaml]", r"yaml:2: generator.yaml holds a HelmChartInflationGenerator"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_are_explained(shop, text, problem):
    files = {"kustomization.yaml": f"helmCharts:\n{text}", "list.yaml": "[a]"}
    with pytest.raises((InputError, InputErrors), match=problem) as error:
        shop.render(local() | files | {"generator.yaml": generator(name="app")})
    assert ".staged" not in str(error.value)


def test_a_failing_repository_is_an_outage_at_the_charts_entry(shop, charts):
    charts.pages["/stable/index.yaml"] = lambda request: (503, {}, b"")
    repo = charts.repo.replace("//", "//me:hunter2@")
    with pytest.raises(TransientError, match=r"^kustomization.yaml:2: chart app from ") as error:
        shop.render({"kustomization.yaml": listing({"repo": repo})})
    assert "hunter2" not in str(error.value)


def test_a_missing_separator_in_a_template_is_an_error(shop):
    template = write_documents([config_map("a")]) + write_documents([config_map("b")])
    with pytest.raises(InputError, match=r"^charts/app/templates/two.yaml: a second manifest overwrites"):
        shop.render(local({"templates/two.yaml": template}) | {"kustomization.yaml": listing({})})


def test_a_chart_may_render_nothing_and_join_the_bundles_own(shop):
    files = under("own", chart_files(name="own")) | local({}, "k/charts/app")
    options = {"fleet.yaml": "helm: {chart: own}\nkustomize: {dir: k}", "k/kustomization.yaml": listing({})}
    assert list(shop.objects(files | options)) == ["own"]
    assert set(shop.objects(local(folder="k/charts/app"))) == {"own", "release-name"}
