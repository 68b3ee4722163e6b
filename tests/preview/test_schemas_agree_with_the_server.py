"""The offline checks against a real API server. They may miss a mistake, but must never invent one."""

import json
import random
from collections import deque

import pytest

from reconciler.api.data import clone, without_nulls
from reconciler.api.errors import ReconcilerError
from reconciler.api.kinds import CLUSTER_SCOPED, group_of
from reconciler.api.release import Settings
from reconciler.api.yaml_reader import Document
from reconciler.apply.body import make_applicable
from reconciler.preview.openapi import corrections
from reconciler.preview.openapi.built_in import built_in_violations, versions
from reconciler.preview.openapi.custom import Definition
from reconciler.render.job import Rendered
from reconciler.render.release import finish
from reconciler.sandbox.client import ApiError
from tests.support import objects as o
from tests.support.versions import needs_kubernetes
from tests.support.wait import until

pytestmark = needs_kubernetes(34, "older servers publish no enums, and accept some objects that cannot run")

GONE = object()
APPLY = {"Content-Type": "application/apply-patch+yaml"}
POD = "spec.template.spec"
APP = f"{POD}.containers.0"


def manifest_of(obj):
    release, _ = finish(Rendered(objects=[Document(obj, "a.yaml", 1)]), (), Settings(), "")
    return release.manifests[0]


def dry_run(server, body):
    """Returns the server's refusal, or an empty string."""
    try:
        params = {"fieldManager": "test", "dryRun": "All"}
        server.request("PATCH", server.path_of(body), body, params=params, headers=APPLY)
    except ApiError as error:
        return str(error)
    return ""


def refusal(server, manifest):
    """Sends a manifest as the applier does."""
    body = manifest.parse()
    make_applicable(manifest.key, body)
    said = dry_run(server, body)
    return dry_run(server, without_nulls(body)) if said.startswith("422") and 'null\\"' in said else said


def offline(manifest):
    return built_in_violations(manifest.api_version, manifest.key.kind, manifest.body, judges_content=True)


def edited(obj, path, value):
    steps = (
        [int(step) if step.isdigit() else step for step in path.split(".")] if isinstance(path, str) else path
    )
    holder = obj = clone(obj)
    for step in steps[:-1]:
        holder = holder.setdefault(step, {}) if isinstance(holder, dict) else holder[step]
    if value is GONE:
        del holder[steps[-1]]
    else:
        holder[steps[-1]] = value
    return obj


def paths_in(value, at=()):
    steps = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for step in steps:
        yield (*at, step)
        yield from paths_in(value[step], (*at, step))


ODD_VALUES = [
    GONE,
    None,
    "",
    "a",
    "2",
    "1Gi",
    "10.0.0.1",
    0,
    7,
    -1,
    1.5,
    2**40,
    True,
    [],
    {},
    ["a"],
    [None],
    {"a": 1},
]


def mutants(obj, count, seed):
    """Yields manifests in which one place has an odd value or an extra key, with what was done."""
    generator = random.Random(seed)
    paths = [at for at in paths_in(obj) if at[0] not in ("apiVersion", "kind")]
    for _ in range(count):
        at = generator.choice(paths)
        value = generator.choice(ODD_VALUES)
        if isinstance(at[-1], str) and value is not GONE and generator.random() < 0.2:
            at = (*at[:-1], "extra")
        if at[:2] != ("metadata", "name") and at != ("metadata",):
            try:
                yield manifest_of(edited(obj, at, value)), (at, "gone" if value is GONE else value)
            except ReconcilerError:
                continue  # The render refuses it already.


DEPLOYMENT = o.deployment(
    "web",
    container={
        "args": ["serve"],
        "env": [
            {"name": "A", "value": "1"},
            {"name": "B", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}},
        ],
        "ports": [{"containerPort": 80, "name": "http", "protocol": "TCP"}],
        "resources": {"limits": {"cpu": "1", "memory": "1Gi"}},
        "readinessProbe": {"httpGet": {"port": "http", "httpHeaders": [{"name": "a", "value": "b"}]}},
        "imagePullPolicy": "Always",
    },
)
BINDING = o.manifest(
    "rbac.authorization.k8s.io/v1",
    "RoleBinding",
    "web",
    roleRef={"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "view"},
    subjects=[{"kind": "ServiceAccount", "name": "web", "namespace": "default"}],
)
STATEFUL_SET = edited(
    DEPLOYMENT | {"kind": "StatefulSet"}, "spec.volumeClaimTemplates", [o.pvc("data") | {"status": {}}]
)
ROOT = "spec.versions.0.schema.openAPIV3Schema"

BUILT_IN = [
    (DEPLOYMENT, "spec.replicas", "2", False),
    (DEPLOYMENT, "spec.replicas", 1.5, False),
    (DEPLOYMENT, "spec.replicas", None, True),
    (DEPLOYMENT, "spec.replcas", 2, False),
    (DEPLOYMENT, "spec.Replicas", 2, False),
    (DEPLOYMENT, "spec.selector", GONE, False),
    (DEPLOYMENT, "spec", GONE, False),
    (DEPLOYMENT, "status", {"anything": 1}, True),
    (DEPLOYMENT, "metadata.lables", {"a": "b"}, False),
    (DEPLOYMENT, "spec.template.metadata.creationTimestamp", None, True),
    (DEPLOYMENT, "spec.template.metadata.creationTimestamp", "yesterday", False),
    (DEPLOYMENT, "spec.template.metadata.annotations", {"scrape": True}, False),
    (DEPLOYMENT, "spec.strategy.rollingUpdate.maxSurge", "25%", True),
    (DEPLOYMENT, "spec.strategy.rollingUpdate.maxSurge", 1, True),
    (DEPLOYMENT, "spec.strategy.rollingUpdate.maxSurge", True, False),
    (DEPLOYMENT, f"{APP}.resources.limits.cpu", 0.5, True),
    (DEPLOYMENT, f"{APP}.resources.limits.cpu", 2, True),
    (DEPLOYMENT, f"{APP}.resources.limits.cpu", " 1e3 ", True),
    (DEPLOYMENT, f"{APP}.resources.limits.memory", "Gi", True),
    (DEPLOYMENT, f"{APP}.resources.limits.memory", "1GB", False),
    (DEPLOYMENT, f"{APP}.image", GONE, False),
    (DEPLOYMENT, f"{APP}.imagePullPolicy", "always", False),
    (DEPLOYMENT, f"{APP}.imagePullPolicy", "", True),
    (DEPLOYMENT, f"{APP}.args", [None], True),
    (DEPLOYMENT, f"{APP}.args", [80], False),
    (DEPLOYMENT, f"{APP}.env.0.value", 1, False),
    (DEPLOYMENT, f"{APP}.env.0.name", "B", True),
    (DEPLOYMENT, f"{APP}.ports", [{"containerPort": 53}, {"containerPort": 53}], False),
    (DEPLOYMENT, f"{APP}.ports", [{"containerPort": 53}, {"containerPort": 53, "protocol": "UDP"}], True),
    (DEPLOYMENT, f"{APP}.readinessProbe.httpGet.httpHeaders.0.value", GONE, True),
    (DEPLOYMENT, f"{POD}.containers", {"name": "a"}, False),
    (DEPLOYMENT, "apiVersion", "apps/v1beta2", False),
    (STATEFUL_SET, "spec.replicas", 2, True),
    (BINDING, "roleRef.apiGroup", GONE, True),
    (BINDING, "roleRef.name", GONE, False),
    (o.service("web"), "spec.ports.0.port", "80", False),
    (o.service("web"), "spec.ports.0.targetPort", "http", True),
    (o.service("web"), "spec.type", "Nodeport", False),
    (o.ingress("web"), "spec.rules.0.http.paths.0.pathType", GONE, False),
    (o.ingress("web"), "apiVersion", "networking.k8s.io/v1beta1", False),
    (o.config_map("web"), "kind", "configmap", False),
    (o.config_map("web"), "binaryData", {"a": "not base64"}, False),
    (o.config_map("web"), "spec", {"a": "b"}, False),
    (o.crd("Sprocket"), f"{ROOT}.descripton", "a", False),
    (
        o.crd("Sprocket"),
        f"{ROOT}.properties.a",
        {"type": "integer", "default": 1, "example": [None]},
        True,
    ),
    (
        o.crd("Sprocket"),
        f"{ROOT}.properties.a",
        {"type": "array", "items": {"type": "string", "odd": 1}},
        True,
    ),
]


def test_built_in_kinds_get_the_servers_verdict(server):
    wrong = []
    for obj, path, value, accepted in BUILT_IN:
        manifest = manifest_of(edited(obj, path, value))
        said = refusal(server, manifest)
        found = offline(manifest)
        if bool(said) != bool(found) or accepted == bool(said):
            wrong.append((path, value, said, found))
    assert not wrong


@pytest.mark.parametrize(
    "obj",
    [DEPLOYMENT, STATEFUL_SET, BINDING, o.job("web"), o.service("web"), o.ingress("web"), o.crd("Sprocket")],
    ids=lambda obj: obj["kind"],
)
def test_no_edit_of_a_built_in_object_is_refused_only_offline(server, obj):
    refused = [(manifest, edit) for manifest, edit in mutants(obj, 150, seed=1) if offline(manifest)]
    assert len(refused) > 30
    assert not [(edit, offline(manifest)) for manifest, edit in refused if not refusal(server, manifest)]


def typed(type, **keywords):
    return {"type": type, **keywords}


TEXT = typed("string")
KEEP = {"x-kubernetes-preserve-unknown-fields": True}
EMBEDDED = {"x-kubernetes-embedded-resource": True}
PORT = typed(
    "object",
    required=["port"],
    properties={"port": typed("integer"), "protocol": typed("string", default="TCP")},
)
ONE_OR_NONE = [{"required": ["exact"]}, {"required": ["prefix"]}]
# Each field's schema, and a value that fits it.
FIELDS = {
    "size": (typed("integer", minimum=1, maximum=9, exclusiveMaximum=True), 3),
    "even": (typed("integer", multipleOf=2), 4),
    "ratio": (typed("number", minimum=0), 0.5),
    "mode": (typed("string", enum=["a", "b"], default="a"), "b"),
    "name": (typed("string", pattern=r"^\pL+$", minLength=2, maxLength=4), "äöüß"),
    "when": (typed("string", format="date-time"), "2030-01-31T12:00:00.5+01:00"),
    "address": (typed("string", anyOf=[{"format": "ipv4"}, {"format": "ipv6"}]), "::1"),
    "host": (typed("string", **{"not": {"format": "ipv4"}}), "web"),
    "port": ({"x-kubernetes-int-or-string": True, "anyOf": [typed("integer"), TEXT]}, 80),
    "maybe": (typed("string", nullable=True), "a"),
    "labels": (typed("object", additionalProperties=TEXT, maxProperties=1), {"a": "b"}),
    "anything": (KEEP, {"a": [1]}),
    "bare": (typed("object"), {"a": 1}),
    "open": (
        typed("object", properties={"inner": typed("object", properties={"a": TEXT})}, **KEEP),
        {"inner": {"a": "b"}},
    ),
    "nested": (
        typed("object", default={"a": "d"}, required=["a"], properties={"a": typed("string", default="b")}),
        {"a": "c"},
    ),
    "match": (
        typed(
            "object",
            properties={"exact": TEXT, "prefix": TEXT},
            oneOf=[{"not": {"anyOf": ONE_OR_NONE}}, *ONE_OR_NONE],
        ),
        {"exact": "a"},
    ),
    "tags": (typed("array", items=TEXT, minItems=1, **{"x-kubernetes-list-type": "set"}), ["a", "2"]),
    "ports": (
        typed(
            "array",
            items=PORT,
            **{"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["port", "protocol"]},
        ),
        [{"port": 7}, {"port": 7, "protocol": "UDP"}],
    ),
    "template": (typed("object", **KEEP, **EMBEDDED), o.config_map("a", labels={"a": "b"}, k="v")),
    "closed": (
        typed("object", properties={"spec": typed("object", properties={"a": TEXT})}, **EMBEDDED),
        o.manifest("example.com/v1", "Thing", "a", spec={"a": "b"}),
    ),
}
SPEC = typed(
    "object",
    required=["size", "mode", "maybe", "nested"],
    properties={name: schema for name, (schema, _) in FIELDS.items()},
)
NAMED = typed("object", properties={"name": typed("string", maxLength=5)})
GIZMOS = edited(
    edited(o.crd("Gizmo", "schemas.example.com", versions=("v1", "v2")), "spec.versions.1.served", False),
    ROOT,
    typed("object", properties={"metadata": NAMED, "spec": SPEC}),
)
GIZMO = o.manifest(
    "schemas.example.com/v1", "Gizmo", "a", spec={name: value for name, (_, value) in FIELDS.items()}
)
CUSTOM = [
    ("spec.mode", GONE, True),
    ("spec.mode", None, True),
    ("spec.mode", "c", False),
    ("spec.nested", GONE, True),
    ("spec.size", GONE, False),
    ("spec.size", None, False),
    ("spec.size", 9, False),
    ("spec.name", None, True),
    ("spec.maybe", None, True),
    ("spec.unknown", None, False),
    ("spec.match.prefix", "a", False),
    ("spec.match", {}, True),
    ("spec.open.inner.more", 1, True),
    ("spec.open.inner.a", 1, False),
    ("spec.ports.1.protocol", "TCP", False),
    ("spec.tags", ["a", "a"], False),
    ("spec.template.kind", GONE, False),
    ("spec.template.metadata.lables", {}, False),
    ("spec.closed.more", 1, False),
    ("metadata.name", "too-long", False),
    ("apiVersion", "schemas.example.com/v2", False),
]


@pytest.fixture(scope="module")
def gizmos(server):
    server.apply(GIZMOS)
    until(lambda: not dry_run(server, GIZMO))
    definition = Definition(manifest_of(GIZMOS))
    return lambda manifest: definition.violations(manifest, judges_content=True)


def test_custom_resources_get_the_servers_verdict(server, gizmos):
    manifests = [
        (manifest_of(edited(GIZMO, path, value)), path, accepted) for path, value, accepted in CUSTOM
    ]
    verdicts = [(path, accepted, refusal(server, each), gizmos(each)) for each, path, accepted in manifests]
    assert not [each for each in verdicts if not (each[1] == (not each[2]) == (not each[3]))]


def test_edits_of_a_custom_resource_get_the_servers_verdict(server, gizmos):
    verdicts = [(edit, refusal(server, each), gizmos(each)) for each, edit in mutants(GIZMO, 700, seed=2)]
    assert not [(edit, found) for edit, said, found in verdicts if found and not said]
    # The server has code of its own for the names and labels of an embedded resource.
    missed = [(edit, said) for edit, said, found in verdicts if said and not found]
    assert not [each for each in missed if each[0][0][1:2] not in (("template",), ("closed",))]


@pytest.fixture(scope="module")
def servers_version(server):
    about = server.request("GET", "/version")
    return next(each for each in versions() if each.name == f"{about['major']}.{about['minor']}")


def sample(schema):
    """Returns the least value that has every required field."""
    if schema.get("enum"):
        return schema["enum"][-1]
    if schema.get("type") == "object":
        return {name: sample(schema["properties"][name]) for name in schema.get("required", ())}
    if schema.get("type") == "array":
        return [sample(schema["items"])]
    texts = {"date-time": "2030-01-31T12:00:00Z", "byte": "YQ=="}
    return {"boolean": True, "string": texts.get(schema.get("format"), "a")}.get(schema.get("type"), 1)


def places_of_definitions(server, version):
    """Yields each definition that an applied object can hold, with the least such object and the path to it."""
    names = {id(version.structural(name)): name for name in version.definitions}
    queue = deque()
    for (api_version, kind), name in version.kinds.items():
        namespace = None if (group_of(api_version), kind) in CLUSTER_SCOPED else "default"
        obj = sample(version.structural(name)) | o.manifest(api_version, kind, "a", namespace)
        if not kind.endswith("List") and dry_run(server, obj)[:3] not in ("404", "405"):
            queue.append((version.structural(name), obj, ()))
    while queue:
        schema, obj, at = queue.popleft()
        if "items" in schema:
            queue.appendleft((schema["items"], obj, (*at, 0)))
        elif name := names.pop(id(schema), None):
            yield name, obj, at
            for key, below in schema.get("properties", {}).items():
                if at or key not in ("status", "metadata"):
                    queue.append((below, edited(obj, (*at, key), sample(below)), (*at, key)))


def causes(server, obj):
    said = dry_run(server, obj)
    status = json.loads(said[said.index("{") :]) if said else {"message": ""}
    listed = status.get("details", {}).get("causes") or [status]
    return {f"{cause.get('field')} {cause['message']}".lower() for cause in listed}


def test_the_server_misses_every_field_that_is_required_offline(server, servers_version):
    checked = 0
    unconfirmed = {}
    for name, obj, at in places_of_definitions(server, servers_version):
        required = servers_version.structural(name).get("required", ())
        before = causes(server, obj) if required else set()
        for field in set(required) - {"metadata"}:
            checked += 1
            after = causes(server, edited(obj, (*at, field), GONE))
            # An empty map and an absent one get the same refusal, which is about a field inside it.
            inside = ".".join(map(str, (*at, field, ""))).lower()
            is_confirmed = any(field.lower() in cause for cause in after - before)
            if not (is_confirmed or any(cause.startswith(inside) for cause in after)):
                unconfirmed.setdefault(name.rpartition(".")[2], []).append(field)
    assert checked > 100
    assert not unconfirmed, json.dumps(
        {name: " ".join(fields) for name, fields in sorted(unconfirmed.items())}
    )


def test_the_choices_are_the_servers(server):
    paths = [
        "api/v1",
        *(f"apis/{group}/v1" for group in ("apps", "batch", "networking.k8s.io", "storage.k8s.io")),
    ]
    schemas = {
        name.rpartition(".")[2]: schema
        for path in paths
        for name, schema in server.request("GET", f"/openapi/v3/{path}")["components"]["schemas"].items()
    }
    for name, fields in corrections.CHOICES.items():
        for field, choices in fields.items():
            node = schemas[name]["properties"][field]
            assert sorted(node.get("items", node)["enum"]) == sorted(choices.split()), (name, field)
