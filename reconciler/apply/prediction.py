"""What `writer.update` would leave of an object, from dry runs alone.

An update may first edit `managedFields`, and a dry run of the apply cannot see that edit. The fields that
would then go are removed here, and a dry run of the result lets the server check it and fill in defaults.
"""

from reconciler.api.data import Object, clone
from reconciler.apply import exclusion, ownership, writer
from reconciler.apply.objects import TrackedObject
from reconciler.kube import fields
from reconciler.kube.cluster import ClusterClient
from reconciler.kube.errors import ApiError


async def predict(
    kube: ClusterClient, path: str, tracked: TrackedObject, body: Object, live: Object
) -> Object:
    """Returns the object as the update would leave it, or raises the error that would refuse the update."""
    manager = tracked.identity.manager
    taken, kept = _handover(tracked, body, live)
    try:
        result = await writer.apply(kube, path, tracked, body, dry_run=True)
    except ApiError as error:
        may_be_exclusion = writer.may_be_exclusion(tracked, error)
        if not (may_be_exclusion or await ownership.failing_versions(kube, live, error)):
            raise
        result = estimate(tracked, body, live)
    else:
        if not taken:
            return result
        _drop_undeclared(result, taken, kept, body)

    try:
        edit = {"op": "replace", "path": "", "value": result}
        return await kube.patch(path, live, [edit], manager, dry_run=True)
    except ApiError as error:
        if not writer.may_be_exclusion(tracked, error):
            raise
        refused = result | {"metadata": live["metadata"]}
        resolved = await exclusion.resolve(kube, path, refused, body, manager, error, dry_run=True)
        return resolved | {"metadata": result["metadata"]}


def estimate(tracked: TrackedObject, body: Object, live: Object) -> Object:
    """Returns what the update would leave if the server accepted it, without asking the server."""
    taken, kept = _handover(tracked, body, live)
    result: Object = clone(live)
    _drop_undeclared(
        result, fields.union([taken, fields.owned_by(live, tracked.identity.manager)]), kept, body
    )
    return exclusion.merged(result, body)


def _handover(tracked: TrackedObject, body: Object, live: Object) -> tuple[Object, Object]:
    """Returns the fields that the update would take from other managers, and those that they would keep."""
    former_managers = writer.former_managers(tracked, body, live)
    committed = ownership.committed_hand_edits(tracked, body, live)
    taken = [committed]
    kept = []
    for former in former_managers:
        part, withheld = ownership.divide(former, body)
        taken.append(part)
        kept.append(withheld)
    remaining = [e for e in fields.entries(live) if e not in former_managers]
    for entry in ownership.without_hand_edits(remaining, committed):
        if not fields.is_ours(entry, tracked.identity.manager):
            kept.append(fields.of(entry))
    return fields.union(taken), fields.union(kept)


def _drop_undeclared(obj: Object, owned: Object, kept: Object, body: Object) -> None:
    fields.drop(obj, owned, fields.union([kept, fields.present_in(owned, body)]))
