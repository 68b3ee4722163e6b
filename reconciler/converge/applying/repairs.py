"""Keeping account of repairs, and slowing them down in a fight."""

import time
from itertools import islice

from reconciler.api.data import Object
from reconciler.api.secrecy import shown_path
from reconciler.converge import fields
from reconciler.converge.item import OTHER_WRITER, Item, View
from reconciler.converge.scope import Blocked, ClusterScope
from reconciler.runtime import metrics

_FIELDS_NAMED = 20


def yield_to_a_fight(item: Item) -> None:
    if (until := item.next_repair_at()) > time.monotonic():
        item.drift = f"{item.rival} keeps changing it, so repairs have slowed down"
        remedy = "remove the field from Git, or list it in diff.comparePatches"
        if item.rival == OTHER_WRITER:
            remedy = "stop one of the two, or deploy the object through only one Cluster"
        raise Blocked(f"{item.drift}; {remedy}", until=until)


def record(cluster: ClusterScope, item: Item, drifted: View | None, repaired: Object) -> None:
    """`drifted` is None for an object that had been deleted."""
    item.count_repair()
    metrics.DRIFT_REPAIRS.inc()
    paths: tuple[str, ...] = ()
    if drifted and drifted.still_owned is not None:
        owned = fields.owned_by(repaired, item.identity.manager)
        regained = fields.regained(owned, drifted.still_owned, with_keys=not item.settings.sensitive)
        paths = tuple(islice(regained, _FIELDS_NAMED))
        if item.manifest.secret:
            paths = tuple(shown_path(path, repaired) for path in paths)
    cluster.record_drift(item, (drifted.rival or "someone") if drifted else "", paths)
