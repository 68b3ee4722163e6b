"""Immutable fields: recognising the refusal, and deleting the object where that is asked for and safe."""

import re

from reconciler.api.annotations import PREFIX, asks_to_be_kept
from reconciler.api.data import Object, dig
from reconciler.api.kinds import BUILT_IN_GROUPS, HOLDS_DATA
from reconciler.converge import fields
from reconciler.converge.item import Item
from reconciler.converge.link import Link
from reconciler.converge.scope import Blocked, Refused
from reconciler.kube.errors import ApiError

_IMMUTABLE = re.compile(
    r"immutable|updates to statefulset spec|may not change once set|cannot change roleRef"
    r"|updates to \w+ are forbidden|pod updates may not change fields|may not be changed in an update"
)
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')
_FREED_BY_DELETION = ("already allocated", "exceeded quota")


def immutable_fields(refusal: ApiError) -> list[str]:
    """Empty if the refusal has any other cause."""
    reasons = [_QUOTED.sub("", cause.message) for cause in refusal.causes]  # A value may hold any words.
    return sorted({cause.field for cause in refusal.causes}) if all(map(_IMMUTABLE.search, reasons)) else []


def is_headless(live: Object, manager: str) -> bool:
    """Whether we made a Service headless."""
    owned = fields.owned_by(live, manager).get("f:spec", ())
    return "f:clusterIP" in owned and live["kind"] == "Service" and live["spec"].get("clusterIP") == "None"


def wants_an_address(body: Object) -> bool:
    """The server accepts that of a headless Service, and silently leaves it headless."""
    return dig(body, "spec", "clusterIP") is None and dig(body, "spec", "type") != "ExternalName"


async def make_way(
    link: Link, path: str, item: Item, body: Object, live: Object, immutable: list[str]
) -> None:
    """Returns once the object has gone."""
    problem = f"{', '.join(immutable)}: field is immutable"
    if _may_hold_data(item, live) or item.manifest.policy.keep or asks_to_be_kept(live["metadata"]):
        raise Refused(f"{problem}; undo the change, or delete the object yourself, since it may hold data")
    if not item.manifest.policy.recreate:
        raise Refused(f'{problem}; undo the change, or annotate the object {PREFIX}recreate: "true"')
    await _check_replacement(link, path, body)
    if await link.delete(path, live):
        raise Blocked("waiting for the old object to go, so that it can be created again", hopeful=True)


def _may_hold_data(item: Item, live: Object) -> bool:
    key = item.key
    return (
        key.type in HOLDS_DATA
        or key.kind == "StatefulSet"
        or key.group not in BUILT_IN_GROUPS  # A custom resource may stand for a database.
        or (key.kind in ("Secret", "ConfigMap") and fields.extended_by_others(live, item.identity.manager))
    )


async def _check_replacement(link: Link, path: str, body: Object) -> None:
    """Rights, validation and admission all come before the server finds that the name is taken."""
    try:
        await link.client.send("POST", path.rpartition("/")[0], body, query={"dryRun": "All"})
    except ApiError as error:
        if error.status != 409 and not any(words in error.message for words in _FREED_BY_DELETION):
            raise
