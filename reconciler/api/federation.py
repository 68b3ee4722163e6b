"""The `spec` of KubeFed's `Federated<Kind>`: a template, where it goes, and how it differs there."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import Field, model_validator

from reconciler.api.data import Json, Object
from reconciler.api.fleet import Pointer
from reconciler.api.schema import Spec
from reconciler.api.selectors import Selector

GROUP, PREFIX = "types.kubefed.io", "Federated"
NAMESPACE_KIND = "FederatedNamespace"


class Named(Spec):
    name: str


class Placement(Spec):
    clusters: list[Named] | None = None
    cluster_names: list[str] | None = None  # The earlier spelling.
    cluster_selector: Selector | None = None

    def selects(self, name: str, labels: Mapping[str, str]) -> bool:
        """A list of names wins over the selector, even when it is empty."""
        names = self.cluster_names if self.clusters is None else [each.name for each in self.clusters]
        if names is not None:
            return name in names
        return self.cluster_selector is not None and self.cluster_selector.matches(labels)


class Change(Spec):
    op: Literal["add", "remove", "replace"] = "replace"
    path: Pointer = Field(min_length=1)
    value: Json = Field(default=None, repr=False)


class Override(Spec):
    cluster_name: str
    cluster_overrides: list[Change] = []


class FederatedSpec(Spec):
    closed = True  # A misspelt placement would select nothing.

    template: Object = Field(default={}, repr=False)
    placement: Placement = Placement()
    overrides: list[Override] = []
    retain_replicas: bool = False

    @model_validator(mode="after")
    def _overrides_are_distinct(self) -> Self:
        lists = [[override.cluster_name for override in self.overrides]]
        lists += [[change.path for change in override.cluster_overrides] for override in self.overrides]
        if any(len(set(each)) < len(each) for each in lists):
            raise ValueError("should name each cluster once in overrides, and each path once for a cluster")
        return self


class Federated(Spec):
    api_version: str
    kind: str
    metadata: Object
    status: Json = None
    spec: FederatedSpec = FederatedSpec()


def is_federated(group: str, kind: str) -> bool:
    return group == GROUP and kind.startswith(PREFIX)
