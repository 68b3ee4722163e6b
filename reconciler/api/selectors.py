"""Label selectors, and the four criteria by which Fleet picks clusters."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import model_validator

from reconciler.api.schema import Spec, matching

_NAME = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
LabelKey = Annotated[str, matching(rf"([-a-z0-9.]{{1,253}}/)?{_NAME}", "a label key such as example.org/env")]
LabelValue = Annotated[str, matching(_NAME, "a label value: at most 63 letters, digits, '-', '_' and '.'")]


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


class Criteria(Spec):
    """All that are present must hold. With none present, nothing matches."""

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
