"""The blocks that narrow where a bundle goes, and what it may do there.

They are taints and tolerations, PlacementRules with their advisors, the division of replicas, Deployers, and
KubeFed's `Federated<Kind>`.
"""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from reconciler.api.data import Json, Object
from reconciler.api.schema import HttpUrl, NamespaceName, Pointer, Seconds, Spec, matching
from reconciler.api.selectors import LabelKey, LabelValue, Selector

HYBRID = "core.hybridapp.io"
FEDERATED_PREFIX = "Federated"
FEDERATED_NAMESPACE = "FederatedNamespace"

ServiceAccount = Annotated[
    str, matching(r"([a-z0-9][-a-z0-9]{0,62}/)?[a-z0-9][-a-z0-9.]{0,252}", "a name, or namespace/name")
]
Quantity = Annotated[
    str, matching(r"[0-9]{1,18}(\.[0-9]{1,9})?([KMGTPE]i|[mkMGTPE])?", "such as 500m or 2Gi")
]
Effect = Literal["NoSchedule", "NoExecute"]


class Taint(Spec):
    key: LabelKey = Field(min_length=1)
    value: LabelValue = ""
    effect: Effect

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"


class Toleration(Spec):
    closed = True

    key: LabelKey = ""
    operator: Literal["Equal", "Exists"] = "Equal"
    value: LabelValue = ""
    effect: Effect | None = None

    @model_validator(mode="after")
    def _operator_suits(self) -> Self:
        if (self.operator == "Exists" and self.value) or (self.operator == "Equal" and not self.key):
            raise ValueError("should have a key with Equal, and no value with Exists")
        return self

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.key in ("", taint.key)
            and self.effect in (None, taint.effect)
            and (self.operator == "Exists" or self.value == taint.value)
        )


class Failover(Spec):
    closed = True

    after: Seconds = 300


class Reference(Spec):
    inert: ClassVar[Mapping[str, str]] = dict.fromkeys(("uid", "resourceVersion", "fieldPath"), "")

    api_version: str = ""
    kind: str = ""
    namespace: str = ""
    name: str = ""


class Rules(Spec):
    resources: list[Reference] = []
    expression: str = ""
    minimum: dict[str, Quantity] = {}
    label: LabelKey = ""
    url: HttpUrl = Field(default="", repr=False)
    secret_name: str = ""
    timeout: Seconds = Field(default=5, gt=0)


# The rules that each advisor needs, and those that it may have besides.
_ADVISORS: Mapping[str, tuple[set[str], set[str]]] = {
    "alphabet": (set(), set()),
    "veto": ({"resources"}, set()),
    "cel": ({"expression"}, set()),
    "capacity": (set(), {"minimum"}),
    "spread": ({"label"}, set()),
    "http": ({"url"}, {"secret_name", "timeout"}),
}


class Advisor(Spec):
    name: str = Field(min_length=1)
    use: str = ""  # The advisor's kind, if that is not its name, so that a rule can have two of one kind.
    type: Literal["predicate", "priority"] | None = None
    weight: int = Field(default=100, ge=0)
    rules: Rules = Rules()

    @property
    def kind(self) -> str:
        return self.use or self.name

    @property
    def binds(self) -> bool:
        """Says whether the advisor rules clusters out, rather than only scoring them."""
        return self.type == "predicate" or (self.type is None and self.kind == "veto")

    @model_validator(mode="after")
    def _rules_suit(self) -> Self:
        if self.kind not in _ADVISORS:
            raise ValueError(f"should have one of {', '.join(_ADVISORS)} as its name or under `use`")
        needed, optional = _ADVISORS[self.kind]
        if missing := needed - self.rules.model_fields_set:
            raise ValueError(f"should have rules.{min(missing)}")
        if unread := self.rules.model_fields_set - needed - optional:
            raise ValueError(f"should not have rules.{min(unread)}, which {self.kind} does not read")
        return self


class PlacementRuleSpec(Spec):
    closed = True  # A misspelt filter would select everything.

    deployer_type: str = ""
    targets: list[Reference] = []
    target_labels: Selector = Selector()
    replicas: int | None = Field(default=None, ge=0)
    decision_weight: int = Field(default=100, ge=0)
    advisors: list[Advisor] = []
    tolerations: list[Toleration] = []
    failover: Failover | None = None
    include_local_cluster: bool = False

    @model_validator(mode="after")
    def _advisors_differ(self) -> Self:
        if len({advisor.name for advisor in self.advisors}) < len(self.advisors):
            raise ValueError("should give each advisor a name of its own, with its kind under `use`")
        return self


class ClusterAffinity(Spec):
    cluster_names: list[str] = []
    label_selector: Selector = Selector()
    exclude: list[str] = []

    def matches(self, name: str, labels: Mapping[str, str]) -> bool:
        named = not self.cluster_names or name in self.cluster_names
        return named and name not in self.exclude and self.label_selector.matches(labels)


class StaticWeight(Spec):
    target_cluster: ClusterAffinity
    weight: int = Field(gt=0)


class WeightPreference(Spec):
    static_weight_list: list[StaticWeight] = []
    dynamic_weight: Literal["AvailableReplicas"] | None = None


Division = Literal["Duplicated", "StaticWeight", "DynamicWeight", "Aggregated"]


class ReplicaScheduling(Spec):
    closed = True

    replica_scheduling_type: Literal["Duplicated", "Divided"] = "Divided"
    replica_division_preference: Literal["Weighted", "Aggregated"] = "Weighted"
    weight_preference: WeightPreference = WeightPreference()
    generation: int = 0  # Changing it asks for a fresh division.
    failover: Failover | None = None

    @property
    def strategy(self) -> Division:
        if self.replica_scheduling_type == "Duplicated":
            return "Duplicated"
        if self.replica_division_preference == "Aggregated":
            return "Aggregated"
        return "DynamicWeight" if self.weight_preference.dynamic_weight else "StaticWeight"


class Capability(Spec):
    api_groups: list[str]
    resources: list[str]
    verbs: list[str]
    resource_names: list[str] = []

    def allows(self, verb: str, group: str, resource: str, name: str) -> bool:
        asked = (self.verbs, verb), (self.api_groups, group), (self.resources, resource)
        named = not self.resource_names or name in self.resource_names
        return named and all("*" in listed or value in listed for listed, value in asked)


class PlacementTarget(Spec):
    group: str = ""
    version: str = ""
    resource: Literal["clusters", "managedclusters", "deployers"]


class DeployerSpec(Spec):
    closed = True  # A misspelt limit would be none.

    type: str = Field(min_length=1)
    scope: Literal["", "Namespaced", "Cluster"] = "Namespaced"
    namespace: NamespaceName = ""
    service_account: ServiceAccount = ""
    capabilities: list[Capability] | None = None
    operator_ref: Reference | None = None
    placement_target: PlacementTarget | None = None
    repos: list[str] = []

    @model_validator(mode="after")
    def _operator_is_named(self) -> Self:
        if (ref := self.operator_ref) and not (ref.api_version and ref.kind and ref.name):
            raise ValueError("should have apiVersion, kind and name in operatorRef")
        return self


class LoneDeployerSpec(DeployerSpec):
    cluster: str = ""


class DeployerEntry(Spec):
    key: Annotated[str, matching(r"[a-z0-9][-a-z0-9]{0,62}/[a-z0-9][-a-z0-9.]*", "namespace/name")] = Field(
        min_length=1
    )
    spec: DeployerSpec


class DeployerSetSpec(Spec):
    closed = True

    default_deployer: str = ""
    deployers: list[DeployerEntry] = []

    @model_validator(mode="after")
    def _default_is_listed(self) -> Self:
        if self.default_deployer not in ("", *(entry.key for entry in self.deployers)):
            raise ValueError("should have the key of one of its deployers as defaultDeployer")
        return self


class Named(Spec):
    name: str


class Placement(Spec):
    clusters: list[Named] | None = None
    cluster_names: list[str] | None = None  # The earlier spelling.
    cluster_selector: Selector | None = None

    def selects(self, name: str, labels: Mapping[str, str]) -> bool:
        """Says whether a cluster is chosen. A list of names wins over the selector, even an empty list."""
        names = self.cluster_names if self.clusters is None else [each.name for each in self.clusters]
        if names is not None:
            return name in names
        return self.cluster_selector is not None and self.cluster_selector.matches(labels)


class Change(Spec):
    op: Literal["add", "remove", "replace"] = "replace"
    path: Pointer = Field(min_length=1)
    value: Json = Field(default=None, repr=False)


class ClusterOverride(Spec):
    cluster_name: str
    cluster_overrides: list[Change] = []


class FederatedSpec(Spec):
    closed = True  # A misspelt placement would select nothing.

    template: Object = Field(default={}, repr=False)
    placement: Placement = Placement()
    overrides: list[ClusterOverride] = []
    retain_replicas: bool = False

    @model_validator(mode="after")
    def _overrides_are_distinct(self) -> Self:
        lists = [[override.cluster_name for override in self.overrides]]
        lists += [[change.path for change in override.cluster_overrides] for override in self.overrides]
        if any(len(set(each)) < len(each) for each in lists):
            raise ValueError("should name each cluster once in overrides, and each path once for a cluster")
        return self


class Federated(Spec):
    """A KubeFed object holds a template, the clusters that get it, and how it differs on each."""

    api_version: str
    kind: str
    metadata: Object
    status: Json = None
    spec: FederatedSpec = FederatedSpec()


def is_federated(group: str, kind: str) -> bool:
    return group == "types.kubefed.io" and kind.startswith(FEDERATED_PREFIX)
