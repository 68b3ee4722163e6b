import pytest

from reconciler.api.config import Cluster
from reconciler.api.errors import InputErrors
from reconciler.api.placement import Federated, Placement
from reconciler.placement.federation import FederationError, NotFederated, overridden, selects, unwrap
from tests.support.documents import cases, parsed, resource


def federated(kind="ConfigMap", name="mail", **spec):
    metadata = {"name": name} | ({} if kind == "Queue" else {"namespace": "shop"})
    return parsed(
        Federated,
        {
            "apiVersion": "types.kubefed.io/v1beta1",
            "kind": f"Federated{kind}",
            "metadata": metadata,
            "spec": spec,
        },
    )


@cases("placement.yaml", "kubefed")
def test_kubefeds_cases(case):
    """That an unready cluster is left untouched is shown by the failover scenario."""
    given, expected = case["input"], case["expect"]
    if "error" in expected:
        with pytest.raises(InputErrors, match="matchExpressions"):
            federated(placement=given["placement"])
        return
    obj = federated(
        "Queue", **{key: given[key] for key in ("placement", "template", "overrides") if key in given}
    )
    namespace = (
        None if given.get("namespacePlacement") is None else parsed(Placement, given["namespacePlacement"])
    )
    confined = "shop" if given.get("limitedScope") else ""
    clusters = [
        resource(Cluster, name, labels=labels, namespace=confined)
        for name, labels in given["clusters"].items()
    ]

    selected = [
        c.name
        for c in clusters
        if selects(obj.spec.placement, namespace, c, namespaced="namespaced" in given)
    ]

    assert selected == expected["selected"]
    assert [c.name for c in clusters if c.name not in selected] == expected["unselected"]
    for name, wanted in expected.get("rendered", {}).items():
        assert overridden(obj, name) == wanted


def test_a_missing_federated_namespace_is_an_error_rather_than_a_deselection():
    objects = [federated(placement={"clusterSelector": {}})]
    with pytest.raises(NotFederated, match="shop has no FederatedNamespace"):
        list(unwrap(objects, resource(Cluster, "ams"), set()))
    [obj] = unwrap(objects, resource(Cluster, "ams", namespace="shop"), set())
    assert obj == {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "mail", "namespace": "shop"}}


@pytest.mark.parametrize(
    "change",
    [
        {"path": "/metadata", "value": {"name": "other"}},
        {"path": "/metadata/namespace", "value": "kube-system"},
        {"path": "/kind", "value": "Secret"},
        {"path": "/data/absent", "value": "x"},
        {"path": "/data/key/deeper", "op": "add", "value": "x"},
        {"path": "/absent/0", "op": "remove"},
    ],
)
def test_a_bad_override_fails_on_its_cluster_alone_and_quotes_nothing(change):
    obj = federated(
        template={"data": {"key": "hunter2"}},
        overrides=[{"clusterName": "ams", "clusterOverrides": [change]}],
    )
    with pytest.raises(FederationError) as raised:
        overridden(obj, "ams")
    assert "hunter2" not in str(raised.value)
    assert overridden(obj, "bog")["data"] == {"key": "hunter2"}


@pytest.mark.parametrize(
    "spec", [{"placment": {}}, {"overrides": [{"clusterName": "a"}, {"clusterName": "a"}]}]
)
def test_a_mistake_in_the_wrapper_is_refused(spec):
    with pytest.raises(InputErrors):
        federated(**spec)
