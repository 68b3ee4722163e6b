"""Who else would fight over a live object or delete it, and what to do about them."""

from reconciler.api.annotations import BUNDLE_MARK, REPO_LABEL
from reconciler.api.data import Object, dig
from reconciler.api.kinds import NAMESPACE, Key
from reconciler.api.ledger import Tombstone
from reconciler.converge import fields
from reconciler.converge.item import Item, Request
from reconciler.converge.link import Link
from reconciler.converge.scope import Blocked, RepoScope
from reconciler.kube.client import METADATA
from reconciler.kube.errors import ApiError

_FLUX_OWNERS = {"kustomize.toolkit.fluxcd.io": "Kustomization", "helm.toolkit.fluxcd.io": "HelmRelease"}
# (label or annotation, its value or None for any) -> tool
_OTHER_MARKS = {
    ("configmanagement.gke.io/managed", "enabled"): "Config Sync",
    ("addonmanager.kubernetes.io/mode", "Reconcile"): "the cluster's addon manager",
    ("kapp.k14s.io/identity", None): "kapp",
    ("objectset.rio.cattle.io/owner-gvk", None): "a Rancher or K3s controller",
}


async def require_handover(repo: RepoScope, item: Item, live: Object) -> None:
    """Raises Blocked while someone else claims the object. Git alone cannot take it from another repository."""
    uid = live["metadata"]["uid"]
    if item.key.type == NAMESPACE or (item.key, uid) in repo.approved:
        return
    if _is_given_up(repo, item.key, dig(live, "metadata", "labels", REPO_LABEL)):
        return
    opted_in = item.manifest.policy.adopt or item.settings.take_ownership
    if opted_in and dig(live, "metadata", "labels", REPO_LABEL) is None:
        return
    if claim := await claimant(live, repo.cluster.link, item.identity.label):
        request = Request(action="take over", key=item.key, reason=claim, uid=uid)
        raise Blocked(
            f"{claim}. To hand it over, run `reconciler approve` or `sync --approve`", request=request
        )


def _is_given_up(repo: RepoScope, key: Key, owner: str | None) -> bool:
    """Whether the object's owner is a repository of this process, which lets `repo` have it."""
    for other in repo.cluster.repos():
        if other is not repo and other.identity.label == owner:
            stone = other.tombstone(key)
            return stone is not None and gives_way(other, stone, repo)
    return False


def gives_way(owner: RepoScope, stone: Tombstone, heir: RepoScope) -> bool:
    """An object that is held goes unasked only to a repository that follows the same commits."""
    return stone.hold is None or heir in owner.siblings()


async def claimant(live: Object, link: Link, repo: str) -> str | None:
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
    return await _flux(marks, link) or _argo(live, marks) or await _helm(marks, link) or _another(marks)


async def _flux(marks: Object, link: Link) -> str | None:
    for group, kind in _FLUX_OWNERS.items():
        key = Key(group, kind, marks.get(f"{group}/namespace", ""), marks.get(f"{group}/name", ""))
        if key.name and await _may_exist(key, link):
            return f"it is managed by Flux's {key}; suspend that, and delete it only while suspended"
    return None


async def _may_exist(key: Key, link: Link) -> bool:
    """Where Flux is not installed, it may be deploying from another cluster."""
    resource = link.catalog.preferred.get(key.type)
    try:
        return resource is None or await link.client.get(resource.path_of(key), accept=METADATA) is not None
    except ApiError:
        return True


def _argo(live: Object, marks: Object) -> str | None:
    tracking = marks.get("argocd.argoproj.io/tracking-id") or marks.get("argocd.argoproj.io/instance")
    # Before version 3, Argo CD tracked by a label that many charts also set.
    if not tracking and any(entry.get("manager", "").startswith("argocd") for entry in fields.entries(live)):
        tracking = marks.get("app.kubernetes.io/instance")
    if not tracking:
        return None
    return f"it is managed by Argo CD's application {tracking.partition(':')[0]}; delete that with --cascade=false"


async def _helm(marks: Object, link: Link) -> str | None:
    """Fleet deploys through Helm. Once the release has gone, neither has a hold on the object."""
    namespace, name = (marks.get(f"meta.helm.sh/release-{part}", "") for part in ("namespace", "name"))
    if name and await link.has_helm_release(namespace, name) is False:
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
