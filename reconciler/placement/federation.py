"""Unwraps KubeFed's `Federated<Kind>` objects for one cluster."""

from collections.abc import Iterator, Mapping, Sequence, Set

import jsonpatch
from jsonpointer import JsonPointerException

from reconciler.api.config import Cluster
from reconciler.api.data import Object, clone, dig
from reconciler.api.errors import ReconcilerError
from reconciler.api.placement import FEDERATED_NAMESPACE, FEDERATED_PREFIX, Federated, Placement
from reconciler.api.secrecy import HIDDEN, is_name

# A template usually leaves out its API version, which KubeFed took from a FederatedTypeConfig.
_KINDS = {
    "v1": "ConfigMap LimitRange Namespace PersistentVolume PersistentVolumeClaim Pod ResourceQuota Secret "
    "Service ServiceAccount",
    "apiextensions.k8s.io/v1": "CustomResourceDefinition",
    "apps/v1": "DaemonSet Deployment ReplicaSet StatefulSet",
    "autoscaling/v2": "HorizontalPodAutoscaler",
    "batch/v1": "CronJob Job",
    "networking.k8s.io/v1": "Ingress IngressClass NetworkPolicy",
    "policy/v1": "PodDisruptionBudget",
    "rbac.authorization.k8s.io/v1": "ClusterRole ClusterRoleBinding Role RoleBinding",
    "scheduling.k8s.io/v1": "PriorityClass",
    "storage.k8s.io/v1": "StorageClass",
}
_API_VERSIONS = {kind: version for version, kinds in _KINDS.items() for kind in kinds.split()}
_LIVE_REPLICAS = '[{"path": "self.spec.replicas", "valueExpression": "self.spec.replicas"}]'


class FederationError(ReconcilerError):
    def __init__(self, federated: Federated, problem: str) -> None:
        super().__init__(f"{federated.kind} {federated.metadata['name']}: {problem}")


class NotFederated(ReconcilerError):
    """A namespace has no FederatedNamespace. This fails the bundle, where KubeFed would delete every copy."""


def selects(own: Placement, namespace: Placement | None, cluster: Cluster, *, namespaced: bool) -> bool:
    """Returns whether the cluster is selected by an object's own placement and by that of its namespace.

    The namespace may lack a placement only on a cluster that is confined to a namespace.
    """
    name = cluster.name
    labels = cluster.metadata.labels
    if namespaced and not (namespace.selects(name, labels) if namespace else cluster.spec.namespace):
        return False
    return own.selects(name, labels)


def unwrap(
    objects: Sequence[Federated],
    cluster: Cluster,
    cluster_scoped: Set[str],
    elsewhere: Mapping[str, Placement] = {},
) -> Iterator[Object]:
    """Yields the objects that the cluster gets. `elsewhere` has the FederatedNamespaces of other bundles."""
    namespaces = {
        **elsewhere,
        **{e.metadata["name"]: e.spec.placement for e in objects if e.kind == FEDERATED_NAMESPACE},
    }
    for each in objects:
        kind = each.kind.removeprefix(FEDERATED_PREFIX)
        namespace = each.metadata.get("namespace", "")
        namespaced = kind not in cluster_scoped
        if namespaced and namespace not in namespaces and not cluster.spec.namespace:
            remedy = "add one, with `clusterSelector: {}` to allow every cluster"
            raise NotFederated(f"namespace {namespace} has no {FEDERATED_NAMESPACE}; {remedy}")
        if kind == "Namespace" and cluster.spec.namespace:
            continue
        if selects(each.spec.placement, namespaces.get(namespace), cluster, namespaced=namespaced):
            yield overridden(each, cluster.name)


def overridden(federated: Federated, cluster: str) -> Object:
    """Returns the object's template, with the overrides for the named cluster applied."""
    obj = template(federated)
    identity = _identity(obj)
    overrides = (each for each in federated.spec.overrides if each.cluster_name == cluster)
    changes = [change for override in overrides for change in override.cluster_overrides]
    for change in changes:
        try:
            obj = jsonpatch.apply_patch(obj, [change.model_dump()], in_place=True)
        except (jsonpatch.JsonPatchException, JsonPointerException, TypeError):  # They quote the object.
            place = change.path if is_name(change.path) else HIDDEN
            problem = f"the template has no place {place} to {change.op}; correct the override"
            raise FederationError(federated, problem) from None
    if _identity(obj) != identity or not isinstance(obj.get("apiVersion"), str):
        raise FederationError(federated, "an override changes the kind, name or namespace; remove it")
    if federated.spec.retain_replicas and all(change.path != "/spec/replicas" for change in changes):
        _annotate(obj["metadata"], "overrides", _LIVE_REPLICAS)
    return obj


def template(federated: Federated) -> Object:
    obj: Object = clone(federated.spec.template)
    kind = federated.kind.removeprefix(FEDERATED_PREFIX)
    metadata = obj.get("metadata") or {}
    api_version = obj.get("apiVersion") or _API_VERSIONS.get(kind)
    if not isinstance(api_version, str):
        raise FederationError(
            federated, f"the API version of {kind} is not known; set spec.template.apiVersion"
        )
    if not isinstance(metadata, dict):
        raise FederationError(federated, "spec.template.metadata should be a map of keys; correct it")
    metadata |= {key: federated.metadata[key] for key in ("name", "namespace") if key in federated.metadata}
    if dig(federated.metadata, "annotations", "kubefed.io/orphan") == "true":
        _annotate(metadata, "deletion-strategy", "orphan")
    return obj | {"apiVersion": api_version, "kind": kind, "metadata": metadata}


def _annotate(metadata: Object, name: str, value: str) -> None:
    """Adds one of our annotations, unless the template sets it itself."""
    own = metadata.get("annotations")
    metadata["annotations"] = {f"reconciler.gitops/{name}": value} | (own if isinstance(own, dict) else {})


def _identity(obj: Object) -> object:
    return obj.get("kind"), *(dig(obj, "metadata", key) for key in ("name", "namespace", "generateName"))
