"""One target in depth: its objects, their health, and how they differ."""

import asyncio
from collections.abc import Iterable, Iterator

from reconciler.api.config import Ref
from reconciler.api.data import Object
from reconciler.api.diff import unified
from reconciler.api.errors import ReconcilerError
from reconciler.api.kinds import Key
from reconciler.api.ledger import Entry
from reconciler.api.release import Release
from reconciler.converge.diff import differences
from reconciler.converge.item import Item
from reconciler.converge.tenant import Tenant
from reconciler.pipeline.delivery import Delivery
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.reports.survey import Survey

_MOST_LINES = 2000


async def describe_target(engine: Engine, survey: Survey, label: str, bundle: str, ref: Ref) -> Object:
    """`objects` is None if another process looks after the cluster."""
    member = engine.members.get(ref)
    clusters = [survey.of(member)] if member else [each for each in survey.elsewhere() if each.ref == ref]
    for cluster in clusters:
        for sheet in (sheet for sheet in cluster.sheets if sheet.label == label):
            for row in (row for row in sheet.rows if row.bundle == bundle):
                delivery = member.deliveries.get(label) if member else None
                objects = [_object(item) for item in items_of(delivery.tenant, bundle)] if delivery else []
                more = {"released": row.released, "objects": objects if member else None}
                return cluster.place(sheet) | row.described() | more
    raise ReconcilerError(f"bundle {bundle} is not on cluster {ref[1]}")


def items_of(tenant: Tenant, bundle: str) -> Iterator[Item]:
    entry = tenant.ledger.entries.get(bundle)
    for manifest in entry.release.manifests if entry and entry.release else ():
        yield tenant.index.item(bundle, manifest)


def _object(item: Item) -> Object:
    trouble = item.failure.message if item.failure else item.drift
    return item.key._asdict() | {"health": item.health.status, "message": trouble or item.health.message}


async def describe_diffs(engine: Engine, label: str, bundle: str, ref: Ref) -> Object:
    """What a waiting release would change, how the cluster differs from its release, and what that changed."""
    delivery = engine.members[ref].deliveries.get(label) if ref in engine.members else None
    if delivery is None:
        raise ReconcilerError(f"this process is not connected to cluster {ref[1]}")
    entry = delivery.tenant.ledger.entries.get(bundle) or Entry(release=None)
    staged = _staged(delivery, bundle)
    offline = engine.members[ref].offline
    live = [] if offline else [each for each in await differences(delivery.tenant) if each.bundle == bundle]

    def compare() -> Object:
        return {
            "next": list(_between(entry.release, staged)) if staged else [],
            "live": [_change(each.key, each.action, each.lines(), each.note) for each in live],
            "last": list(_between(entry.previous, entry.release)) if entry.previous else [],
        }

    return await asyncio.to_thread(compare) | ({"live": None} if offline else {})


def _staged(delivery: Delivery, bundle: str) -> Release | None:
    variant = delivery.wishes.variant(bundle)
    outcome = delivery.wishes.outcome(variant) if variant else None
    return outcome.release if isinstance(outcome, Entry) else None


def _between(before: Release | None, after: Release | None) -> Iterable[Object]:
    old, new = (
        {m.key: m for m in (*each.manifests, *each.hooks)} if each else {} for each in (before, after)
    )
    for key in sorted(old.keys() | new.keys()):
        was, will_be = old.get(key), new.get(key)
        if was and will_be and was.digest == will_be.digest:
            continue
        secret = any(manifest.secret for manifest in (was, will_be) if manifest)
        lines = unified(was.parse() if was else None, will_be.parse() if will_be else None, secret=secret)
        yield _change(key, "update" if was and will_be else "delete" if was else "create", lines)


def _change(key: Key, action: str, lines: list[str], note: str = "") -> Object:
    if len(lines) > _MOST_LINES:
        lines = [*lines[:_MOST_LINES], f" ... and {len(lines) - _MOST_LINES} more lines"]
    return key._asdict() | {"action": action, "note": note, "diff": "\n".join(lines)}
