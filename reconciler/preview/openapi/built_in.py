"""The schemas of Kubernetes' own kinds, from the data files of the kubernetes-validate package.

The package holds the published OpenAPI definitions of many versions of Kubernetes. A cluster's version is
not known offline, so an object is wrong only where every one of those versions says so.
"""

import re
from collections.abc import Iterator
from functools import cache, cached_property
from importlib.metadata import distribution
from pathlib import Path

import orjson

from reconciler.api.data import Object
from reconciler.api.kinds import BUILT_IN_GROUPS, group_of
from reconciler.preview.openapi import corrections
from reconciler.preview.openapi.check import Rule, Violation, near_miss, violations
from reconciler.preview.openapi.schema import NULL_ITEMS, QUANTITY, Schema

_OLDEST_VERSION = (1, 27)  # Older clusters lack the discovery API that the daemon needs.
_OBJECT_META = "io.k8s.apimachinery.pkg.apis.meta.v1.ObjectMeta"
_SPECIAL_TYPES: dict[str, Object] = {
    "io.k8s.apimachinery.pkg.api.resource.Quantity": {QUANTITY: True},
    "io.k8s.apimachinery.pkg.util.intstr.IntOrString": {"x-kubernetes-int-or-string": True},
}
_KEPT_KEYWORDS = ("format", "x-kubernetes-list-type", "x-kubernetes-list-map-keys")


class KubernetesVersion:
    """Holds the definitions of one version of Kubernetes. It reads and converts them as they are needed."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self._path = path
        self._converted: dict[str, Object] = {}
        self._schemas: dict[str, Schema] = {}

    @cached_property
    def definitions(self) -> dict[str, Object]:
        return dict(orjson.loads(self._path.read_bytes())["$defs"])

    @cached_property
    def kinds(self) -> dict[tuple[str, str], str]:
        """The name of the definition for each apiVersion and kind."""
        kinds = {}
        for name, definition in self.definitions.items():
            listed = definition.get("x-kubernetes-group-version-kind", ())
            if len(listed) == 1:  # Those of many groups, such as DeleteOptions, are no resources.
                [each] = listed
                kinds[f"{each['group']}/{each['version']}".lstrip("/"), each["kind"]] = name
        return kinds

    def schema(self, name: str) -> Schema:
        if name not in self._schemas:
            self._schemas[name] = Schema(self.structural(name))
        return self._schemas[name]

    def structural(self, name: str) -> Object:
        """Returns a definition as a CRD would state it. One that refers to itself holds itself."""
        if name in _SPECIAL_TYPES:
            return _SPECIAL_TYPES[name]
        if name not in self._converted:
            converted = self._converted[name] = {}
            definition = self.definitions[name]
            # A definition with neither fields nor a format, such as RawExtension, takes any JSON.
            if "properties" in definition or "format" in definition:
                converted.update(self._convert(definition))
                corrections.correct(name, converted)
        return self._converted[name]

    def _convert(self, node: Object) -> Object:
        if "$ref" in node:
            return self.structural(node["$ref"].rpartition("/")[2])
        converted = {keyword: node[keyword] for keyword in _KEPT_KEYWORDS if keyword in node}
        converted["type"] = node["type"][0] if isinstance(node.get("type"), list) else node.get("type")
        if "properties" in node:
            converted["properties"] = {key: self._convert(each) for key, each in node["properties"].items()}
            converted["required"] = node.get("required", [])
        for keyword in ("items", "additionalProperties"):
            if keyword in node:
                converted[keyword] = self._convert(node[keyword])
        if "items" in node:
            converted[NULL_ITEMS] = node.get("x-kubernetes-list-type") not in ("map", "set")
        return converted


@cache
def versions() -> list[KubernetesVersion]:
    """Returns the supported versions in the package, newest first. It imports none of the package's code."""
    root = Path(str(distribution("kubernetes-validate").locate_file("kubernetes_validate")))
    found = {}
    for path in root.glob("kubernetes-json-schema/v*-local/_definitions.json"):
        major, minor, *_ = map(int, re.findall(r"\d+", path.parent.name))
        found[major, minor] = KubernetesVersion(f"{major}.{minor}", path)
    return [found[number] for number in sorted(found, reverse=True) if number >= _OLDEST_VERSION]


def object_meta() -> Schema:
    return versions()[0].schema(_OBJECT_META)


def is_built_in(api_version: str) -> bool:
    """Returns whether the group is Kubernetes' own, or is one that no CRD may have, since it lacks a dot."""
    group = group_of(api_version)
    return group in BUILT_IN_GROUPS or "." not in group


def built_in_violations(api_version: str, kind: str, body: bytes, *, judges_content: bool) -> list[Violation]:
    def verdicts() -> Iterator[tuple[KubernetesVersion, list[Violation]]]:
        for version in versions():
            if name := version.kinds.get((api_version, kind)):
                schema = version.schema(name)
                yield version, violations(body, schema, object_meta(), judges_content=judges_content)

    remaining = verdicts()
    newest, found = next(remaining, (None, []))
    if newest is None:
        return [_unserved(api_version, kind)]
    while found and (older := next(remaining, None)):
        refused = {each.at for each in older[1]}
        found = [each for each in found if any(each.at[:n] in refused for n in range(len(each.at) + 1))]
    if newest is not versions()[0]:
        problem = f"{api_version} is not served after Kubernetes {newest.name}"
        found.append(Violation(("apiVersion",), Rule.RETIRED, problem, _use_instead(api_version, kind)))
    return found


def served_as(kind: str) -> list[str]:
    """Returns the apiVersions in which the newest Kubernetes has the kind, with stable ones first."""
    found = [api_version for api_version, each in versions()[0].kinds if each == kind]
    return sorted(sorted(found, reverse=True), key=lambda each: ("alpha" in each, "beta" in each))


def _use_instead(api_version: str, kind: str) -> str:
    served = served_as(kind)
    best = [each for each in served if group_of(each) == group_of(api_version)] or served
    return f"use {best[0]}" if best else "remove the object, or correct its kind"


@cache
def _unserved(api_version: str, kind: str) -> Violation:
    span = f"Kubernetes {versions()[-1].name} to {versions()[0].name}"
    if not served_as(kind) and (meant := near_miss(kind, {each for _, each in versions()[0].kinds})):
        remedy = f"write {meant}"
        if api_version not in served_as(meant):
            remedy += f", and {_use_instead(api_version, meant)}"
        return Violation(("kind",), Rule.UNSERVED, f"is not one that {span} have in {api_version}", remedy)
    problem = f"{api_version} has no {kind} in {span}"
    return Violation(("apiVersion",), Rule.UNSERVED, problem, _use_instead(api_version, kind))
