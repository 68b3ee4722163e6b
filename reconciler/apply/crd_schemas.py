"""Compares two versions of a CRD, either of which may have passed through an API server. Everything here is pure."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from reconciler.api.data import Json, Object, dig

# The server drops these keys if their value is false, zero or empty, and fills in the next ones.
_DROPPED_IF_EMPTY = {
    "additionalPrinterColumns", "categories", "deprecated", "description", "exclusiveMaximum", "exclusiveMinimum",
    "format", "nullable", "preserveUnknownFields", "priority", "properties", "required", "shortNames",
    "uniqueItems", "x-kubernetes-embedded-resource", "x-kubernetes-int-or-string", "x-kubernetes-validations",
}  # fmt: skip
_DEFAULTED = {("names", "listKind"), ("names", "singular")}
_NAMED = 3
_RELEASE = re.compile(r"v?(\d{1,9})\.(\d{1,9})\.(\d{1,9})")


class Difference(NamedTuple):
    path: tuple[str, ...]  # From the CRD's `spec`. A version is given by its name.
    absent: bool  # The other side has nothing there, as opposed to another value.


def served_versions(crd: Object) -> set[str]:
    return {name for name, version in _versions(crd.get("spec")).items() if version.get("served")}


def dropped_stored_versions(wanted: Object, live: Object) -> list[str]:
    """Returns the versions in which objects may be stored, and which `wanted` no longer defines."""
    versions = _versions(wanted.get("spec"))
    return [name for name in dig(live, "status", "storedVersions") or () if name not in versions]


def has_same_spec(wanted: Object, live: Object) -> bool:
    if any(differences(wanted, live)):
        return False
    # The server fills in `conversion` too, and so does an operator that runs a conversion webhook.
    return all(each.path in _DEFAULTED or each.path[0] == "conversion" for each in differences(live, wanted))


def lacking(wanted: Object, other: Object) -> list[str]:
    """Names the first few versions, fields and enum values that `wanted` accepts and `other` does not."""
    return list(islice(_all_lacking(wanted, other), _NAMED))


def _all_lacking(wanted: Object, other: Object) -> Iterator[str]:
    yield from (f"version {name}" for name in sorted(served_versions(wanted) - served_versions(other)))
    yield from filter(None, (_field(each.path) for each in differences(wanted, other) if each.absent))


def seems_newer(live: Object, wanted: Object) -> bool:
    """Returns whether an update would take something from a CRD that is from a later release of its project.

    Many projects write their version in a label or annotation. Otherwise the CRD that accepts more is the later.
    """
    lost = sum(1 for _ in _all_lacking(live, wanted))
    if not lost:
        return False
    ours = _project_versions(wanted)
    orders = {
        theirs > ours[key]
        for key, theirs in _project_versions(live).items()
        if ours.get(key, theirs) != theirs
    }
    return orders.pop() if len(orders) == 1 else lost > sum(1 for _ in _all_lacking(wanted, live))


def _project_versions(crd: Object) -> dict[str, tuple[int, ...]]:
    marks = {**(dig(crd, "metadata", "labels") or {}), **(dig(crd, "metadata", "annotations") or {})}
    found = {key: _RELEASE.match(text) for key, text in marks.items() if key.endswith("version")}
    return {key: tuple(map(int, numbers.groups())) for key, numbers in found.items() if numbers}


def differs_in_effect(wanted: Object, other: Object) -> bool:
    """Returns whether `wanted` sets anything but a description that `other` does not have so."""
    return any(each.path[-1] != "description" for each in differences(wanted, other))


def differences(wanted: Object, other: Object) -> Iterator[Difference]:
    """Yields each place at which the spec of `wanted` has something that the spec of `other` does not."""
    return _compare(_by_version(wanted.get("spec")), _by_version(other.get("spec")), ())


def _compare(wanted: Json, other: Json, path: tuple[str, ...]) -> Iterator[Difference]:
    if wanted == other:
        return
    if isinstance(wanted, dict) and isinstance(other, dict):
        for key, value in wanted.items():
            if key in other:
                yield from _compare(value, other[key], (*path, key))
            elif value or not (value is None or key in _DROPPED_IF_EMPTY):
                yield Difference((*path, key), absent=True)
    elif not (isinstance(wanted, list) and isinstance(other, list)):
        yield Difference(path or ("spec",), absent=False)
    elif path[-1:] == ("enum",):
        values = set(map(str, other))
        yield from (Difference((*path, str(each)), absent=True) for each in wanted if str(each) not in values)
    elif len(wanted) == len(other):
        for one, another in zip(wanted, other, strict=True):
            yield from _compare(one, another, path)
    else:
        yield Difference(path or ("spec",), absent=False)


def _field(path: tuple[str, ...]) -> str | None:
    """Names the field or enum value at the end of a path, or returns None if the path ends at anything else."""
    if path[0] != "versions" or path[2:4] != ("schema", "openAPIV3Schema"):
        return None
    names: list[str] = []
    rest = path[4:]
    while rest:
        if rest[0] == "enum" and len(rest) == 2:
            return f"value {rest[1]} of {'.'.join(names)} in {path[1]}"
        if rest[0] == "properties" and len(rest) <= 2:
            return f"{'.'.join((*names, rest[1] if len(rest) == 2 else '*'))} in {path[1]}"
        if rest[0] == "properties":
            names.append(rest[1])
        rest = rest[2:] if rest[0] == "properties" else rest[1:]
    return None


def _by_version(spec: Json) -> Json:
    return spec | {"versions": _versions(spec)} if isinstance(spec, dict) and "versions" in spec else spec


def _versions(spec: Json) -> dict[str, Object]:
    listed = dig(spec, "versions")
    if not isinstance(listed, list):
        return {}
    return {str(version.get("name")): version for version in listed if isinstance(version, dict)}
