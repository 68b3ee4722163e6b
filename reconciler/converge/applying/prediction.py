"""What `writer.update` would leave of an object, from dry runs alone.

An update may first edit `managedFields`, and a dry run of the apply cannot see that edit. The fields that
would then go are removed here, and a dry run of the result lets the server check it and fill in defaults.
"""

from reconciler.api.data import Object, clone
from reconciler.converge import fields
from reconciler.converge.applying import adoption, exclusion, hand_edits, versions, writer
from reconciler.converge.item import Item
from reconciler.converge.link import Link
from reconciler.kube.errors import ApiError


async def predict(link: Link, path: str, item: Item, body: Object, live: Object) -> Object:
    """Raises what the update would be refused with."""
    manager = item.identity.manager
    taken, kept = _handover(item, body, live)
    try:
        result = await writer.apply(link, path, item, body, dry_run=True)
    except ApiError as error:
        if not (writer.may_be_exclusion(item, error) or await versions.failing_versions(link, live, error)):
            raise
        result = clone(live)
        _drop_undeclared(result, fields.union([taken, fields.owned_by(live, manager)]), kept, body)
        result = exclusion.merged(result, body)
    else:
        if not taken:
            return result
        _drop_undeclared(result, taken, kept, body)

    try:
        edit = {"op": "replace", "path": "", "value": result}
        return await link.patch(path, live, [edit], manager, dry_run=True)
    except ApiError as error:
        if not writer.may_be_exclusion(item, error):
            raise
        refused = result | {"metadata": live["metadata"]}
        resolved = await exclusion.resolve(link, path, refused, body, manager, error, dry_run=True)
        return resolved | {"metadata": result["metadata"]}


def _handover(item: Item, body: Object, live: Object) -> tuple[Object, Object]:
    """The fields that the update would take from other managers, and those that they would keep."""
    donors = writer.donors(item, body, live)
    committed = hand_edits.committed(item, body, live)
    taken = [committed]
    kept = []
    for donor in donors:
        gift, withheld = adoption.divide(donor, body)
        taken.append(gift)
        kept.append(withheld)
    remaining = [e for e in fields.entries(live) if e not in donors]
    for entry in hand_edits.without(remaining, committed):
        if not fields.is_ours(entry, item.identity.manager):
            kept.append(fields.of(entry))
    return fields.union(taken), fields.union(kept)


def _drop_undeclared(obj: Object, owned: Object, kept: Object, body: Object) -> None:
    fields.drop(obj, owned, fields.union([kept, fields.present_in(owned, body)]))
