"""The ways in which users select things: label selectors, Fleet's cluster criteria, and patterns."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import model_validator

from reconciler.api import limits
from reconciler.api.schema import Spec, matching

_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_KEY = rf"([-a-z0-9.]{{1,253}}/)?{_NAME}"
LabelKey = Annotated[str, matching(_KEY, "a label key such as example.org/env")]
LabelValue = Annotated[str, matching(_NAME, "a label value: at most 63 letters, digits, '-', '_' and '.'")]

_VALUE = rf"\s*+({_NAME})?\s*+"
_BETWEEN_TERMS = re.compile(r",(?![^()]*+\))")
_TERM_FORMS = (
    rf"(?P<operator>!?)\s*+(?P<key>{_KEY})(?P<values>)",
    rf"(?P<key>{_KEY})\s*+(?P<operator>==?|!=)(?P<values>{_VALUE})",
    rf"(?P<key>{_KEY})\s++(?P<operator>in|notin)\s*+\((?P<values>{_VALUE}(,{_VALUE})*+)\)",
    rf"(?P<key>{_KEY})\s*+(?P<operator>[<>])\s*+(?P<values>[0-9]{{1,18}})",
)


class Requirement(Spec):
    key: LabelKey
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: list[LabelValue] = []

    @model_validator(mode="after")
    def _values_suit_operator(self) -> Self:
        if bool(self.values) != (self.operator in ("In", "NotIn")):
            raise ValueError("should have values with In and NotIn, and none with Exists and DoesNotExist")
        return self

    def matches(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found == (self.operator in ("In", "Exists"))


class Selector(Spec):
    closed = True

    match_labels: dict[LabelKey, LabelValue] = {}
    match_expressions: list[Requirement] = []

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            requirement.matches(labels) for requirement in self.match_expressions
        )


class Term(NamedTuple):
    """A Term is one condition of a selector in its text form, such as `tier in (web, db)`."""

    key: str
    operator: str  # It is empty if the key only has to exist.
    values: tuple[str, ...]

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        if value is None:
            return self.operator in ("!", "!=", "notin")
        if self.operator in ("", "!"):
            return not self.operator
        if self.operator in ("<", ">"):
            if not re.fullmatch(r"[-+]?[0-9]{1,18}", value):
                return False
            bound = int(self.values[0])
            return int(value) < bound if self.operator == "<" else int(value) > bound
        return (value in self.values) == (self.operator in ("=", "==", "in"))


@lru_cache(maxsize=limits.BUNDLE_PATTERNS)
def parse_selector(text: str) -> tuple[Term, ...]:
    """Parses a selector as `kubectl -l` takes it. Raises ValueError, whose message follows the field's name."""
    _check_length(text)
    if not text.strip():
        return ()
    return tuple(_parse_term(part.strip()) for part in _BETWEEN_TERMS.split(text))


def _parse_term(text: str) -> Term:
    for form in _TERM_FORMS:
        if found := re.fullmatch(form, text):
            values = tuple(value.strip() for value in found["values"].split(","))
            return Term(found["key"], found["operator"], values)
    raise ValueError("should be a selector such as `app=web,tier in (a,b),!canary`")


class Criteria(Spec):
    """Criteria select the clusters that meet all that are present. With none present, nothing matches."""

    closed = True

    name: str = ""
    cluster_name: str = ""
    cluster_selector: Selector | None = None
    cluster_group: str = ""
    cluster_group_selector: Selector | None = None

    @property
    def blank(self) -> bool:
        return not (
            self.cluster_name or self.cluster_selector or self.cluster_group or self.cluster_group_selector
        )


class Pattern:
    """A Pattern is a user's regular expression, in Go's syntax, which RE2 matches in linear time.

    Python's `re` backtracks, and can take years over a name of fifty characters while it holds the interpreter's
    lock, so it never gets a pattern from a repository or the configuration.
    """

    def __init__(self, text: str) -> None:
        import re2  # Most repositories have no patterns.

        _check_length(text)
        options = re2.Options()
        options.log_errors = False
        options.never_capture = True
        options.max_mem = limits.PATTERN_MEMORY_BYTES
        try:
            self._compiled: Any = re2.compile(_utf8(text), options)
        except re2.error as error:
            reason = error.args[0].decode(errors="replace").partition(": ")[0]
            advice = "should be a regular expression in Go's syntax, without lookaround or backreferences"
            raise ValueError(f"{advice} ({reason})") from None

    def found_in(self, text: str) -> bool:
        return self._compiled.search(_utf8(text)) is not None

    def matches_start_of(self, text: str) -> bool:
        return self._compiled.match(_utf8(text)) is not None

    def matches_all_of(self, text: str) -> bool:
        return self._compiled.fullmatch(_utf8(text)) is not None


@lru_cache(maxsize=limits.BUNDLE_PATTERNS)
def compile_pattern(text: str) -> Pattern:
    """Compiles a pattern. Raises ValueError, whose message is meant to follow the field's name."""
    return Pattern(text)


def check_pattern(text: str) -> str:
    """Validates a model's field that holds a pattern."""
    compile_pattern(text)
    return text


def _check_length(text: str) -> None:
    if len(text) > limits.PATTERN_LENGTH:
        raise ValueError(f"is longer than the limit of {limits.PATTERN_LENGTH:,} characters")


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")
