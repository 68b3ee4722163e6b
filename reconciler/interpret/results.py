"""Checks what a rule returned, and gives it Karmada's shape. Fields that Karmada lacks are dropped."""

from collections.abc import Iterable, Iterator

from reconciler.api.data import Json, Object, encode
from reconciler.interpret import quantities
from reconciler.interpret.operations import InterpreterError

_TYPE_NAMES = {dict: "a map", list: "a list", str: "text", int: "a whole number"}

_DROPPED = object()


def expect(value: Json, kind: type, what: str) -> Json:
    if type(value) is not kind:
        raise InterpreterError(f"{what} should be {_TYPE_NAMES[kind]}")
    return value


def _fields(value: Json, what: str, **kinds: type) -> Object:
    """Returns the named fields that are not empty, checked for their type. As in Go, a name matches in any case."""
    given = {name.lower(): field for name, field in expect(value, dict, what).items()}
    return {
        name: expect(field, kind, f"{name} of {what}")
        for name, kind in kinds.items()
        if (field := given.get(name.lower())) not in (None, "", {}, [])
    }


def whole_object(value: Json) -> Object:
    if not expect(value, dict, "the result").get("kind"):
        raise InterpreterError("the result should be the whole object, but it has no kind")
    return dict(value)


def requirements(value: Json, **extra: type) -> Object | None:
    if value is None:
        return None
    found = _fields(
        value, "the requirements", resourceRequest=dict, nodeClaim=dict, priorityClassName=str, **extra
    )
    if requests := found.get("resourceRequest"):
        found["resourceRequest"] = {name: _quantity(amount) for name, amount in requests.items()}
    if claim := found.get("nodeClaim"):
        found["nodeClaim"] = _fields(
            claim, "nodeClaim", nodeSelector=dict, tolerations=list, hardNodeAffinity=dict
        )
    return found


def _quantity(amount: Json) -> str:
    parsed = quantities.parse(amount)
    return amount if isinstance(amount, str) else str(parsed)


def components(value: Json) -> list[Object]:
    checked = []
    for each in expect(value, list, "the components"):
        component = _fields(each, "a component", name=str, replicas=int, replicaRequirements=dict)
        if needs := component.get("replicaRequirements"):
            component["replicaRequirements"] = requirements(needs)
        checked.append({"name": "", "replicas": 0} | component)
    return checked


def references(lists: Iterable[Json]) -> list[Object]:
    """Returns the sorted union of several rules' dependencies."""
    found = [_reference(each) for value in lists for each in expect(value, list, "the dependencies")]
    distinct = {_order(reference): reference for reference in found}
    return [distinct[key] for key in sorted(distinct)]


def _reference(value: Json) -> Object:
    found = _fields(
        value, "a reference", apiVersion=str, kind=str, namespace=str, name=str, labelSelector=dict
    )
    if not ("apiVersion" in found and "kind" in found and ("name" in found or "labelSelector" in found)):
        raise InterpreterError("a reference should have apiVersion, kind, and name or labelSelector")
    if "name" in found:
        found.pop("labelSelector", None)
        return found
    selector = _fields(found["labelSelector"], "a selector", matchLabels=dict, matchExpressions=list)
    from reconciler.api.selectors import Selector  # Workers import this module, and need no pydantic.

    try:
        Selector.model_validate(selector)
    except ValueError:
        raise InterpreterError("a reference has an invalid labelSelector") from None
    return found | {"labelSelector": selector}


def _order(reference: Object) -> tuple[Json, ...]:
    names = (reference.get(field, "") for field in ("apiVersion", "kind", "namespace", "name"))
    return (*names, encode(reference.get("labelSelector")))


def replica_count(count: Json) -> int:
    try:
        return int(count)
    except (ValueError, TypeError):
        raise InterpreterError("a number of replicas is not a number") from None


def restore_empties(value: Json, *references: Json) -> Json:
    """Applies Karmada's rule for an empty table, which in Lua may be a map, a list or nothing.

    A nested empty value takes the form that one of `references` has at its path, and is otherwise dropped.
    """
    return _restore(value, list(references)) if value else value


def _restore(value: Json, references: list[Json]) -> Json:
    if not isinstance(value, dict | list):
        return value
    if not value:
        found = list(_with_items(references))
        if {} in found:
            return {}
        return [] if [] in found else _DROPPED
    if isinstance(value, list):
        return [item for each in value if (item := _restore(each, references)) is not _DROPPED]
    maps = [each for each in _with_items(references) if isinstance(each, dict)]
    restored = ((key, _restore(item, [m[key] for m in maps if key in m])) for key, item in value.items())
    return {key: item for key, item in restored if item is not _DROPPED}


def _with_items(values: Iterable[Json]) -> Iterator[Json]:
    """Yields values and their items, since a path leaves out list indexes."""
    for value in values:
        yield value
        if isinstance(value, list):
            yield from _with_items(value)
