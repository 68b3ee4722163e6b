"""Inheriting the fields of whatever made an object, so that one which leaves Git really goes."""

from reconciler.api.data import Object, dig
from reconciler.converge import fields
from reconciler.converge.applying import pod_specs, versions
from reconciler.converge.link import Link

LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
# The server gives this manager every field of an object that is applied while it has no `managedFields`.
UNTRACKED = "before-first-apply"

# These applied whole manifests, so a field that they own and Git lacks has been removed from it.
_DECLARATIVE = {
    "kubectl", "kubectl-client-side-apply", "helm", "fleetagent", "fleet-agent", "kustomize-controller",
    "helm-controller", "argocd-controller", "argocd-application-controller",
}  # fmt: skip
# These may have been given data by hand that was never in any file.
_IMPERATIVE = {"kubectl-create", "kubectl-replace", "kubectl-expose", "kubectl-run", UNTRACKED}
_KEYED_BY_HAND = (("data",), ("binaryData",), ("metadata", "labels"), ("metadata", "annotations"))
_NEVER_INHERITED = (
    ("f:status",),
    ("f:metadata", "f:finalizers"),
    ("f:metadata", "f:ownerReferences"),
)
_BINDINGS = {"PersistentVolumeClaim": ("volumeName", "storageClassName"), "PersistentVolume": ("claimRef",)}


def predecessors(live: Object, manager: str, *, taking_over: bool) -> list[Object]:
    """The entries of `managedFields` to make ours.

    Once an object is ours, what someone adds with `kubectl apply` is theirs to keep. Only our own
    non-apply writes are inherited then.
    """

    def inherited(name: str) -> bool:
        earlier = name in _DECLARATIVE or name in _IMPERATIVE or name.startswith(fields.OUR_MANAGERS)
        return name == manager or (taking_over and earlier)

    return [entry for entry in fields.others(live, manager) if inherited(entry.get("manager", ""))]


async def inherit(
    link: Link, path: str, live: Object, donors: list[Object], manager: str, body: Object
) -> Object:
    """Makes the donors' fields ours, so that the next apply removes those that Git does not set."""
    remaining = [e for e in fields.entries(live) if e not in donors and not fields.is_ours(e, manager)]
    gifts = [fields.owned_by(live, manager)]
    for donor in donors:
        gift, withheld = divide(donor, body)
        gifts.append(gift)
        if withheld:
            remaining.append(donor | {"fieldsV1": withheld})
    if dig(live, "metadata", "annotations", LAST_APPLIED) is not None:
        gifts.append(fields.at(("f:metadata", "f:annotations", f"f:{LAST_APPLIED}")))
    ours = {
        "manager": manager,
        "operation": "Apply",
        "apiVersion": live["apiVersion"],
        "fieldsType": "FieldsV1",
        "fieldsV1": fields.union(gifts),
    }
    return await versions.set_entries(link, path, live, [ours, *remaining], manager)


async def take_shared_fields(link: Link, path: str, live: Object, manager: str) -> Object:
    """After a first apply. Whoever had set the values that Git sets would otherwise keep them for ever."""
    ours, entries = fields.owned_by(live, manager), []
    rivals = [e for e in fields.others(live, manager) if not e["manager"].startswith(fields.OUR_MANAGERS)]
    for entry in fields.entries(live):
        if entry not in rivals:
            entries.append(entry)
        elif rest := fields.difference(fields.of(entry), fields.intersection(fields.of(entry), ours)):
            entries.append(entry | {"fieldsV1": rest})
    if entries == fields.entries(live):
        return live
    return await versions.set_entries(link, path, live, entries, manager)


def divide(donor: Object, body: Object) -> tuple[Object, Object]:
    """The donor's fields that become ours, and those that stay its own."""
    owned = fields.of(donor)
    staying: list[tuple[str, ...]] = [*_NEVER_INHERITED, *pod_specs.undeclared_pull_policies(body)]
    staying += [
        ("f:spec", f"f:{name}") for name in _BINDINGS.get(body["kind"], ()) if dig(body, "spec", name) is None
    ]
    for path in _KEYED_BY_HAND if donor.get("manager") in _IMPERATIVE else ():
        steps = tuple(f"f:{step}" for step in path)
        declared = {f"f:{key}" for key in (*(dig(body, *path) or ()), LAST_APPLIED)}
        staying += [(*steps, key) for key in dig(owned, *steps) or () if key not in declared]
    withheld = fields.union(
        fields.at(path, below) for path in staying if (below := dig(owned, *path)) is not None
    )
    return fields.difference(owned, withheld, containers=False), withheld
