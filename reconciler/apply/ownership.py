"""Edits to `managedFields`, which make sure that a field that leaves Git really goes.

An apply removes only the fields that nobody else owns. So we take over the fields of whatever made an object,
and those of a hand edit that Git has come to set. Managers that set a field to the same value share it, and
`managedFields` records that, so nothing has to be remembered between commits.

Entries may also name an API version to which the object cannot be converted. On each write the server converts
the object to the version of every entry. That fails once a CRD has lost the version, or if the object has a
field that the version lacks. An apply then gives 500. Any other write succeeds, but the server discards the
entries that were sent, and some releases discard all of them. Entries are left alone while conversion works,
because a webhook may give a field another path in each version.
"""

import logging
import re

from reconciler.api.data import Object, dig
from reconciler.apply.body import undeclared_pull_policies
from reconciler.apply.objects import TrackedObject
from reconciler.kube import fields
from reconciler.kube.cluster import ClusterClient
from reconciler.kube.errors import ApiError

log = logging.getLogger(__name__)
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
# Any other manager may be a controller that still needs the field. A browser's requests count as "Mozilla".
_INTERACTIVE_TOOLS = {"kubectl", "oc", "k9s", "curl", "Mozilla"}

_SCHEMA_MISMATCH = re.compile(r"field not declared in schema|\.[^ ]+: expected \w+")
_CANNOT_CONVERT = re.compile(r"to an invalid group/version|conversion webhook for")


def predecessors(live: Object, manager: str, *, taking_over: bool) -> list[Object]:
    """Returns the entries of `managedFields` whose fields are to become ours.

    Once an object is ours, what someone adds with `kubectl apply` is theirs to keep. Only our own
    non-apply writes are inherited then.
    """

    def inherited(name: str) -> bool:
        earlier = name in _DECLARATIVE or name in _IMPERATIVE or name.startswith(fields.OUR_MANAGERS)
        return name == manager or (taking_over and earlier)

    return [entry for entry in fields.others(live, manager) if inherited(entry.get("manager", ""))]


async def inherit(
    kube: ClusterClient, path: str, live: Object, former_managers: list[Object], manager: str, body: Object
) -> Object:
    """Makes the former managers' fields ours, so that the next apply removes those that Git does not set."""
    entries = fields.entries(live)
    remaining = [e for e in entries if e not in former_managers and not fields.is_ours(e, manager)]
    taken = [fields.owned_by(live, manager)]
    for entry in former_managers:
        part, withheld = divide(entry, body)
        taken.append(part)
        if withheld:
            remaining.append(entry | {"fieldsV1": withheld})
    if dig(live, "metadata", "annotations", LAST_APPLIED) is not None:
        taken.append(fields.at(("f:metadata", "f:annotations", f"f:{LAST_APPLIED}")))
    ours = {
        "manager": manager,
        "operation": "Apply",
        "apiVersion": live["apiVersion"],
        "fieldsType": "FieldsV1",
        "fieldsV1": fields.union(taken),
    }
    return await set_entries(kube, path, live, [ours, *remaining], manager)


async def take_shared_fields(kube: ClusterClient, path: str, live: Object, manager: str) -> Object:
    """Makes us the only owner of the fields that a first apply has left shared with other managers.

    Whoever had set the values that Git sets would otherwise keep them for ever.
    """
    ours = fields.owned_by(live, manager)
    entries = []
    others = [e for e in fields.others(live, manager) if not e["manager"].startswith(fields.OUR_MANAGERS)]
    for entry in fields.entries(live):
        if entry not in others:
            entries.append(entry)
        elif rest := fields.difference(fields.of(entry), fields.intersection(fields.of(entry), ours)):
            entries.append(entry | {"fieldsV1": rest})
    if entries == fields.entries(live):
        return live
    return await set_entries(kube, path, live, entries, manager)


def divide(entry: Object, body: Object) -> tuple[Object, Object]:
    """Returns the entry's fields that become ours, and those that stay its manager's."""
    owned = fields.of(entry)
    staying: list[tuple[str, ...]] = [*_NEVER_INHERITED, *undeclared_pull_policies(body)]
    bindings = _BINDINGS.get(body["kind"], ())
    staying += [("f:spec", f"f:{name}") for name in bindings if dig(body, "spec", name) is None]
    if entry.get("manager") in _IMPERATIVE:
        for path in _KEYED_BY_HAND:
            steps = tuple(f"f:{step}" for step in path)
            declared = {f"f:{key}" for key in (*(dig(body, *path) or ()), LAST_APPLIED)}
            staying += [(*steps, key) for key in dig(owned, *steps) or () if key not in declared]
    parts = [fields.at(path, below) for path in staying if (below := dig(owned, *path)) is not None]
    withheld = fields.union(parts)
    return fields.difference(owned, withheld, containers=False), withheld


def shares_with_hand_edit(live: Object, manager: str) -> bool:
    """Returns whether a hand edit shares a field with the manager."""
    ours = fields.owned_by(live, manager)
    return any(fields.intersection(fields.of(entry), ours) for entry in _edits(live))


def committed_hand_edits(tracked: TrackedObject, body: Object, live: Object) -> Object:
    """Returns the set of fields that a hand edit shares with us because Git has set them.

    We also apply values that we only copy from the cluster, such as ignored ones. Those stay shared.
    """
    ours = fields.owned_by(live, tracked.identity.manager)
    shared = fields.union(fields.intersection(fields.of(entry), ours) for entry in _edits(live))
    if tracked.git_changed_ignored_fields(live):
        return {}  # The last apply may have copied values for an ignore rule that has since gone.
    if not shared or not tracked.reads_live:
        return shared
    return fields.where_equal(shared, tracked.manifest.parse(), body)


def without_hand_edits(entries: list[Object], taken: Object) -> list[Object]:
    """Returns the entries of `managedFields`, with the fields of `taken` removed from those of hand edits."""
    remaining = []
    for entry in entries:
        shared = fields.intersection(fields.of(entry), taken) if _is_by_hand(entry) else {}
        if not shared:
            remaining.append(entry)
        elif rest := fields.difference(fields.of(entry), shared):
            remaining.append(entry | {"fieldsV1": rest})
    return remaining


async def take_committed_hand_edits(
    kube: ClusterClient, path: str, tracked: TrackedObject, body: Object, live: Object
) -> Object:
    """Makes us the only owner of the hand-edited fields that Git has come to set.

    It changes no value, and sends nothing unless a field is shared.
    """
    taken = committed_hand_edits(tracked, body, live)
    if not taken:
        return live
    entries = without_hand_edits(fields.entries(live), taken)
    return await set_entries(kube, path, live, entries, tracked.identity.manager)


def _edits(live: Object) -> list[Object]:
    return [entry for entry in fields.entries(live) if _is_by_hand(entry)]


def _is_by_hand(entry: Object) -> bool:
    name = entry.get("manager", "")
    interactive = name in _INTERACTIVE_TOOLS or name.startswith("kubectl-")
    return interactive and entry.get("subresource") != "status"


def is_conversion_failure(error: ApiError) -> bool:
    """Returns whether an apply may have failed on the API version of a `managedFields` entry."""
    faulty_manifest = error.message.startswith("failed to create typed")
    if error.status != 500 or faulty_manifest:
        return False
    return bool(_SCHEMA_MISMATCH.search(error.message) or _CANNOT_CONVERT.search(error.message))


async def migrate_versions(kube: ClusterClient, path: str, manager: str, error: ApiError) -> bool:
    """Moves the entries that caused `error` to the object's version. Returns whether to apply again."""
    if not is_conversion_failure(error):
        return False
    live = await kube.client.get(path)
    if live is None:
        return False
    failing = await failing_versions(kube, live, error)
    if not failing:
        return False
    entries = with_version(fields.entries(live), failing, live["apiVersion"])
    await set_entries(kube, path, live, entries, manager)
    log.info("moved the managedFields of %s from %s", path, ", ".join(sorted(failing)))
    return True


async def failing_versions(kube: ClusterClient, live: Object, error: ApiError) -> set[str]:
    """Returns the versions in the object's entries that explain `error`.

    A version that is still served is not blamed for a failed webhook, because the webhook may come back.
    """
    if not is_conversion_failure(error):
        return set()
    versions = _other_versions(fields.entries(live), live["apiVersion"])
    if not versions or _SCHEMA_MISMATCH.search(error.message):
        return versions
    await kube.discovery.refresh()
    return {version for version in versions if (version, live["kind"]) not in kube.mapper.served}


async def set_entries(
    kube: ClusterClient, path: str, live: Object, entries: list[Object], manager: str
) -> Object:
    """Replaces `managedFields`. Entries keep their versions only if a dry run shows that the server takes them."""

    async def send(value: list[Object], *, dry_run: bool) -> Object:
        edit = {"op": "add", "path": "/metadata/managedFields", "value": value}
        return await kube.patch(path, live, [edit], manager, dry_run=dry_run)

    if versions := _other_versions(entries, live["apiVersion"]):
        trial = await send(entries, dry_run=True)
        if fields.entries(trial) in ([], fields.entries(live)):
            entries = with_version(entries, versions, live["apiVersion"])
    return await send(entries, dry_run=False)


def with_version(entries: list[Object], versions: set[str], target: str) -> list[Object]:
    """Returns the entries with `target` in place of `versions`. Every manager keeps all of its fields.

    A manager has one Update entry for each version that it wrote. The server would keep only one of those
    that come to share a version, so they are joined.
    """
    joined: dict[tuple[object, ...], Object] = {}
    for entry in sorted(entries, key=lambda entry: entry.get("time") or ""):
        version = target if entry["apiVersion"] in versions else entry["apiVersion"]
        identity = (entry.get("manager"), entry["operation"], entry.get("subresource"), version)
        owned = fields.union([fields.of(joined.get(identity, {})), fields.of(entry)])
        joined[identity] = entry | {"apiVersion": version, "fieldsV1": owned}
    return list(joined.values())


def _other_versions(entries: list[Object], current: str) -> set[str]:
    return {entry["apiVersion"] for entry in entries} - {current}
