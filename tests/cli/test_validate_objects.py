"""What `validate` says about rendered objects, where it points, and that it says each thing once."""

import json

import pytest

from reconciler.api.yaml_writer import write_documents
from tests.support import objects as o
from tests.support.fleets import document
from tests.support.repo import write_files

CHART = {"apiVersion": "v2", "name": "web", "version": "1.0.0"}
WEB = """\
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      containers:
      - name: proxy
        image: envoy
      - name: app
        image: nginx
"""
QUOTED = WEB.replace("replicas: 2", 'replicas: "2"')
TEMPLATE = WEB.replace("replicas: 2", "replicas: {{ toJson .Values.replicas }}").replace(
    "name: web", "name: {{ .Release.Name }}"
)
RELEASE = o.manifest("helm.toolkit.fluxcd.io/v2", "HelmRelease", "web", spec={"interval": "1h"})


def widgets(**properties):
    crd = o.crd()
    spec = {"type": "object", "properties": properties}
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] = {"type": "object", "properties": {"spec": spec}}
    return crd


def widget(name="a", **spec):
    return o.manifest("example.com/v1", "Widget", name, spec=spec)


def bundles(**folders):
    """Makes each folder a bundle that has its name."""
    return {
        f"{name}/{path}": content
        for name, files in folders.items()
        for path, content in (files | {"fleet.yaml": {"name": name, **files.get("fleet.yaml", {})}}).items()
    }


@pytest.fixture
def validate(cli, tmp_path):
    """Validates the files, and returns each problem as the line that the command would print."""

    def run(files, *options, clusters=(), **spec):
        write_files(tmp_path / "shop", files)
        source = document(
            "GitRepo", "shop", repo=str(tmp_path / "shop"), targets=[{"clusterSelector": {}}], **spec
        )
        write_files(tmp_path, {"config.yaml": [source, *(document("Cluster", name) for name in clusters)]})
        done = cli(
            "validate", *(["--config", "config.yaml"] if clusters else ["shop"]), "-o", "json", *options
        )
        assert not done.stderr
        return [
            f"{p['file']}:{p['line']}: {p['severity']}: {p['message']}"
            for p in json.loads(done.stdout)["problems"]
        ]

    return run


def assert_says(found, *expected):
    """Each expectation is the start of one problem, and then any other pieces of it, separated by ` ... `."""
    assert len(found) == len(expected), found
    for line, pieces in zip(found, expected, strict=True):
        start, *rest = pieces.split(" ... ")
        assert line.startswith(start) and all(piece in line for piece in rest), line


def test_raw_files_are_checked_with_their_lines(validate):
    items = "apiVersion: v1\nkind: List\nitems:\n- apiVersion: v1\n  kind: Service\n  metadata: {name: a}\n  sepc: {}\n"
    files = {
        "a.yaml": QUOTED,
        "b.yaml": "# Settings\napiVersion: v1\nkind: configmap\nmetadata: {name: a}\n",
        "c.yaml": WEB.replace("name: web", "name: c").replace("containers:", "contianers:"),
        "d.yaml": WEB.replace("name: web", "name: d").replace("        image: nginx\n", ""),
        "e.yaml": o.manifest("policy/v1beta1", "PodDisruptionBudget", "a"),
        "f.yaml": items,
        "g.yaml": o.manifest("unknown.example.com/v1", "Thing", "a", anything=1),
    }
    assert_says(
        validate(files),
        "a.yaml:6: error: Deployment default/web: spec.replicas should be a whole number, not text",
        "b.yaml:3: error: configmap default/a: kind ... write ConfigMap",
        "c.yaml:11: error ... spec.template.spec.contianers is not a known field; rename it to 'containers'",
        "d.yaml:14: error ... spec.template.spec.containers[1].image is missing",
        "e.yaml:1: error ... use policy/v1",
        "f.yaml:7: error: Service default/a: sepc",
    )


def test_kustomize_and_overlays_point_at_the_file_that_wrote_the_field(validate, tools):
    base = {"resources": ["../.base"]}
    patch = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: web}\nspec:\n  template:\n    spec:\n"
    patch += "      containers:\n      - name: app\n        tty: maybe\n"
    inline = "resources: [../.base]\nnamespace: c\npatches:\n- target: {kind: Deployment}\n  patch: |-\n"
    inline += "    - op: add\n      path: /spec/paused\n      value: never\n"
    files = bundles(
        a={"kustomization.yaml": base | {"namePrefix": "a-"}},
        b={
            "kustomization.yaml": base | {"namePrefix": "b-", "patches": [{"path": "tty.yaml"}]},
            "tty.yaml": patch,
        },
        c={"kustomization.yaml": inline},
        d={
            "fleet.yaml": {"yaml": {"overlays": ["x"]}},
            "web.yaml": WEB,
            "overlays/x/web_patch.yaml": "spec:\n  minReadySeconds: soon\n",
        },
    )
    files |= {".base/kustomization.yaml": {"resources": ["web.yaml"]}, ".base/web.yaml": QUOTED}
    assert_says(
        validate(files),
        ".base/web.yaml:6: error: Deployment c/web ... (likewise Deployment default/a-web and ... b-web)",
        "b/tty.yaml:9: error ... tty should be true or false",
        "c/kustomization.yaml:8: error ... spec.paused",
        "d/overlays/x/web_patch.yaml:2: error ... spec.minReadySeconds",
    )


def test_a_chart_points_at_its_template_and_brings_its_crds(validate, tools):
    files = bundles(
        chart={
            "fleet.yaml": {"helm": {"values": {"replicas": "2"}}},
            "Chart.yaml": CHART,
            "templates/web.yaml": TEMPLATE,
            "templates/_unused.tpl": '{{ define "x" }}{{ lookup "v1" "Secret" "a" "b" }}{{ end }}',
            "crds/widgets.yaml": widgets(size={"type": "integer", "maximum": 3}),
        },
        user={"a.yaml": widget(size=4), "b.yaml": widget("b") | {"kind": "widget"}},
    )
    assert_says(
        validate(files),
        "chart/templates/web.yaml:6: error: Deployment default/chart: spec.replicas",
        "user/a.yaml:6: error: Widget default/a: spec.size should be at most 3",
        "user/b.yaml:2: error ... write Widget",
        "chart:None: warning ... lookup",
    )


def test_what_a_cluster_would_tell_a_chart_is_no_error(validate, tools):
    budget = (
        '{{ if .Capabilities.APIVersions.Has "policy/v1/PodDisruptionBudget" }}v1{{ else }}v1beta1{{ end }}'
    )
    files = {
        "fleet.yaml": {
            "helm": {"valuesFrom": [{"configMapKeyRef": {"name": "a"}}], "values": {"replicas": "SET"}}
        },
        "Chart.yaml": CHART,
        "templates/web.yaml": TEMPLATE,
        "templates/pdb.yaml": f"apiVersion: policy/{budget}\nkind: PodDisruptionBudget\nmetadata: {{name: a}}\n",
    }
    assert_says(
        validate(files),
        "fleet.yaml:None: warning: helm.valuesFrom is left out",
        "templates/web.yaml:6: warning ... (but helm.valuesFrom is on the cluster",
    )


def test_a_resource_is_held_to_the_crds_of_its_own_clusters(validate):
    def on(cluster):
        return {"overrideTargets": [{"clusterName": cluster}]}

    text = {"type": "string"}
    files = bundles(
        new={"fleet.yaml": on("dev"), "crd.yaml": widgets(size=text, colour=text)},
        old={"fleet.yaml": on("prod"), "crd.yaml": widgets(size=text)},
        tried={"fleet.yaml": on("dev"), "a.yaml": widget("a", colour="red")},
        elsewhere={"fleet.yaml": on("lab"), "a.yaml": widget("b", anything=1)},
        everywhere={"a.yaml": widget("c", colour="red")},
    )
    assert_says(
        validate(files, clusters=["dev", "prod", "lab"]), "everywhere/a.yaml:6: error ... spec.colour"
    )


def test_encrypted_values_are_judged_by_type_alone_and_need_decryption(validate, sops):
    crd = widgets(mode={"type": "string", "enum": ["on"]}, size={"type": "integer", "minimum": 5})
    only_spec = "--encrypted-regex=^spec$"
    mistyped = sops.encrypt(widget("b", size="hunter2"), only_spec)
    files = bundles(
        raw={
            "crd.yaml": crd,
            "a.yaml": sops.encrypt(widget(mode="on", size=7), only_spec),
            "b.yaml": mistyped,
        },
        chart={
            "fleet.yaml": {"helm": {"valuesFiles": ["secret.yaml"]}},
            "secret.yaml": sops.encrypt({"replicas": "3"}),
            "Chart.yaml": CHART,
            "templates/web.yaml": TEMPLATE.replace("toJson ", ""),
        },
        plain={
            "a.yaml": sops.encrypt(o.secret("a", a="b"), "--encrypted-regex=^data$"),
            "b.yaml": "a: b: c\n",
        },
    )
    line = next(number for number, text in enumerate(mistyped.split("\n"), 1) if "size:" in text)
    errors = (
        "plain/b.yaml:1: error: invalid YAML",
        f"raw/b.yaml:{line}: error ... spec.size should be a whole number",
    )
    assert_says(validate(files), *errors)
    assert_says(validate(files, clusters=["a"]), *errors, ":None: warning ... GitRepo shop has no decryption")
    assert_says(validate(files, clusters=["a"], decryption={"secretName": "keys"}), *errors)


def test_no_message_quotes_a_value_or_a_key_that_may_be_one(validate):
    crd = widgets(
        a={"type": "string", "enum": ["x"]}, b={"type": "string", "pattern": "^x$"}, c={"type": "integer"}
    )
    secret = write_documents([o.secret("a")]) + "hunter2: ''\npw:hunter2: a\n"
    container = {"env": [{"name": "A", "value:hunter2": "a"}], "resources": {"limits": {"cpu": "hunter2"}}}
    resource = widget(a="hunter2", b="hunter2", c="hunter2", hunter2=None)
    found = validate({"a.yaml": [crd, resource, o.deployment("a", container=container)], "b.yaml": secret})
    assert len(found) == 8
    assert "hunter2" not in str(found)


def test_a_template_that_no_cluster_could_fill_in_is_an_error(validate, tools):
    def chart(**helm):
        return {"fleet.yaml": {"helm": helm}, "Chart.yaml": CHART}

    files = bundles(
        a=chart(values={"host": "app.${DOMAIN}", "env": "${ .ClusterLabels.env }"}),
        b=chart(values={"host": "${ .Values.host }"}),
        c=chart(values={"host": "${DOMAIN:=a}"}, valuesFrom=[{"configMapKeyRef": {"name": "a"}}]),
        d=chart(values={"env": "${ .ClusterLabels.env }"}),
    )
    assert_says(
        validate(files),
        *(f"{name}/fleet.yaml:None: error: helm.values.host" for name in "abc"),
        "d/fleet.yaml:None: warning ... no such cluster is configured",
    )


def test_bundles_that_claim_the_same_objects_give_one_error(validate):
    same = {"a.yaml": [o.config_map(f"c{n}") for n in range(10)]}
    assert_says(
        validate(bundles(**{f"b{n:02}": same for n in range(30)}), clusters=["a", "b"]),
        "b29/fleet.yaml:None: error: bundles b00, b01, b02 and 27 more all declare ConfigMap default/c0 ... 7 more",
    )


def test_every_other_cause_is_reported_once(validate, tools):
    roles = [o.manifest("rbac.authorization.k8s.io/v1", "ClusterRole", name) for name in "abc"]
    maps = [o.config_map(name) for name in "abc"]
    each_cluster = [{"clusterName": name, "helm": {"values": {"x": name}}} for name in ("a", "b", "later")]
    ring = {
        "labels": {"ring": "a"},
        "dependsOn": [{"selector": {"matchLabels": {"ring": "a"}}}, {"name": "db"}],
    }
    labelled = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: %s, labels: {version: {{ .Values.v }} }}\n"
    files = bundles(
        copied={"a.yaml": maps, "b.yaml": maps},
        forced={"fleet.yaml": {"namespace": "a"}, "a.yaml": roles},
        labels={
            "Chart.yaml": CHART,
            "values.yaml": {"v": 1},
            **{f"templates/{n}.yaml": labelled % n for n in "pq"},
        },
        template={
            "fleet.yaml": {"helm": {"values": {"a": "${A}"}}, "targetCustomizations": each_cluster},
            "Chart.yaml": CHART,
        },
        **{f"ring{n}": {"fleet.yaml": ring, "a.yaml": o.config_map(f"ring{n}")} for n in range(5)},
        **{
            f"overlay{n}": {"kustomization.yaml": {"resources": ["../.base"], "namePrefix": f"n{n}"}}
            for n in range(3)
        },
    )
    files |= {".base/kustomization.yaml": {"resources": ["a.yaml"]}, ".base/a.yaml": [maps[0], maps[0]]}
    assert_says(
        validate(files, clusters=["a", "b"]),
        "forced/a.yaml:2: error ... forced into a",
        "labels/templates/p.yaml:None: error ... (likewise labels/templates/q.yaml)",
        "overlay0/kustomization.yaml:None: error: kustomize failed ... overlay2/kustomization.yaml)",
        "ring0/fleet.yaml: ... forms a cycle",
        "ring0/fleet.yaml: ... depends on bundle db, and there is none ... ring4/fleet.yaml",
        "template/fleet.yaml:None: error: helm.values.a",
        "copied/b.yaml:1: warning ... declared twice",
    )


def test_objects_for_flux_or_argo_cd_get_one_warning_for_each_bundle(validate):
    source = o.manifest("source.toolkit.fluxcd.io/v1", "GitRepository", "a")
    files = bundles(
        argo={"a.yaml": o.manifest("argoproj.io/v1alpha1", "Application", "a")},
        flux={"a.yaml": [RELEASE, source]},
        rollout={"a.yaml": o.manifest("argoproj.io/v1alpha1", "Rollout", "a")},
    )
    flux = "flux/a.yaml:1: warning ... --format flux ... docs/flux.md"
    assert_says(validate(files), "argo/a.yaml:1: warning ... --format argocd", flux)
    files |= bundles(installer={"a.yaml": o.crd("Application", "argoproj.io", versions=("v1alpha1",))})
    assert_says(validate(files), flux)


def test_sync_does_not_advise_installing_the_crds_of_flux(cli, server, namespace, tmp_path):
    write_files(tmp_path / "shop", {"a.yaml": RELEASE, "fleet.yaml": {"defaultNamespace": namespace}})
    done = cli("sync", "shop", "--namespace", namespace)
    said = done.stdout + done.stderr
    assert done.returncode == 1
    assert "--format flux" in said and "install its CRD" not in said


def test_an_error_keeps_a_file_name_that_looks_like_a_place(validate):
    assert_says(validate({"a b:1: c.yaml": "a: b: c\n"}), "a b:1: c.yaml:1: error: invalid YAML")


def test_the_migration_pages_kustomization_does_what_a_target_namespace_does(cli, tools, tmp_path):
    role = o.manifest("rbac.authorization.k8s.io/v1", "ClusterRole", "reader")
    subjects = [{"kind": "ServiceAccount", "name": "reader", "namespace": "upstream"}]
    binding = o.manifest(
        "rbac.authorization.k8s.io/v1", "RoleBinding", "reader", "upstream", subjects=subjects
    )
    objects = [o.service_account("reader", "upstream"), binding, role]
    kustomization = {"namespace": "shop", "resources": ["a.yaml"]}
    write_files(tmp_path / "shop", {"a.yaml": objects, "kustomization.yaml": kustomization})
    done = cli("render", "shop")
    assert done.returncode == 0
    assert "kind: ClusterRole" in done.stdout
    assert done.stdout.count("namespace: shop") == 3 and "upstream" not in done.stdout
