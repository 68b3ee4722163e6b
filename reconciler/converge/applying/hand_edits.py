"""Takes over the fields of a hand edit that Git has come to set, so that they go when they leave Git.

Managers that set a field to the same value share it, and an apply removes only what nobody else owns.
`managedFields` itself records the sharing, so nothing has to be remembered between the commits.
"""

from reconciler.api.data import Object
from reconciler.converge import fields
from reconciler.converge.applying import versions
from reconciler.converge.item import Item
from reconciler.converge.link import Link

# Any other manager may be a controller that still needs the field. A browser's requests count as "Mozilla".
_INTERACTIVE_TOOLS = {"kubectl", "oc", "k9s", "curl", "Mozilla"}


def any_shared(live: Object, manager: str) -> bool:
    """Whether a hand edit shares a field with the manager."""
    ours = fields.owned_by(live, manager)
    return any(fields.intersection(fields.of(entry), ours) for entry in _edits(live))


def committed(item: Item, body: Object, live: Object) -> Object:
    """The set of fields that a hand edit shares with us because Git has set them.

    We also apply values that we only copy from the cluster, such as ignored ones. Those stay shared.
    """
    ours = fields.owned_by(live, item.identity.manager)
    shared = fields.union(fields.intersection(fields.of(entry), ours) for entry in _edits(live))
    if item.git_changed_ignored_fields(live):
        return {}  # The last apply may have copied values for an ignore rule that has since gone.
    if not shared or not item.reads_live:
        return shared
    return fields.where_equal(shared, item.manifest.parse(), body)


def without(entries: list[Object], taken: Object) -> list[Object]:
    """The entries of `managedFields`, once hand edits no longer own the fields of `taken`."""
    remaining = []
    for entry in entries:
        shared = fields.intersection(fields.of(entry), taken) if _is_by_hand(entry) else {}
        if not shared:
            remaining.append(entry)
        elif rest := fields.difference(fields.of(entry), shared):
            remaining.append(entry | {"fieldsV1": rest})
    return remaining


async def take_committed(link: Link, path: str, item: Item, body: Object, live: Object) -> Object:
    """Changes no value, and sends nothing unless a field is shared."""
    taken = committed(item, body, live)
    if not taken:
        return live
    entries = without(fields.entries(live), taken)
    return await versions.set_entries(link, path, live, entries, item.identity.manager)


def _edits(live: Object) -> list[Object]:
    return [entry for entry in fields.entries(live) if _is_by_hand(entry)]


def _is_by_hand(entry: Object) -> bool:
    name = entry.get("manager", "")
    interactive = name in _INTERACTIVE_TOOLS or name.startswith("kubectl-")
    return interactive and entry.get("subresource") != "status"
