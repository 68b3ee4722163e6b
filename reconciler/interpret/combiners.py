"""The ways to turn one field's values on many clusters into one value. None leaves the field out."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from reconciler.api.data import Json, Object
from reconciler.api.durations import parse_duration
from reconciler.interpret import quantities


class Report(NamedTuple):
    cluster: str
    value: Json  # None if this cluster has none.


Combiner = Callable[[Sequence[Report]], Json]

_ENDINGS = ("Complete", "Succeeded", "SuccessCriteriaMet")


def _of_values(combine: Callable[[list[Json]], Json], otherwise: Json = None) -> Combiner:
    def combiner(reports: Sequence[Report]) -> Json:
        values = [value for _, value in reports if value not in (None, "")]
        return combine(values) if values else otherwise

    return combiner


def _merge(values: list[Json]) -> Json:
    """Numbers add up and maps merge by key. Of anything else, the last wins."""
    if all(type(value) in (int, float) for value in values):
        return sum(values)
    if not all(isinstance(value, dict) for value in values):
        return values[-1]
    by_key: dict[str, list[Json]] = {}
    for value in values:
        for key, item in value.items():
            by_key.setdefault(key, []).append(item)
    return {key: _merge(items) for key, items in by_key.items()}


def _conditions(reports: Sequence[Report]) -> Json:
    """One for each type, status and reason, with the message of each cluster that has it."""
    groups: dict[tuple[Json, ...], tuple[Object, list[str]]] = {}
    for cluster, conditions in reports:
        for each in conditions or ():
            key = (each.get("type"), each.get("status"), each.get("reason"))
            groups.setdefault(key, (each, []))[1].append(f"{cluster}={each.get('message', '')}")
    return [first | {"message": ", ".join(messages)} for first, messages in groups.values()]


def _newest_conditions(lists: list[Json]) -> Json:
    newest: dict[str, Object] = {}
    for each in (condition for conditions in lists for condition in conditions):
        if _changed(each) > _changed(newest.setdefault(each.get("type"), each)):
            newest[each.get("type")] = each
    return list(newest.values())


def _changed(condition: Object) -> str:
    return condition.get("lastUpdateTime") or condition.get("lastTransitionTime") or ""


def _outcome(reports: Sequence[Report]) -> Json:
    """A job has failed if it failed anywhere, and is done when it is done everywhere."""
    holding: dict[str, list[str]] = {}
    for cluster, conditions in reports:
        for name in {each.get("type") for each in conditions or () if each.get("status") == "True"}:
            holding.setdefault(name, []).append(cluster)
    if failed := holding.get("Failed"):
        return [{"type": "Failed", "status": "True", "message": f"failed on {', '.join(failed)}"}]
    return [
        {"type": name, "status": "True"}
        for name in _ENDINGS
        if 0 < len(holding.get(name, ())) == len(reports)
    ]


def _finish(reports: Sequence[Report]) -> Json:
    times = [value for _, value in reports]
    return max(times) if times and all(times) else None


def _addresses(lists: list[Json]) -> Json:
    merged: dict[tuple[bool, str, str], Object] = {}
    for entry in (entry for entries in lists for entry in entries):
        hostname = entry.get("hostname", "")
        kept = merged.setdefault((not hostname, hostname, entry.get("ip", "")), dict(entry))
        known = kept.get("ports", [])
        kept["ports"] = known + [port for port in entry.get("ports", ()) if port not in known]
    return [merged[key] for key in sorted(merged)]


def _by_cluster(reports: Sequence[Report]) -> Json:
    return {f"{cluster}/{key}": item for cluster, value in reports for key, item in (value or {}).items()}


def worst_of(order: Sequence[str]) -> Combiner:
    """The value that comes first in `order`. A silent cluster counts as Pending, if that is listed."""
    silent = "Pending" if "Pending" in order else None

    def combiner(reports: Sequence[Report]) -> Json:
        values = [value or silent for _, value in reports if value or silent]
        return next((word for word in order if word in values), values[-1] if values else None)

    return combiner


COMBINERS: dict[str, Combiner] = {
    "sum": _of_values(sum, 0),
    "count": _of_values(lambda values: sum(values) or None),
    "merge": _of_values(_merge),
    "quantity": _of_values(quantities.add),
    "min": _of_values(min),
    "max": _of_values(max),
    "longest": _of_values(lambda values: max(values, key=parse_duration)),
    "first": _of_values(lambda values: values[0]),
    "last": _of_values(lambda values: values[-1]),
    "text": _of_values(lambda values: values[-1], ""),
    "latest": _of_values(max, ""),
    "all": _of_values(all),
    "concat": _of_values(lambda lists: [item for items in lists for item in items]),
    "conditions": _conditions,
    "newestConditions": _of_values(_newest_conditions),
    "outcome": _outcome,
    "finish": _finish,
    "addresses": _of_values(_addresses),
    "byCluster": _by_cluster,
    "none": lambda _: None,
}
