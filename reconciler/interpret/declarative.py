"""Reads an Interpreter document, which gives each operation as field paths and CEL (docs/interpreters.md)."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import Field

from reconciler.api.config import Resource
from reconciler.api.data import Json, Object, clone, dig
from reconciler.api.schema import Spec, matching, parse
from reconciler.api.yaml_reader import Document
from reconciler.interpret import pods
from reconciler.interpret.expressions import Expression, Readable, Template, Values, Writable
from reconciler.interpret.health import (
    UNOBSERVED,
    Health,
    Status,
    conditions,
    from_condition,
    is_stale,
    unreliable_status,
)
from reconciler.interpret.operations import InterpreterError
from reconciler.interpret.results import replica_count
from reconciler.interpret.rules import DeclaredRule, Rule, Target, one_or_more
from reconciler.interpret.statuses import StatusRule

_WAITING = Health("Progressing", "its controller has not reported it healthy")


class HealthCase(Spec):
    """One case of a health rule. It applies if its condition, reason and expression all hold. Each is optional."""

    status: Status
    condition: Annotated[str, matching(r"[^=\s]+(=(True|False|Unknown))?", "like Ready or Ready=False")] = ""
    reason: Annotated[list[str], one_or_more] = []
    when: Expression | None = None
    message: Template | None = None

    def judge(self, obj: Object, found: dict[str, Object]) -> Health | None:
        name, _, wanted = self.condition.partition("=")
        condition = found.get(name) if name else None
        if name and str(dig(condition, "status")) != (wanted or "True"):
            return None
        if self.reason and not any(fnmatchcase(str(dig(condition, "reason")), each) for each in self.reason):
            return None
        if self.when and not _truth(self.when(obj)):
            return None
        if self.status != "Suspended" and is_stale(obj, condition):
            return UNOBSERVED
        if self.message and (message := self.message(obj)):
            return Health(self.status, message)
        if condition and self.status != "Healthy":
            return from_condition(self.status, condition)
        return Health(self.status)


def _truth(value: Json) -> bool:
    if value is not None and not isinstance(value, bool):
        raise InterpreterError("`when` and `holdsData` should give true or false")
    return bool(value)


class Replicas(Spec):
    count: Values
    default: int = 1
    template: Annotated[list[Values], one_or_more] = []

    def read(self, obj: Object) -> tuple[int, Object | None]:
        counts = self.count(obj)
        template = next((each for values in self.template for each in values(obj)), None)
        return sum(map(replica_count, counts)) if counts else self.default, _requirements(template)


def _pod_spec(template: Json) -> Object:
    """Returns the spec of a pod template. A pod spec is accepted too."""
    spec = dig(template, "spec") or template
    return spec if isinstance(spec, dict) else {}


def _requirements(template: Json) -> Object | None:
    return pods.requirements(_pod_spec(template))


class Retained(Spec):
    """A field whose live value is kept when the object is updated."""

    path: Writable
    only_if: dict[Readable, str] = {}
    merge: bool = False
    overrides_git: bool = False

    def applies(self, desired: Object) -> bool:
        return all(path.first(desired) == value for path, value in self.only_if.items())

    def matters(self, desired: Object) -> bool:
        """Whether the field needs retaining. Server-side apply already leaves alone what Git does not set."""
        stated = self.path.find(desired)
        at_stake = stated if self.overrides_git else [value for value in stated if value in ("", [], {})]
        return bool(at_stake) and self.applies(desired)

    def keep(self, desired: Object, observed: Object) -> None:
        for parent, name, value in self.path.pair(desired, observed):
            if self.merge:
                stated = parent.get(name) or []
                names = {item.get("name") for item in stated}
                value = stated + [item for item in value if item.get("name") not in names]
            parent[name] = clone(value)


class Reference(Spec):
    api_version: str = "v1"
    kind: str
    name: Annotated[list[Values], one_or_more]

    def find(self, obj: Object) -> list[Object]:
        base = {"apiVersion": self.api_version, "kind": self.kind, "namespace": _namespace(obj)}
        return [base | {"name": name} for values in self.name for name in values(obj) if name]


def _namespace(obj: Object) -> str:
    return dig(obj, "metadata", "namespace") or "default"


class Dependencies(Spec):
    pods: Annotated[list[Values], one_or_more] = []
    references: list[Reference] = []
    without: list[Reference] = Field([], alias="except")

    def find(self, obj: Object) -> list[Object]:
        specs = [_pod_spec(template) for values in self.pods for template in values(obj)]
        found = [each for spec in specs for each in pods.dependencies(spec, _namespace(obj))]
        found += [each for reference in self.references for each in reference.find(obj)]
        excepted = [each for reference in self.without for each in reference.find(obj)]
        return [each for each in found if each not in excepted]


class Operations(Spec):
    """The `spec` of an Interpreter."""

    closed = True

    target: Target
    health: list[HealthCase] | None = None
    replicas: Replicas | None = None
    components: Values | None = None
    revise: Writable | None = None
    retain: list[Retained] | None = None
    dependencies: Dependencies | None = None
    status: StatusRule | None = None
    holds_data: Expression | None = None

    def rules(self) -> Iterator[tuple[str, Rule]]:
        if self.health is not None:
            yield "health", Rule(self._health)
        if self.replicas:
            yield "replicas", Rule(self.replicas.read)
        if self.components:
            yield "components", Rule(self._components)
        if self.revise:
            yield "revise", Rule(self._revise)
        if (fields := self.retain) is not None:
            yield "retain", Rule(self._retain, matters=lambda obj: any(each.matters(obj) for each in fields))
        if self.dependencies:
            yield "dependencies", Rule(self.dependencies.find)
        if self.status:
            yield "status", Rule(self.status.reflect)
            yield "aggregate", Rule(self.status.aggregate)
        if (holds_data := self.holds_data) is not None:
            yield "holdsData", Rule(lambda obj: _truth(holds_data(obj)))

    def _health(self, obj: Object) -> Health:
        early = unreliable_status(obj)
        found = conditions(obj.get("status"))
        for case in self.health or ():
            # A suspended controller never catches up, so that one case is judged even from a stale status.
            decidable = early is None or (early is UNOBSERVED and case.status == "Suspended")
            if decidable and (verdict := case.judge(obj, found)):
                return verdict
        return early or _WAITING

    def _components(self, obj: Object) -> list[Object]:
        assert self.components
        return [
            {
                "name": part.get("name"),
                "replicas": replica_count(part.get("replicas", 1)),
                "replicaRequirements": _requirements(part.get("template")),
            }
            for part in self.components(obj)
        ]

    def _revise(self, obj: Object, replicas: int) -> Object:
        assert self.revise
        revised: Object = clone(obj)
        self.revise.put(revised, replicas)
        return revised

    def _retain(self, desired: Object, observed: Object) -> Object:
        result: Object = clone(desired)
        for retained in self.retain or ():
            if retained.applies(desired):
                retained.keep(result, observed)
        return result


class Interpreter(Resource):
    spec: Operations


def spec_key(operation: str) -> str:
    """Returns the key of an Interpreter's `spec` that holds an operation's rule."""
    return "status" if operation == "aggregate" else operation


def declared_rules(document: Document) -> Iterator[DeclaredRule]:
    """Yields the rules of an Interpreter document. Raises InputErrors."""
    spec = parse(Interpreter, document, []).spec
    for operation, rule in spec.rules():
        yield DeclaredRule(spec.target, operation, rule, document, ("spec", spec_key(operation)))
