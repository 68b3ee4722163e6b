"""The `Patch` pseudo-resource: a JSON Patch on an object that we do not own."""

import time

import jsonpatch
import jsonpointer

from reconciler.converge.health import HEALTHY
from reconciler.converge.item import Item, Request, content
from reconciler.converge.link import Link
from reconciler.converge.scope import Blocked, RepoScope
from reconciler.kube.client import JSON_PATCH
from reconciler.model.annotations import asks_to_be_kept
from reconciler.model.data import Object, digest
from reconciler.plan.succession import ONCE
from reconciler.telemetry import metrics

_MANAGER = "reconciler-patch"


def operations(item: Item, live: Object | None) -> list[Object]:
    found: list[Object] = item.body(live)["patch"].get("ops") or []
    return found


def deletes(ops: list[Object]) -> bool:
    return any(op.get("path") == "/metadata/deletionTimestamp" and op.get("value") for op in ops)


def patched(live: Object, ops: list[Object]) -> Object:
    """An operation that fails makes the whole patch do nothing, so that a `test` can guard it."""
    try:
        result: Object = jsonpatch.apply_patch(live, ops)
    except (jsonpatch.JsonPatchException, jsonpointer.JsonPointerException, TypeError):
        return live  # Their messages print the object.
    return result if isinstance(result.get("metadata"), dict) else live


async def converge(repo: RepoScope, item: Item, path: str) -> None:
    live = await _link(repo, item).client.get(path)
    ops = operations(item, live)
    if live and deletes(ops):
        guards = [op for op in ops if op["op"] == "test"]
        if not guards or patched(live, guards) is not live:
            await _delete(repo, item, path, live)
    elif live and not item.manifest.policy.disable_updates:
        live = await _edit(repo, item, path, live, ops)
    repo.cluster.observe(item, live)
    if not item.manifest.policy.readiness:
        item.health = HEALTHY
    item.checked_at = time.monotonic()


async def _edit(repo: RepoScope, item: Item, path: str, live: Object, ops: list[Object]) -> Object:
    once = patched(live, ops)
    if content(once) == content(live):
        return live
    # An edit that never settles, such as appending to a list, is made once for each object.
    entry, endless = repo.ledger.entries[item.bundle], content(patched(once, ops)) != content(once)
    note = {f"{ONCE}{item.key.id}#{item.manifest.digest[:12]}": digest(live["metadata"]["uid"])}
    if endless and note.items() <= entry.notes.items():
        return live
    guard = {
        "op": "replace",
        "path": "/metadata/resourceVersion",
        "value": live["metadata"]["resourceVersion"],
    }
    send = _link(repo, item).client.send
    query = {"fieldManager": _MANAGER}
    # The server may store a value in another spelling, such as 500m for 0.5.
    trial = await send("PATCH", path, [*ops, guard], query=query | {"dryRun": "All"}, content_type=JSON_PATCH)
    if content(trial) == content(live):
        return live
    written = await send("PATCH", path, [*ops, guard], query=query, content_type=JSON_PATCH)
    metrics.APPLIES.labels("patched").inc()
    if endless:
        await repo.note(item.bundle, entry, note)
    return written


async def _delete(repo: RepoScope, item: Item, path: str, live: Object) -> None:
    uid = live["metadata"]["uid"]
    if "deletionTimestamp" in live["metadata"]:
        return
    if asks_to_be_kept(live["metadata"]) or repo.cluster.wanted(item.key):
        raise Blocked(
            "a Patch asks to delete it, but it is declared in Git or asks to be kept; remove the Patch"
        )
    if (item.key, uid) not in repo.approved:
        request = Request(action="delete", key=item.key, reason="a Patch asks to delete it", uid=uid)
        raise Blocked(request.reason, request=request)
    await _link(repo, item).delete(path, live)
    repo.approved.discard((item.key, uid))
    metrics.PRUNES.labels("deleted").inc()


def _link(repo: RepoScope, item: Item) -> Link:
    return repo.cluster.link.acting_as(item.settings.service_account)
