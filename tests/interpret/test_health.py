"""Health of the built-in kinds, of the shipped library, and of kinds with no rule."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.interpret.interpreters import Interpreters
from tests.interpret.documents import condition, having, kiln, thing

H, P, D, S = "Healthy", "Progressing", "Degraded", "Suspended"
SEEN = {"observedGeneration": 2}
DONE = SEEN | {"replicas": 3, "updatedReplicas": 3, "readyReplicas": 3, "availableReplicas": 3}
THREE = {"replicas": 3}
ON_DELETE = {"updateStrategy": {"type": "OnDelete"}}
PARTITION = {"updateStrategy": {"rollingUpdate": {"partition": 2}}}
SCHEDULED = SEEN | {"desiredNumberScheduled": 2, "numberAvailable": 2}
ADDRESS = {"loadBalancer": {"ingress": [{"hostname": "a.example"}]}}
ROUTE = {"parentRefs": [{"name": "a"}]}


def because(text, reason):
    return having(condition(text, reason=reason))


def accepted(*names, generation=2):
    return {"parents": [having(*(condition(name, observedGeneration=generation) for name in names))]}


CASES = {
    "apps/v1 Deployment": [
        (THREE, DONE, H),
        (THREE, None, P),
        ({"replicas": 0}, None, P),
        ({"replicas": 0}, SEEN, H),
        ({}, SEEN, P),
        (THREE, DONE | {"observedGeneration": 1}, P),
        (THREE, DONE | {"replicas": 4}, P),
        (THREE, DONE | {"availableReplicas": 2}, P),
        (THREE, DONE | because("Progressing=False", "ProgressDeadlineExceeded"), D),
        (THREE | {"paused": True}, DONE, H),
        (THREE | {"paused": True}, DONE | {"updatedReplicas": 0}, S),
    ],
    "apps/v1 StatefulSet": [
        (THREE, DONE, H),
        (THREE, DONE | {"updatedReplicas": 1}, P),
        (THREE | PARTITION, DONE | {"updatedReplicas": 1}, H),
        (THREE | ON_DELETE, DONE | {"updatedReplicas": 0}, H),
        (THREE | ON_DELETE, DONE | {"availableReplicas": 0}, P),
    ],
    "apps/v1 DaemonSet": [
        ({}, {"desiredNumberScheduled": 0}, P),
        ({}, SCHEDULED, P),
        ({}, SCHEDULED | {"updatedNumberScheduled": 2}, H),
        (ON_DELETE, SCHEDULED, H),
    ],
    "apps/v1 ReplicaSet": [(THREE, DONE, H), (THREE, DONE | having("ReplicaFailure"), D)],
    "batch/v1 Job": [
        ({}, {"active": 1, "startTime": "2024-01-01T00:00:00Z"}, P),
        ({}, having("Complete"), H),
        ({}, having("Failed"), D),
        ({"suspend": True}, {}, S),
    ],
    "batch/v1 CronJob": [({"suspend": True}, None, H)],
    "v1 ConfigMap": [(None, None, H)],
    "v1 Pod": [
        ({}, {"phase": "Failed"}, D),
        ({}, {"phase": "Succeeded"}, H),
        ({}, {"phase": "Running"}, P),
        ({}, having("Ready", phase="Running"), H),
        ({}, {"containerStatuses": [{"state": {"waiting": {"reason": "CrashLoopBackOff"}}}]}, D),
    ],
    "v1 Service": [({}, None, H), ({"type": "LoadBalancer"}, {}, P), ({"type": "LoadBalancer"}, ADDRESS, H)],
    "networking.k8s.io/v1 Ingress": [({}, {}, P), ({}, ADDRESS, H)],
    "v1 PersistentVolumeClaim": [
        ({}, {"phase": "Pending"}, P),
        ({}, {"phase": "Bound"}, H),
        ({}, {"phase": "Lost"}, D),
    ],
    "policy/v1 PodDisruptionBudget": [
        ({}, {"desiredHealthy": 2, "currentHealthy": 1, "expectedPods": 2}, P),
        ({}, {"desiredHealthy": 2, "currentHealthy": 0, "expectedPods": 0}, H),
    ],
    "apiextensions.k8s.io/v1 CustomResourceDefinition": [
        ({}, None, P),
        ({}, having("Established"), H),
        ({}, having("NamesAccepted=False"), D),
    ],
    "pottery.example/v1 Kiln": [
        ({}, None, H),
        ({}, having("Ready"), H),
        ({}, having("Ready=Unknown"), P),
        ({}, having("Ready", observedGeneration=1), P),
        ({}, having(condition("Ready", observedGeneration=1)), P),
        ({}, having("Ready", condition("Noted", observedGeneration=1)), H),
        ({}, having("Ready", "Reconciling"), P),
        ({}, having("Stalled"), D),
        ({}, having("Available=False"), P),
        ({}, having("Failed"), D),
    ],
    "cert-manager.io/v1 Certificate": [
        ({}, None, P),
        ({}, having("Ready"), H),
        ({}, having(condition("Ready", observedGeneration=1)), P),
        ({}, because("Ready=False", "DoesNotExist"), P),
        ({}, because("Ready=False", "RequestChanged"), P),
        ({}, because("Ready=False", "Expired"), D),
        ({}, having("Ready=False", "Issuing=False"), D),
    ],
    "cert-manager.io/v1 ClusterIssuer": [({}, having("Ready"), H), ({}, having("Ready=False"), D)],
    "gateway.networking.k8s.io/v1 Gateway": [
        ({}, having("Accepted"), P),
        ({}, having("Accepted", "Programmed"), H),
        ({}, having("Programmed", listeners=[because("ResolvedRefs=False", "InvalidCertificateRef")]), D),
    ],
    "gateway.networking.k8s.io/v1 GatewayClass": [
        ({}, having("Accepted"), H),
        ({}, having("Accepted=False"), D),
    ],
    "gateway.networking.k8s.io/v1 HTTPRoute": [
        (ROUTE, None, P),
        ({}, None, H),
        (ROUTE, accepted("Accepted"), H),
        (ROUTE, accepted("Accepted", generation=1), P),
        (ROUTE, accepted("Accepted", "ResolvedRefs=False"), D),
        ({"parentRefs": [{"name": "a"}, {"name": "b"}]}, accepted("Accepted"), P),
    ],
    "argoproj.io/v1alpha1 Rollout": [
        ({}, {"phase": "Healthy", "observedGeneration": "2"}, H),
        ({}, {"phase": "Healthy", "observedGeneration": "1"}, P),
        ({}, {"phase": "Paused"}, S),
        ({}, {"phase": "Degraded"}, D),
    ],
    "monitoring.coreos.com/v1 Prometheus": [
        ({}, having("Available"), H),
        ({}, having("Available=Degraded"), P),
        ({}, having("Available", "Reconciled=False"), D),
    ],
    "monitoring.coreos.com/v1 ServiceMonitor": [({}, None, H)],
    "external-secrets.io/v1beta1 ClusterExternalSecret": [
        ({}, having("Ready", "PartiallyReady"), D),
        ({}, having("NotReady", "Ready"), H),
        ({}, having(), P),
    ],
    "external-secrets.io/v1 ExternalSecret": [
        ({}, None, P),
        ({}, having("Ready"), H),
        ({}, having("Ready=False"), D),
    ],
    "s3.aws.upbound.io/v1beta1 Bucket": [
        ({"forProvider": {}}, None, P),
        ({"forProvider": {}}, having("Ready", "Synced"), H),
        ({"forProvider": {}}, having("Ready", "Synced=False"), D),
    ],
    "apiextensions.crossplane.io/v1 Composition": [({}, None, H)],
    "pkg.crossplane.io/v1 Provider": [({}, None, P), ({}, having("Installed", "Healthy"), H)],
    "cluster.x-k8s.io/v1beta2 Cluster": [
        ({}, having("Available", phase="Provisioned"), H),
        ({}, having("Available=False", phase="Provisioned"), P),
        ({}, {"phase": "Failed"}, D),
    ],
    "controlplane.cluster.x-k8s.io/v1beta2 KubeadmControlPlane": [
        (THREE, DONE, H),
        (THREE, DONE | {"upToDateReplicas": 1}, P),
        (THREE, DONE | {"unavailableReplicas": 1}, P),
        (THREE, DONE | having("RollingOut"), P),
    ],
    "postgresql.cnpg.io/v1 Cluster": [
        ({}, {"phase": "Cluster in healthy state"}, H),
        ({}, {"phase": "Setting up primary"}, P),
        ({}, {"phase": "Failing over"}, P),
        ({}, {"phase": "Invalid cluster definition"}, D),
        ({}, {"phase": "Cluster is unrecoverable and needs manual intervention"}, D),
    ],
    "kafka.strimzi.io/v1beta2 Kafka": [
        ({}, having("Ready"), H),
        ({}, because("NotReady", "Creating"), P),
        ({}, because("NotReady", "TimeoutException"), D),
    ],
    "keda.sh/v1alpha1 ScaledObject": [
        ({}, having("Ready", "Active=False"), H),
        ({}, having("Ready", "Paused"), S),
    ],
    "helm.toolkit.fluxcd.io/v2 HelmRelease": [
        ({}, because("Ready", "UpgradeSucceeded"), H),
        ({}, because("Ready=False", "DependencyNotReady"), P),
        ({}, because("Ready=False", "UpgradeFailed"), D),
        ({"suspend": True}, because("Ready", "UpgradeSucceeded") | {"observedGeneration": 1}, S),
    ],
    "source.toolkit.fluxcd.io/v1 HelmRepository": [({"type": "oci"}, None, H), ({}, None, P)],
    "apps.kruise.io/v1beta1 StatefulSet": [(THREE | PARTITION, DONE | {"updatedReplicas": 1}, H)],
    "apps.kruise.io/v1beta1 DaemonSet": [
        (
            {"updateStrategy": {"rollingUpdate": {"partition": "50%"}}},
            SCHEDULED | {"updatedNumberScheduled": 1},
            H,
        )
    ],
    "flink.apache.org/v1beta1 FlinkDeployment": [
        ({"job": {}}, {"jobStatus": {"state": "FAILED"}}, D),
        ({}, {"lifecycleState": "STABLE"}, H),
    ],
}

SHIPPED = Interpreters()


@pytest.mark.parametrize(
    ("name", "spec", "status", "expected"), [(name, *case) for name, cases in CASES.items() for case in cases]
)
def test_health(name, spec, status, expected):
    health = SHIPPED.health(thing(*name.split(), spec, status, generation=2))
    assert health.status == expected, health


@pytest.mark.parametrize("name", CASES)
def test_nothing_is_healthy_while_it_is_deleted(name):
    for spec, status, _ in CASES[name]:
        obj = thing(*name.split(), spec, status, generation=2, deletionTimestamp="2024-01-01T00:00:00Z")
        assert SHIPPED.health(obj) == (P, "it is being deleted")


def test_the_message_says_what_is_missing():
    assert (
        SHIPPED.health(thing("apps/v1", "Deployment", THREE, DONE | {"availableReplicas": 1})).message
        == "1/3 available"
    )
    assert (
        SHIPPED.health(kiln({}, having(condition("Ready=False", message="too cold")))).message == "too cold"
    )


@pytest.mark.parametrize(
    ("policy", "status", "is_hinted"),
    [
        (
            "OrderedReady",
            {"updatedReplicas": 2, "currentReplicas": 2, "updateRevision": "a"},
            True,
        ),  # A revert.
        ("OrderedReady", {"currentReplicas": 2, "updateRevision": "c"}, True),  # A fix.
        ("OrderedReady", {"updatedReplicas": 1, "currentReplicas": 2, "updateRevision": "b"}, False),
        ("Parallel", {"currentReplicas": 2, "updateRevision": "c"}, False),
    ],
)
def test_a_stateful_set_with_a_pod_of_an_abandoned_revision_names_the_remedy(policy, status, is_hinted):
    status = {"observedGeneration": 1, "replicas": 3, "readyReplicas": 2, "currentRevision": "a"} | status
    health = SHIPPED.health(thing("apps/v1", "StatefulSet", THREE | {"podManagementPolicy": policy}, status))
    assert (health.status, "delete it" in health.message) == (P, is_hinted)


fields = st.sampled_from(
    ["conditions", "replicas", "observedGeneration", "phase", "type", "status", "message"]
)
junk = st.recursive(
    st.sampled_from([None, True, 2, "Ready", "True", "Failed"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(fields, inner, max_size=4),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(list(CASES)), junk, junk)
def test_health_never_raises(name, spec, status):
    health = SHIPPED.health(thing(*name.split(), spec, status, generation=2))
    assert health.status in (H, P, D, S, "Unknown")
    assert isinstance(health.message, str)
