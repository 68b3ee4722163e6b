"""kubectl's own strategic merge is the judge."""

import json
import subprocess

import pytest

from reconciler.render.strategic import merge
from tests.support.objects import config_map, deployment, manifest, service, service_account


def named(*names, **fields):
    return [{"name": name, **fields} for name in names]


def pod(**spec):
    return {"spec": {"template": {"spec": spec}}}


def app(**fields):
    return pod(containers=named("app", **fields))


WORKLOAD = deployment(
    "web",
    container={
        "env": named(*"abcd", value="0"),
        "args": ["x"],
        "ports": [{"containerPort": 80}],
        "volumeMounts": named("v", mountPath="/v"),
    },
)
WORKLOAD["metadata"]["finalizers"] = ["a/a", "b/b"]
WORKLOAD["spec"]["strategy"] = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1}}
WORKLOAD["spec"]["template"]["spec"] |= {
    "volumes": named("v", emptyDir={}),
    "tolerations": [{"key": "a"}],
    "imagePullSecrets": named("a"),
    "hostAliases": [{"ip": "10.0.0.1"}],
    "topologySpreadConstraints": [{"topologyKey": "a", "maxSkew": 1}],
}
NETWORK = manifest("networking.k8s.io/v1", "NetworkPolicy", "a", spec={"ingress": [{"ports": [{"port": 1}]}]})
HOOKS = manifest(
    "admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration", "a", webhooks=named("a", "b")
)
CASES = [
    (WORKLOAD, app(env=named("new", "c", value="1"), args=["y"], image=None)),
    (WORKLOAD, app(env=named("d", "e", "b", value="1"))),
    (WORKLOAD, app(env=[{"name": "b", "$patch": "delete"}])),
    (WORKLOAD, app(env=[{"$patch": "replace"}, {"name": "z"}])),
    (WORKLOAD, app(env=named("c", value="1"), **{"$setElementOrder/env": named(*"dcba")})),
    (WORKLOAD, app(ports=[{"containerPort": 81}], volumeMounts=named("v", mountPath="/w"), env=[])),
    (WORKLOAD, pod(containers=named("sidecar"), tolerations=[{"key": "b"}], imagePullSecrets=named("b"))),
    (WORKLOAD, pod(hostAliases=[{"ip": "10.0.0.2"}], topologySpreadConstraints=[{"topologyKey": "b"}])),
    (WORKLOAD, pod(volumes=named("v", secret={"secretName": "s"}, **{"$retainKeys": ["name", "secret"]}))),
    (WORKLOAD, {"spec": {"strategy": {"$patch": "replace", "type": "Recreate"}}}),
    (WORKLOAD, {"spec": {"strategy": {"$patch": "delete"}}}),
    (WORKLOAD, {"metadata": {"finalizers": ["c/c"], "$deleteFromPrimitiveList/finalizers": ["a/a"]}}),
    (service("a"), {"spec": {"ports": [{"port": 80, "name": "web"}, {"port": 443}]}}),
    (
        service_account("a") | {"secrets": named("a"), "imagePullSecrets": named("a")},
        {"secrets": named("b"), "imagePullSecrets": named("b")},
    ),
    (NETWORK, {"spec": {"ingress": [{"ports": [{"port": 2}]}]}}),
    (HOOKS, {"webhooks": named("b", timeoutSeconds=3)}),
    (config_map("a", env="1"), {"data": {"env": None, "secrets": "2"}}),
]


@pytest.mark.parametrize(("base", "patch"), CASES)
def test_built_in_kinds_merge_as_in_kubectl(tools, base, patch):
    command = ["kubectl", "patch", "--local", "-f", "-", "-o", "json", "-p", json.dumps(patch)]
    done = subprocess.run(command, input=json.dumps(base), capture_output=True, text=True, check=True)
    assert merge(base, patch) == json.loads(done.stdout)


def test_a_custom_resource_has_its_lists_replaced():
    base = manifest("gateway.networking.k8s.io/v1", "Thing", "a", spec={"containers": named("a"), "x": 1})
    assert merge(base, {"spec": {"containers": named("b"), "x": None}})["spec"] == {"containers": named("b")}


def test_an_item_without_its_merge_key_is_refused():
    with pytest.raises(ValueError, match="containers needs its name"):
        merge(WORKLOAD, pod(containers=[{"image": "x"}]))
