"""Migrates `managedFields` entries that name an API version to which the object cannot be converted.

On each write the server converts the object to the version of every entry. That fails once a CRD has lost
the version, or if the object has a field that the version lacks. An apply then gives 500. Any other write
succeeds, but the server discards the entries that were sent, and some releases discard all of them.

Entries are left alone while conversion works, because a webhook may give a field another path in each version.
"""

import logging
import re

from reconciler.api.data import Object
from reconciler.converge import fields
from reconciler.converge.link import Link
from reconciler.kube.errors import ApiError

log = logging.getLogger(__name__)

_SCHEMA_MISMATCH = re.compile(r"field not declared in schema|\.[^ ]+: expected \w+")
_CANNOT_CONVERT = re.compile(r"to an invalid group/version|conversion webhook for")


def is_conversion_failure(error: ApiError) -> bool:
    """Whether an apply may have failed on an entry's version. A faulty manifest fails on a "typed" object."""
    if error.status != 500 or error.message.startswith("failed to create typed"):
        return False
    return bool(_SCHEMA_MISMATCH.search(error.message) or _CANNOT_CONVERT.search(error.message))


async def migrate(link: Link, path: str, manager: str, error: ApiError) -> bool:
    """Moves the entries that made an apply fail with `error`. Says whether to try the apply again."""
    if not is_conversion_failure(error):
        return False
    live = await link.client.get(path)
    if live is None:
        return False
    failing = await failing_versions(link, live, error)
    if not failing:
        return False
    await set_entries(link, path, live, moved(fields.entries(live), failing, live["apiVersion"]), manager)
    log.info("moved the managedFields of %s from %s", path, ", ".join(sorted(failing)))
    return True


async def failing_versions(link: Link, live: Object, error: ApiError) -> set[str]:
    """The versions in the object's entries that explain `error`. A webhook that is down may come back."""
    if not is_conversion_failure(error):
        return set()
    versions = _other_versions(fields.entries(live), live["apiVersion"])
    if not versions or _SCHEMA_MISMATCH.search(error.message):
        return versions
    await link.discovery.refresh()
    return {version for version in versions if (version, live["kind"]) not in link.catalog.served}


async def set_entries(link: Link, path: str, live: Object, entries: list[Object], manager: str) -> Object:
    """Replaces `managedFields`. Entries keep their versions only if a dry run shows that the server takes them."""

    async def send(value: list[Object], *, dry_run: bool) -> Object:
        edit = {"op": "add", "path": "/metadata/managedFields", "value": value}
        return await link.patch(path, live, [edit], manager, dry_run=dry_run)

    if versions := _other_versions(entries, live["apiVersion"]):
        trial = await send(entries, dry_run=True)
        if fields.entries(trial) in ([], fields.entries(live)):
            entries = moved(entries, versions, live["apiVersion"])
    return await send(entries, dry_run=False)


def moved(entries: list[Object], versions: set[str], target: str) -> list[Object]:
    """The entries, with `target` in place of `versions`. Every manager keeps all of its fields.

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
