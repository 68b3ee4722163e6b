"""Health, and the standard conditions that decide it for a kind with no rule."""

from typing import Literal, NamedTuple

from reconciler.api.data import Json, Object, dig

Status = Literal["Healthy", "Progressing", "Degraded", "Suspended", "Missing", "Unknown"]


class Health(NamedTuple):
    status: Status
    message: str = ""


HEALTHY = Health("Healthy")
UNSEEN = Health("Progressing", "its controller has not seen this version yet")

# Without `Ready`, these say the same of a kind that follows the API conventions.
_GOOD = ("Available", "Healthy", "Synced", "Reconciled", "Established", "Accepted", "Programmed", "Succeeded")
_BAD = ("Failed", "Degraded")


def conditions(status: Json) -> dict[str, Object]:
    """By type. Of two with one type, the later wins."""
    listed = dig(status, "conditions")
    if not isinstance(listed, list):
        return {}
    return {str(entry.get("type")): entry for entry in listed if isinstance(entry, dict)}


def holds(condition: Object | None) -> bool:
    return condition is not None and condition.get("status") in ("True", True)


def explain(status: Status, condition: Object) -> Health:
    detail = condition.get("message") or condition.get("reason")
    return Health(status, str(detail or f"{condition.get('type')} is {condition.get('status')}"))


def trails(obj: Object, report: Json) -> bool:
    """Whether a status or a condition says that it describes an earlier generation."""
    seen, generation = dig(report, "observedGeneration"), dig(obj, "metadata", "generation")
    if isinstance(seen, str) and seen.isdecimal():  # Argo Rollouts.
        seen = int(seen)
    return isinstance(seen, int) and isinstance(generation, int) and seen < generation


def unsettled(obj: Object) -> Health | None:
    """Why the status cannot be believed, whatever the kind."""
    if dig(obj, "metadata", "deletionTimestamp"):
        return Health("Progressing", "it is being deleted")
    return UNSEEN if trails(obj, obj.get("status")) else None


def standard_health(obj: Object) -> Health:
    if early := unsettled(obj):
        return early
    found = conditions(obj.get("status"))
    if not found:
        return HEALTHY
    good, bad = (("Ready",), ()) if "Ready" in found else (_GOOD, _BAD)
    awaited = [found[name] for name in good if name in found]
    alarms = [found[name] for name in ("Reconciling", "Stalled", *bad) if holds(found.get(name))]
    if any(trails(obj, condition) for condition in awaited + alarms):
        return UNSEEN
    if alarms:
        return explain("Progressing" if alarms[0]["type"] == "Reconciling" else "Degraded", alarms[0])
    return next((explain("Progressing", each) for each in awaited if not holds(each)), HEALTHY)
