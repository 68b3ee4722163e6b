"""The Interpreter document: each operation as field paths and CEL (docs/interpreters.md)."""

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
from reconciler.interpret.health import UNSEEN, Health, Status, conditions, explain, trails, unsettled
from reconciler.interpret.operations import InterpreterError
from reconciler.interpret.results import whole
from reconciler.interpret.rules import Entry, Rule, Target, one_or_more
from reconciler.interpret.statuses import StatusRule

_WAITING = Health("Progressing", "its controller has not reported it healthy")


class HealthCase(Spec):
    """It applies if its condition, with one of its reasons, and its expression hold. Each is optional."""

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
        if self.status != "Suspended" and trails(obj, condition):
            return UNSEEN
        if self.message and (message := self.message(obj)):
            return Health(self.status, message)
        return (
            explain(self.status, condition) if condition and self.status != "Healthy" else Health(self.status)
        )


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
        return sum(map(whole, counts)) if counts else self.default, _requirements(template)


def _pod_spec(template: Json) -> Object:
    """A pod template, or a pod spec itself."""
    spec = dig(template, "spec") or template
    return spec if isinstance(spec, dict) else {}


def _requirements(template: Json) -> Object | None:
    return pods.requirements(_pod_spec(template))


class Retained(Spec):
    path: Writable
    only_if: dict[Readable, str] = {}
    merge: bool = False
    overrides_git: bool = False

    def applies(self, desired: Object) -> bool:
        return all(path.first(desired) == value for path, value in self.only_if.items())

    def matters(self, desired: Object) -> bool:
        """Server-side apply already leaves alone what Git does not set."""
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
        templates = [template for values in self.pods for template in values(obj)]
        found = [
            each for template in templates for each in pods.dependencies(_pod_spec(template), _namespace(obj))
        ]
        found += [each for reference in self.references for each in reference.find(obj)]
        excepted = [each for reference in self.without for each in reference.find(obj)]
        return [each for each in found if each not in excepted]


class Operations(Spec):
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
        if (retained := self.retain) is not None:
            yield (
                "retain",
                Rule(self._retain, matters=lambda obj: any(each.matters(obj) for each in retained)),
            )
        if self.dependencies:
            yield "dependencies", Rule(self.dependencies.find)
        if self.status:
            yield "status", Rule(self.status.reflect)
            yield "aggregate", Rule(self.status.aggregate)
        if (holds_data := self.holds_data) is not None:
            yield "holdsData", Rule(lambda obj: _truth(holds_data(obj)))

    def _health(self, obj: Object) -> Health:
        early, found = unsettled(obj), conditions(obj.get("status"))
        for case in self.health or ():
            # A controller that is suspended does not catch up, so that alone is told from a stale status.
            if (not early or (early is UNSEEN and case.status == "Suspended")) and (
                verdict := case.judge(obj, found)
            ):
                return verdict
        return early or _WAITING

    def _components(self, obj: Object) -> list[Object]:
        assert self.components
        return [
            {
                "name": part.get("name"),
                "replicas": whole(part.get("replicas", 1)),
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
    return "status" if operation == "aggregate" else operation


def entries(document: Document) -> Iterator[Entry]:
    """Raises InputErrors."""
    spec = parse(Interpreter, document, []).spec
    for operation, rule in spec.rules():
        yield Entry(spec.target, operation, rule, document, ("spec", spec_key(operation)))
