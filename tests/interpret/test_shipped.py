"""The operations other than health, on built-in kinds, and what loading them costs."""

import subprocess
import sys

import pytest

from reconciler.api.yaml_reader import read_documents
from reconciler.interpret import declarative
from reconciler.interpret.interpreters import Interpreters
from reconciler.interpret.operations import InterpreterError
from reconciler.interpret.shipped import LIBRARY
from tests.interpret.documents import having, kiln, thing

SHIPPED = Interpreters()
RETAIN_REPLICAS = {"resourcetemplate.karmada.io/retain-replicas": "true"}


def items(*statuses):
    return [{"clusterName": f"c{n}", "applied": True, "status": each} for n, each in enumerate(statuses)]


def names(references):
    return [f"{each['kind']}/{each['name']}" for each in references]


@pytest.mark.parametrize("file", sorted(LIBRARY.glob("*.yaml")), ids=lambda file: file.stem)
def test_every_rule_of_the_library_compiles(file):
    for document in read_documents(file.read_bytes(), file.name):
        assert list(declarative.declared_rules(document))


def test_common_kinds_load_no_engine_and_only_their_own_files():
    script = """
import sys
from reconciler.interpret import interpreters
from reconciler.interpret import shipped
rules = interpreters.Interpreters()
for name in ("apps/v1 Deployment", "v1 Service", "v1 ConfigMap", "networking.k8s.io/v1 Ingress"):
    obj = dict(zip(("apiVersion", "kind"), name.split()))
    rules.health(obj), rules.retains(obj), rules.dependencies(obj), rules.status(obj)
    rules.summarise(obj, [])
    assert not rules.blocks(*name.split())
print(shipped._documents.cache_info().currsize, {"lupa", "cel_expr_python"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3 set()\n"


def test_a_pod_template_names_its_dependencies():
    pod = {
        "serviceAccountName": "runner",
        "imagePullSecrets": [{"name": "registry"}],
        "initContainers": [{"envFrom": [{"configMapRef": {"name": "flags"}}]}],
        "containers": [{"env": [{"value": "1"}, {"valueFrom": {"secretKeyRef": {"name": "key"}}}]}],
        "volumes": [
            {"projected": {"sources": [{"secret": {"name": "key"}}, {"configMap": {"name": "roots"}}]}},
            {"rbd": {"secretRef": {"name": "ceph"}}},
            {"persistentVolumeClaim": {"claimName": "shared"}},
            {"persistentVolumeClaim": {"claimName": "own"}},
            {"emptyDir": {}},
        ],
    }
    spec = {"template": {"spec": pod}, "volumeClaimTemplates": [{"metadata": {"name": "own"}}]}
    found = SHIPPED.dependencies(thing("apps/v1", "StatefulSet", spec))
    assert found[0] == {"apiVersion": "v1", "kind": "ConfigMap", "namespace": "shop", "name": "flags"}
    assert names(found[1:]) == [
        *("ConfigMap/roots", "PersistentVolumeClaim/shared"),
        *("Secret/ceph", "Secret/key", "Secret/registry", "ServiceAccount/runner"),
    ]
    ingress = thing("networking.k8s.io/v1", "Ingress", {"tls": [{"secretName": "site"}, {"hosts": ["a"]}]})
    assert names(SHIPPED.dependencies(ingress)) == ["Secret/site"]


def test_replicas_and_what_each_needs():
    pod = {
        "nodeSelector": {"disk": "ssd"},
        "overhead": {"cpu": "10m"},
        "initContainers": [{"resources": {"requests": {"cpu": 2}}}],
        "containers": [
            {"resources": {"requests": {"cpu": 0.5}, "limits": {"cpu": 4, "memory": "1G"}}},
            {"resources": {"limits": {"nvidia.com/gpu": 1, "ephemeral-storage": "0"}}},
        ],
    }
    deployment = thing("apps/v1", "Deployment", {"template": {"spec": pod}})
    assert SHIPPED.replicas(deployment) == (
        1,
        {
            "resourceRequest": {"cpu": "2010m", "memory": "1000000000", "nvidia.com/gpu": "1"},
            "nodeClaim": {"nodeSelector": {"disk": "ssd"}},
        },
    )
    assert SHIPPED.replicas(SHIPPED.revise(deployment, 0)).replicas == 0
    assert "replicas" not in deployment["spec"]
    assert SHIPPED.replicas(thing("batch/v1", "Job", {"parallelism": 5, "completions": 2})) == (2, None)
    assert SHIPPED.replicas(thing("batch/v1", "Job", {"parallelism": 5})) == (5, None)
    with pytest.raises(InterpreterError, match="not a number"):
        SHIPPED.replicas(thing("apps/v1", "Deployment", {"replicas": "many"}))


@pytest.mark.parametrize("replicas", range(12))
def test_ray_worker_groups_add_up(replicas):
    groups = [{"replicas": size} for size in (3, 3, 3, 0)]
    cluster = {"headGroupSpec": {"template": {"spec": {}}}, "workerGroupSpecs": groups}
    revised = SHIPPED.revise(thing("ray.io/v1", "RayService", {"rayClusterConfig": cluster}), replicas)
    sizes = [group["replicas"] for group in revised["spec"]["rayClusterConfig"]["workerGroupSpecs"]]
    assert SHIPPED.replicas(revised).replicas == max(replicas, 1)
    assert max(sizes[:3]) - min(sizes[:3]) <= 1
    assert sizes[3] == 0


@pytest.mark.parametrize(
    ("obj", "matters"),
    [
        (thing("apps/v1", "Deployment", {"replicas": 2}), False),
        (thing("apps/v1", "Deployment", {"replicas": 2}, labels=RETAIN_REPLICAS), True),
        (thing("apps/v1", "Deployment", {}, labels=RETAIN_REPLICAS), False),
        (thing("v1", "Service", {}), False),
        (thing("v1", "Service", {"clusterIP": ""}), True),
        (thing("v1", "Service", {"clusterIP": "None"}), False),
        (thing("v1", "ServiceAccount"), False),
        (thing("v1", "ServiceAccount") | {"imagePullSecrets": [{"name": "a"}]}, True),
        (thing("helm.toolkit.fluxcd.io/v2", "HelmRelease", {"suspend": False}), False),
        (thing("batch/v1", "Job", {"template": {"metadata": {"labels": {"a": "b"}}}}), False),
        (kiln({}), False),
    ],
)
def test_retention_never_overrules_git_unasked(obj, matters):
    assert SHIPPED.retains(obj) is matters


def test_retention_of_built_in_kinds():
    scaled = thing("apps/v1", "Deployment", {"replicas": 9})
    assert SHIPPED.retain(scaled | {"spec": {"replicas": 2}}, scaled)["spec"] == {"replicas": 2}
    labelled = thing("apps/v1", "Deployment", {"replicas": 2}, labels=RETAIN_REPLICAS)
    assert SHIPPED.retain(labelled, scaled)["spec"] == {"replicas": 9}

    account = thing("v1", "ServiceAccount") | {"secrets": [{"name": "b"}]}
    live = account | {"secrets": [{"name": "a"}, {"name": "b"}]}
    assert SHIPPED.retain(account, live) == account | {"secrets": [{"name": "b"}, {"name": "a"}]}

    pod = thing("v1", "Pod", {"containers": [{"name": "app"}, {"name": "new"}]})
    mounts = [{"name": "proxy", "volumeMounts": [1]}, {"name": "app", "volumeMounts": [2]}]
    assert SHIPPED.retain(pod, thing("v1", "Pod", {"containers": mounts, "nodeName": "n"}))["spec"] == {
        "containers": [{"name": "app", "volumeMounts": [2]}, {"name": "new"}],
        "nodeName": "n",
    }


@pytest.mark.parametrize(
    ("name", "statuses", "combined"),
    [
        ("v1 Pod", [{"phase": "Running"}, None], {"phase": "Pending"}),
        ("v1 PersistentVolumeClaim", [{"phase": "Bound"}, {"phase": "Lost"}], {"phase": "Lost"}),
        (
            "v1 Service",
            [
                {"loadBalancer": {"ingress": [entry]}}
                for entry in ({"ip": "b"}, {"hostname": "z"}, {"ip": "b"})
            ],
            {"loadBalancer": {"ingress": [{"hostname": "z"}, {"ip": "b"}]}},
        ),
        (
            "batch/v1 Job",
            [having("Complete", succeeded=1, completionTime="2"), {"active": 1, "startTime": "1"}],
            {"active": 1, "succeeded": 1, "failed": 0, "startTime": "1"},
        ),
        (
            "batch/v1 Job",
            [having("Complete", completionTime="2"), having("Complete", completionTime="3")],
            having("Complete", active=0, succeeded=0, failed=0, completionTime="3"),
        ),
        (
            "ray.io/v1 RayJob",
            [{"jobDeploymentStatus": word, "message": f"it is {word}"} for word in ("Waiting", "Failed")],
            {"jobDeploymentStatus": "Failed", "message": "it is Failed"},
        ),
        (
            "batch.volcano.sh/v1alpha1 Job",
            [
                {"runningDuration": "1h", "failed": 0, "state": {"phase": "Aborted", "reason": "by hand"}},
                {"runningDuration": "9m", "running": 2, "state": {"phase": "Running"}},
            ],
            {"runningDuration": "1h", "running": 2, "state": {"phase": "Aborted", "reason": "by hand"}},
        ),
    ],
)
def test_aggregation_of_shipped_kinds(name, statuses, combined):
    assert SHIPPED.aggregate(thing(*name.split()), items(*statuses))["status"] == combined


def test_one_object_across_the_fleet():
    manifest = thing("apps/v1", "Deployment", {"replicas": 3})
    ready = manifest | {"status": {"replicas": 3, "readyReplicas": 3, "availableReplicas": 3}}
    over_quota = manifest | {"status": {"unavailableReplicas": 3}}
    statuses = [SHIPPED.status(each) for each in [ready] * 19 + [over_quota]]
    assert SHIPPED.summarise(manifest, items(*statuses)) == "57/60 ready"
    assert (
        SHIPPED.summarise(thing("batch/v1", "Job"), items({"succeeded": 2}, {"active": 1}))
        == "1 active, 2 succeeded"
    )
    assert SHIPPED.summarise(thing("v1", "ConfigMap"), items(None)) == ""
    assert SHIPPED.summarise(manifest, items({"replicas": "three"})) == ""
