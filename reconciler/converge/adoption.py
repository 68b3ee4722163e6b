"""Taking over an object that something else made: who still claims it, and inheriting its fields."""

from reconciler.converge import fields
from reconciler.converge.link import Link
from reconciler.kube.client import JSON_PATCH, METADATA
from reconciler.kube.errors import ApiError
from reconciler.model.annotations import BUNDLE_MARK, REPO_LABEL
from reconciler.model.data import Object, clone, dig
from reconciler.model.kinds import Key

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"

# These applied whole manifests, so a field that they own and Git lacks has been removed from it.
_DECLARATIVE = {
    "kubectl", "kubectl-client-side-apply", "helm", "fleetagent", "fleet-agent", "kustomize-controller",
    "helm-controller", "argocd-controller", "argocd-application-controller",
}  # fmt: skip
# These may have been given data by hand that was never in any file.
_IMPERATIVE = {"kubectl-create", "kubectl-replace", "kubectl-expose", "kubectl-run", "before-first-apply"}
_FLUX_OWNERS = {"kustomize.toolkit.fluxcd.io": "Kustomization", "helm.toolkit.fluxcd.io": "HelmRelease"}
_NEVER_INHERITED = ("f:finalizers", "f:ownerReferences")


async def claimant(live: Object, link: Link, repo: str) -> str | None:
    """Who would fight over the object or delete it, and what to do about them."""
    metadata = live["metadata"]
    labels, annotations = metadata.get("labels") or {}, metadata.get("annotations") or {}
    if (owner := labels.get(REPO_LABEL)) == repo or (
        owner is None and fields.owned_by(live, fields.OUR_MANAGERS + repo)
    ):
        return None
    for reference in metadata.get("ownerReferences") or []:
        if reference.get("controller"):
            return f"it is controlled by {reference['kind']} {reference['name']}; remove one of the two"
    if owner:
        bundle = annotations.get(BUNDLE_MARK, "unknown")
        return f"it belongs to bundle {bundle} of repository {owner}; remove it from one of the two"
    for group, kind in _FLUX_OWNERS.items():
        key = Key(group, kind, labels.get(f"{group}/namespace", ""), labels.get(f"{group}/name", ""))
        if key.name and await _may_exist(key, link):
            return f"it is managed by Flux's {key}; suspend that, and delete it only while suspended"
    if tracking := annotations.get("argocd.argoproj.io/tracking-id") or _argo_instance(live, labels):
        application = tracking.partition(":")[0]
        return f"it is managed by Argo CD's application {application}; delete that with --cascade=false"
    release = (
        annotations.get("meta.helm.sh/release-namespace", ""),
        annotations.get("meta.helm.sh/release-name", ""),
    )
    if release[1] and await link.has_helm_release(*release) is not False:
        if set_id := annotations.get("objectset.rio.cattle.io/id"):
            return f"it is managed by Fleet ({set_id}); stop the Fleet agent"
        return f"it belongs to the Helm release {'/'.join(release)}; never run `helm uninstall` on that"
    return None


def _argo_instance(live: Object, labels: Object) -> str | None:
    """Before version 3, Argo CD tracked by a label that many charts also set."""
    by_argo = any(entry.get("manager", "").startswith("argocd") for entry in fields.entries(live))
    label: str | None = labels.get("app.kubernetes.io/instance") if by_argo else None
    return labels.get("argocd.argoproj.io/instance") or label


async def _may_exist(key: Key, link: Link) -> bool:
    resource = link.catalog.preferred.get(key.type)
    try:
        return (
            resource is not None and await link.client.get(resource.path_of(key), accept=METADATA) is not None
        )
    except ApiError:
        return True


def predecessors(live: Object, manager: str, *, taking_over: bool) -> list[Object]:
    """The entries of `managedFields` to make ours.

    Once an object is ours, what someone adds with `kubectl apply` is theirs to keep. Only our own
    non-apply writes are inherited then.
    """

    def inherited(name: str) -> bool:
        earlier = name in _DECLARATIVE or name in _IMPERATIVE or name.startswith(fields.OUR_MANAGERS)
        return name == manager or (taking_over and earlier)

    return [
        e
        for e in fields.others(live, manager)
        if not e.get("subresource") and inherited(e.get("manager", ""))
    ]


async def inherit(
    link: Link, path: str, live: Object, donors: list[Object], manager: str, body: Object
) -> Object:
    """Makes the donors' fields ours, so that the next apply removes those that Git does not set."""
    remaining = [e for e in fields.entries(live) if e not in donors and not fields.is_ours(e, manager)]
    gifts = [fields.owned_by(live, manager)]
    for donor in donors:
        gift, withheld = _divide(donor, body)
        gifts.append(gift)
        if withheld:
            remaining.append(donor | {"fieldsV1": withheld})
    if dig(live, "metadata", "annotations", LAST_APPLIED) is not None:
        gifts.append({"f:metadata": {"f:annotations": {f"f:{LAST_APPLIED}": {}}}})
    ours = {
        "manager": manager,
        "operation": "Apply",
        "apiVersion": live["apiVersion"],
        "fieldsType": "FieldsV1",
        "fieldsV1": fields.union(gifts),
    }
    patch = [
        {"op": "replace", "path": "/metadata/resourceVersion", "value": live["metadata"]["resourceVersion"]},
        {"op": "add", "path": "/metadata/managedFields", "value": [ours, *remaining]},
    ]
    return await link.client.send(
        "PATCH", path, patch, query={"fieldManager": manager}, content_type=JSON_PATCH
    )


def _divide(donor: Object, body: Object) -> tuple[Object, Object]:
    """The donor's fields that become ours, and those that stay its own."""
    gift: Object = clone(donor.get("fieldsV1") or {})
    staying = [("f:status",), *(("f:metadata", name) for name in _NEVER_INHERITED)]
    if donor.get("manager") in _IMPERATIVE:
        for path in (("data",), ("binaryData",), ("metadata", "labels"), ("metadata", "annotations")):
            steps = tuple(f"f:{step}" for step in path)
            declared = {f"f:{key}" for key in (*(dig(body, *path) or ()), LAST_APPLIED)}
            staying += [(*steps, key) for key in dig(gift, *steps) or () if key not in declared]
    withheld: list[Object] = []
    for *parents, last in staying:
        if last in (parent := dig(gift, *parents) or {}):
            part = {last: parent.pop(last)}
            for depth in range(len(parents), 0, -1):
                part = {parents[depth - 1]: part}
                if dig(gift, *parents[:depth]) == {}:  # An empty set would claim the map itself.
                    del dig(gift, *parents[: depth - 1])[parents[depth - 1]]
            withheld.append(part)
    return gift, fields.union(withheld)
