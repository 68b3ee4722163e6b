"""Walks an object beside its schema, and collects what server-side apply would refuse.

The server drops nulls, fills in defaults, and only then validates. The walk does the same. A null that the schema
does not allow counts as an absent field, because the applier sends such an object again without its nulls.
"""

import difflib
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

import orjson

from reconciler.api import limits
from reconciler.api.data import Json, Object, encode
from reconciler.preview.openapi.scalars import Complaint, wrong_content, wrong_type
from reconciler.preview.openapi.schema import ANYTHING, Schema

Steps = tuple[str | int, ...]

_MOST_VIOLATIONS = 20  # In one object.
_FEW_UNKNOWN_FIELDS = 3  # More than these in one map are taken for one block that has slipped.
_LONGEST_PATTERN_SHOWN = 100
_LONGEST_NAME = 100
_BYTES_PER_STEP = 16
_STEPS_PER_NEAR_MISS = 4  # Comparing two names costs about as much as judging this many values.


class Rule(Enum):
    UNKNOWN_FIELD = auto()
    TYPE = auto()
    MISSING_FIELD = auto()
    CONTENT = auto()  # An enum, a pattern, a format, a bound, or a repeated key.
    UNSERVED = auto()  # No server has the kind in that version.
    RETIRED = auto()  # Only older versions of Kubernetes have the kind in that version.
    TOO_COSTLY = auto()
    OTHER_FORMAT = auto()  # The object is meant for Flux or Argo CD.


class FreeKey(str):
    """A key that no schema names. A user wrote it, so it may be a secret."""

    __slots__ = ()


class Violation(NamedTuple):
    at: Steps
    rule: Rule
    problem: str  # This follows the name of the field.
    remedy: str


class _Stop(Exception):
    """The walk has found enough, or has used up its steps."""


def violations(body: bytes, schema: Schema, object_meta: Schema, *, judges_content: bool) -> list[Violation]:
    """Checks an object, given as JSON. Without `judges_content`, only its fields and their types count."""
    walk = _Walk(object_meta, limits.SCHEMA_STEPS + limits.SCHEMA_STEPS_PER_BYTE * len(body), judges_content)
    try:
        walk.check(orjson.loads(body), schema, ())
    except (_Stop, RecursionError):
        if not walk.found:
            problem = "is not checked, because its schema takes too many steps"
            return [Violation((), Rule.TOO_COSTLY, problem, "simplify the CRD")]
    return walk.found


class _Walk:
    """Holds the state of one object's check. It edits the object as the server would, and counts its steps.

    Inside a branch of `oneOf` and its like, nothing is edited and nothing is reported. The walk only notes whether
    the branch has failed, or is in doubt because some check could not be made exactly.
    """

    def __init__(self, object_meta: Schema, steps: int, judges_content: bool) -> None:
        self.found: list[Violation] = []
        self._object_meta = object_meta
        self._steps = steps
        self._judges_content = judges_content
        self._in_branch = False
        self._failed = False
        self._in_doubt = False

    def check(self, value: Json, schema: Schema, at: Steps) -> None:
        self._spend(1)
        if schema is ANYTHING:
            return
        if value is None and (schema.nullable or self._in_branch or schema.default is not None):
            self._in_doubt = True
            return
        if complaint := wrong_type(value, schema):
            self._report(at, Rule.TYPE, complaint)
            return
        before = len(self.found)
        if isinstance(value, dict):
            self._check_map(value, schema, at)
        elif isinstance(value, list):
            self._check_list(value, schema, at)
        if len(self.found) > before:
            return  # What else is wrong here may only follow from that.
        if schema.choices or schema.format or schema.limits or schema.pattern_text or schema.is_quantity:
            self._check_content(value, schema, at)
        if schema.has_branches and len(self.found) == before:
            self._check_branches(value, schema, at)

    def _check_map(self, value: Object, schema: Schema, at: Steps) -> None:
        is_resource = schema.is_embedded_resource or not (at or self._in_branch)
        unknown = []
        for key, item in list(value.items()):
            declared = schema.properties.get(key)
            if is_resource and key == "metadata":
                self._check_metadata(item, declared, (*at, key))
            elif is_resource and key in ("apiVersion", "kind") and not declared:
                continue
            elif (below := declared or schema.other_properties) is None:
                unknown.append(key)
            elif item is None and not (below.nullable or self._in_branch):
                del value[key]
            else:
                self.check(item, below, (*at, key if declared else FreeKey(key)))
        if unknown:
            self._report_unknown(unknown, value, schema, at)
            return  # A field that seems to be missing may be one of those.
        for key, default in schema.defaults.items():
            self._spend(1)
            if key not in value and not self._in_branch:
                self._spend(len(default))
                value[key] = orjson.loads(default)
                self.check(value[key], schema.properties[key], (*at, key))
        required = [*schema.required, *(("apiVersion", "kind") if schema.is_embedded_resource else ())]
        self._spend(len(required))
        for key in dict.fromkeys(required):
            if key not in value:
                self._report((*at, key), Rule.MISSING_FIELD, Complaint("is missing", "add it"))

    def _check_metadata(self, metadata: Json, declared: Schema | None, at: Steps) -> None:
        """Checks a resource's metadata. Its own schema can add nothing but limits on the name."""
        if metadata is None:
            return
        self.check(metadata, self._object_meta, at)
        if declared and isinstance(metadata, dict) and "name" in metadata and "name" in declared.properties:
            self.check(metadata["name"], declared.properties["name"], (*at, "name"))

    def _report_unknown(self, keys: list[str], value: Object, schema: Schema, at: Steps) -> None:
        if len(keys) > _FEW_UNKNOWN_FIELDS:
            problem = f"is not a known field, nor are {len(keys) - 1} others beside it"
            complaint = Complaint(problem, "check their indentation, or remove them")
            self._report((*at, FreeKey(keys[0])), Rule.UNKNOWN_FIELD, complaint)
            return
        for key in keys:
            remedy = "check its indentation, or remove it"
            if _STEPS_PER_NEAR_MISS * len(schema.properties) < self._steps // 2:
                self._spend(_STEPS_PER_NEAR_MISS * len(schema.properties))
                if meant := near_miss(key, (name for name in schema.properties if name not in value)):
                    remedy = f"rename it to {meant!r}"
            self._report((*at, FreeKey(key)), Rule.UNKNOWN_FIELD, Complaint("is not a known field", remedy))

    def _check_list(self, value: list[Json], schema: Schema, at: Steps) -> None:
        before = len(self.found)
        for index, item in enumerate(value):
            if item is not None or not schema.allows_null_items:
                self.check(item, schema.items, (*at, index))
        is_keyed = schema.list_type == "map" and bool(schema.list_keys)
        if (
            len(self.found) > before
            or not self._judges_content
            or not (is_keyed or schema.list_type == "set")
        ):
            return
        first: dict[bytes, int] = {}
        for index, item in enumerate(value):
            has_keys = is_keyed and isinstance(item, dict)
            identity = encode([item.get(key) for key in schema.list_keys] if has_keys else item)
            self._spend(len(identity) // _BYTES_PER_STEP)
            if first.setdefault(identity, index) != index:
                same = f"has the same {' and '.join(schema.list_keys)} as" if has_keys else "repeats"
                complaint = Complaint(f"{same} item {first[identity]}", "change or remove one of them")
                self._report((*at, index), Rule.CONTENT, complaint)

    def _check_content(self, value: Json, schema: Schema, at: Steps) -> None:
        if not self._judges_content:
            self._in_doubt = True
            return
        self._spend(len(encode(value)) // _BYTES_PER_STEP)
        complaint = next(wrong_content(value, schema), None)
        if schema.pattern_text and isinstance(value, str) and not complaint:
            if schema.pattern is None:
                self._in_doubt = True
            elif not schema.pattern.found_in(value):
                is_short = len(schema.pattern_text) <= _LONGEST_PATTERN_SHOWN
                complaint = Complaint(f"should match {schema.pattern_text if is_short else 'its pattern'}")
        if complaint:
            self._report(at, Rule.CONTENT, complaint)
        elif schema.format or "multipleOf" in schema.limits:
            self._in_doubt = True

    def _check_branches(self, value: Json, schema: Schema, at: Steps) -> None:
        all_of, any_of, one_of, none_of = (
            [self._passes(value, branch, at) for branch in schema.branches[keyword]]
            for keyword in ("allOf", "anyOf", "oneOf", "not")
        )
        remedy = "compare it with the CRD's schema"
        if False in all_of or any(set(verdicts) == {False} for verdicts in (any_of, one_of)):
            self._report(at, Rule.CONTENT, Complaint("has none of the forms that its schema allows", remedy))
        elif one_of.count(True) > 1:
            self._report(at, Rule.CONTENT, Complaint("mixes forms of which only one is allowed", remedy))
        elif True in none_of:
            self._report(at, Rule.CONTENT, Complaint("has a form that its schema forbids", remedy))
        elif None in (*all_of, *any_of, *one_of, *none_of):
            self._in_doubt = True

    def _passes(self, value: Json, branch: Schema, at: Steps) -> bool | None:
        """Returns whether the value fits a branch, or None if that is not certain."""
        outer = self._in_branch, self._failed, self._in_doubt
        self._in_branch = True
        self._failed = self._in_doubt = False
        self.check(value, branch, at)
        verdict = False if self._failed else None if self._in_doubt else True
        self._in_branch, self._failed, self._in_doubt = outer
        return verdict

    def _report(self, at: Steps, rule: Rule, complaint: Complaint) -> None:
        if self._in_branch:
            self._failed = True
            return
        self.found.append(Violation(at, rule, *complaint))
        if len(self.found) >= _MOST_VIOLATIONS:
            raise _Stop

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise _Stop


def near_miss(name: str, known: Iterable[str]) -> str:
    """Returns the known name that was probably meant, or an empty string."""
    by_lower = {each.lower(): each for each in known if len(each) <= _LONGEST_NAME}
    close = difflib.get_close_matches(name[:_LONGEST_NAME].lower(), by_lower, n=1, cutoff=0.8)
    return by_lower[close[0]] if close else ""
