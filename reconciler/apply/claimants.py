"""Finds the other tools and repositories that would fight over a live object or delete it."""

from reconciler.api.annotations import BUNDLE_MARK, REPO_LABEL
from reconciler.api.data import Object, dig
from reconciler.api.kinds import NAMESPACE, Key
from reconciler.apply.cache import ClusterCache
from reconciler.apply.index import ObjectIndex
from reconciler.apply.objects import ApprovalRequest, Blocked, TrackedObject
from reconciler.kube import fields
from reconciler.kube.client import METADATA
from reconciler.kube.cluster import ClusterClient
from reconciler.kube.errors import ApiError

_FLUX_OWNERS = {"kustomize.toolkit.fluxcd.io": "Kustomization", "helm.toolkit.fluxcd.io": "HelmRelease"}
# (label or annotation, its value or None for any) -> tool
_OTHER_MARKS = {
    ("configmanagement.gke.io/managed", "enabled"): "Config Sync",
    ("addonmanager.kubernetes.io/mode", "Reconcile"): "the cluster's addon manager",
    ("kapp.k14s.io/identity", None): "kapp",
    ("objectset.rio.cattle.io/owner-gvk", None): "a Rancher or K3s controller",
    ("olm.managed", "true"): "the Operator Lifecycle Manager",
    ("olm.operatorframework.io/owner-kind", None): "the Operator Lifecycle Manager",
}


async def require_handover(
    cache: ClusterCache, index: ObjectIndex, tracked: TrackedObject, live: Object
) -> None:
    """Raises Blocked while someone else claims the object. Git alone cannot take it from another repository."""
    uid = live["metadata"]["uid"]
    owner = dig(live, "metadata", "labels", REPO_LABEL)
    if tracked.key.type == NAMESPACE or (tracked.key, uid) in index.approved:
        return
    if owner in cache.indexes and cache.indexes[owner].records.gives_up(tracked.key, index.records):
        return
    if owner is None and (tracked.manifest.policy.adopt or tracked.settings.take_ownership):
        return
    if claim := await claimant(live, cache.kube, tracked.identity.label):
        request = ApprovalRequest(action="take over", key=tracked.key, reason=claim, uid=uid)
        message = f"{claim}. To hand it over, run `reconciler approve` or `sync --approve`"
        raise Blocked(message, request=request)


async def claimant(live: Object, kube: ClusterClient, repo: str) -> str | None:
    """Returns who else claims the object and how to end that claim, or None if nobody does."""
    metadata = live["metadata"]
    marks = (metadata.get("annotations") or {}) | (metadata.get("labels") or {})
    owner = (metadata.get("labels") or {}).get(REPO_LABEL)
    if owner == repo or (owner is None and fields.owned_by(live, fields.OUR_MANAGERS + repo)):
        return None
    for reference in metadata.get("ownerReferences") or []:
        if reference.get("controller"):
            return f"it is controlled by {reference['kind']} {reference['name']}; remove one of the two"
    if owner:
        bundle = marks.get(BUNDLE_MARK, "unknown")
        return f"it belongs to bundle {bundle} of repository {owner}; remove it from one of the two"
    return await _flux(marks, kube) or _argo(live, marks) or await _helm(marks, kube) or _another(marks)


async def _flux(marks: Object, kube: ClusterClient) -> str | None:
    for group, kind in _FLUX_OWNERS.items():
        key = Key(group, kind, marks.get(f"{group}/namespace", ""), marks.get(f"{group}/name", ""))
        if key.name and await _may_exist(key, kube):
            return f"it is managed by Flux's {key}; suspend that, and delete it only while suspended"
    return None


async def _may_exist(key: Key, kube: ClusterClient) -> bool:
    """Returns whether a Flux object may exist. Where Flux is not installed, it may deploy from elsewhere."""
    resource = kube.mapper.preferred.get(key.type)
    try:
        return resource is None or await kube.client.get(resource.path_of(key), accept=METADATA) is not None
    except ApiError:
        return True


def _argo(live: Object, marks: Object) -> str | None:
    tracking = marks.get("argocd.argoproj.io/tracking-id") or marks.get("argocd.argoproj.io/instance")
    # Before version 3, Argo CD tracked by a label that many charts also set.
    if not tracking and any(entry.get("manager", "").startswith("argocd") for entry in fields.entries(live)):
        tracking = marks.get("app.kubernetes.io/instance")
    if not tracking:
        return None
    application = tracking.partition(":")[0]
    return f"it is managed by Argo CD's application {application}; delete that with --cascade=false"


async def _helm(marks: Object, kube: ClusterClient) -> str | None:
    """Returns the claim of Helm, or of Fleet, which deploys through Helm. Both end with the Helm release."""
    namespace = marks.get("meta.helm.sh/release-namespace", "")
    name = marks.get("meta.helm.sh/release-name", "")
    if name and await kube.has_helm_release(namespace, name) is False:
        return None
    if set_id := marks.get("objectset.rio.cattle.io/id"):
        return f"it is managed by Fleet ({set_id}); stop the Fleet agent"
    if name:
        return f"it belongs to the Helm release {namespace}/{name}; never run `helm uninstall` on that"
    return None


def _another(marks: Object) -> str | None:
    for (key, value), tool in _OTHER_MARKS.items():
        if key in marks and value in (None, marks[key]):
            return f"it is managed by {tool}; make that let go of it without deleting it"
    return None
