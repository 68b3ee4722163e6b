"""The `Patch` pseudo-resource: a JSON Patch on an object that we do not own."""

import asyncio
import time

import jsonpatch
import jsonpointer

from reconciler.api import limits
from reconciler.api.annotations import asks_to_be_kept
from reconciler.api.data import Object, clone, dig, digest, encode
from reconciler.converge.applying.desired import overridden_body
from reconciler.converge.health import HEALTHY
from reconciler.converge.item import Item, Request, content
from reconciler.converge.link import Link, refuse_own
from reconciler.converge.scope import Blocked, Refused, RepoScope
from reconciler.plan.succession import ONCE
from reconciler.runtime import metrics

MANAGER = "reconciler-patch"
_LOOKS = 9  # After 1, 2, 4 and up to 256 seconds. The full check does the rest.


async def operations(item: Item, live: Object | None) -> list[Object]:
    found: list[Object] = (await overridden_body(item, live))["patch"].get("ops") or []
    return found


def deletes(ops: list[Object]) -> bool:
    return any(op.get("path") == "/metadata/deletionTimestamp" and op.get("value") for op in ops)


def guards_pass(live: Object, ops: list[Object]) -> bool:
    return patched(live, [op for op in ops if op["op"] == "test"]) is not live


def patched(live: Object, ops: list[Object]) -> Object:
    """An operation that fails makes the whole patch do nothing, so that a `test` can guard it."""
    result: Object = clone(live)
    try:
        for op in clone(ops):
            result = jsonpatch.apply_patch(result, [op], in_place=True)
            if op["op"] == "copy" and len(encode(result)) > limits.OBJECT_BYTES:  # Each may double it.
                raise Refused("the Patch makes it larger than Kubernetes accepts; copy less")
    except (
        jsonpatch.JsonPatchException,
        jsonpointer.JsonPointerException,
        TypeError,
        ValueError,
        LookupError,
    ):
        return live  # Their messages print the object.
    return result if isinstance(dig(result, "metadata"), dict) else live


async def converge(repo: RepoScope, item: Item, path: str) -> None:
    live = await _link(repo, item).client.get(path)
    refuse_own(live)
    ops = await operations(item, live)
    if live and deletes(ops):
        if guards_pass(live, ops):
            await _delete(repo, item, path, live)
    elif live:
        live = await _edit(repo, item, path, live, ops)
    repo.cluster.observe(item, live)
    if not item.manifest.policy.readiness:
        item.health = HEALTHY
    item.checked_at = time.monotonic()
    item.absences = 0 if live or deletes(ops) else item.absences + 1
    if 0 < item.absences <= _LOOKS:
        # No watch shows the target, and it often comes moments later, like a namespace's default account.
        asyncio.get_running_loop().call_later(2 ** (item.absences - 1), _look_again, repo, item)


def _look_again(repo: RepoScope, item: Item) -> None:
    item.forget()
    repo.wake(item.bundle)


async def preview(repo: RepoScope, item: Item, path: str, live: Object, ops: list[Object]) -> Object:
    """The object as the Patch would leave it."""
    if item.manifest.policy.disable_updates or content(patched(live, ops)) == content(live):
        return live
    if (note := _once_note(item, live, ops)) and note.items() <= repo.ledger.entries[
        item.bundle
    ].notes.items():
        return live
    # The server may store a value in another spelling, such as 500m for 0.5.
    return await _link(repo, item).patch(path, live, ops, MANAGER, dry_run=True)


def _once_note(item: Item, live: Object, ops: list[Object]) -> dict[str, str]:
    """An edit that never settles, such as appending to a list, is made once for each object."""
    once = patched(live, ops)
    if content(patched(once, ops)) == content(once):
        return {}
    return {f"{ONCE}{item.key.id}#{item.manifest.digest[:12]}": digest(live["metadata"]["uid"])}


async def _edit(repo: RepoScope, item: Item, path: str, live: Object, ops: list[Object]) -> Object:
    entry = repo.ledger.entries[item.bundle]
    if content(await preview(repo, item, path, live, ops)) == content(live):
        return live
    written = await _link(repo, item).patch(path, live, ops, MANAGER)
    metrics.APPLIES.labels("patched").inc()
    await repo.note(item.bundle, entry, _once_note(item, live, ops))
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
