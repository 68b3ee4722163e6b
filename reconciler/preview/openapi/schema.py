"""One node of a structural schema, which is the subset of OpenAPI that Kubernetes allows."""

from functools import cached_property
from typing import TypeVar

from reconciler.api.data import Json, Object, encode
from reconciler.api.selectors import Pattern, compile_pattern

T = TypeVar("T")

# Only built-in kinds have these two: a quantity such as `250m`, and a list whose nulls become zero values.
QUANTITY = "x-reconciler-quantity"
NULL_ITEMS = "x-reconciler-null-items"

_TYPES = ("object", "array", "string", "integer", "number", "boolean")
_LIMITS = (
    "minimum", "maximum", "multipleOf", "minLength", "maxLength", "minItems", "maxItems",
    "minProperties", "maxProperties",
)  # fmt: skip


class Schema:
    """A Schema reads its node's keywords, and the nodes below it only when an object reaches them.

    A CRD is a repository's input, so a keyword of the wrong type counts as absent. With `keeps_unknown`, fields that
    the schema does not name are accepted. As in server-side apply, that holds for every node below this one too.
    """

    def __init__(self, source: Json, *, keeps_unknown: bool = False) -> None:
        self._source: Object = source if isinstance(source, dict) else {}
        self.keeps_unknown = keeps_unknown or self.says("x-kubernetes-preserve-unknown-fields")
        self.type: str = self._source["type"] if self._source.get("type") in _TYPES else ""
        self.format = self._keyword("format", str)
        self.nullable = self.says("nullable")
        self.is_int_or_string = self.says("x-kubernetes-int-or-string")
        self.is_embedded_resource = self.says("x-kubernetes-embedded-resource")
        self.is_quantity = self.says(QUANTITY)
        self.allows_null_items = self.says(NULL_ITEMS)
        self.default: Json = self._source.get("default")
        self.required = self._names("required")
        self.choices = self._keyword("enum", list)
        self.pattern_text = self._keyword("pattern", str)
        self.list_type = self._keyword("x-kubernetes-list-type", str)
        self.list_keys = self._names("x-kubernetes-list-map-keys")
        self.limits: dict[str, float] = {
            name: self._source[name] for name in _LIMITS if type(self._source.get(name)) in (int, float)
        }
        self.has_branches = any(name in self._source for name in ("allOf", "anyOf", "oneOf", "not"))

    def says(self, keyword: str) -> bool:
        return self._source.get(keyword) is True

    @cached_property
    def properties(self) -> dict[str, "Schema"]:
        return {name: self._below(each) for name, each in self._keyword("properties", dict).items()}

    @cached_property
    def defaults(self) -> dict[str, bytes]:
        """The default of each property that has one, as JSON."""
        return {name: encode(p.default) for name, p in self.properties.items() if p.default is not None}

    @cached_property
    def other_properties(self) -> "Schema | None":
        """The schema of the fields that `properties` does not name, or None if those are refused."""
        stated = self._source.get("additionalProperties")
        if isinstance(stated, dict):
            return self._below(stated)
        if stated is True or self.keeps_unknown or not (self.properties or self.is_embedded_resource):
            return ANYTHING
        return None

    @cached_property
    def items(self) -> "Schema":
        return self._below(self._source.get("items"))

    @cached_property
    def encoded_choices(self) -> frozenset[bytes]:
        return frozenset(map(encode, self.choices))

    @cached_property
    def pattern(self) -> Pattern | None:
        """The compiled pattern, or None if it is past the limits on patterns."""
        try:
            return compile_pattern(self.pattern_text)
        except ValueError:
            return None

    @cached_property
    def branches(self) -> dict[str, list["Schema"]]:
        """The schemas under `allOf`, `anyOf`, `oneOf` and `not`. They judge values, and declare no fields."""
        listed = {name: self._keyword(name, list) for name in ("allOf", "anyOf", "oneOf")}
        listed["not"] = [self._source["not"]] if isinstance(self._source.get("not"), dict) else []
        return {name: [Schema(each, keeps_unknown=True) for each in some] for name, some in listed.items()}

    def _below(self, source: Json) -> "Schema":
        return Schema(source, keeps_unknown=self.keeps_unknown)

    def _keyword(self, name: str, kind: type[T]) -> T:
        value = self._source.get(name)
        return value if isinstance(value, kind) else kind()

    def _names(self, keyword: str) -> list[str]:
        return [name for name in self._keyword(keyword, list) if isinstance(name, str)]


ANYTHING = Schema({"nullable": True}, keeps_unknown=True)
