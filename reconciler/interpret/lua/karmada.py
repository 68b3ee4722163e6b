"""Karmada's ResourceInterpreterCustomization: a Lua function for each operation."""

from collections.abc import Callable, Iterator
from functools import partial

from reconciler.api.config import Resource
from reconciler.api.data import Json, Object
from reconciler.api.errors import InputErrors
from reconciler.api.schema import Spec, parse
from reconciler.api.yaml_reader import Document
from reconciler.interpret.empties import restore_empties
from reconciler.interpret.errors import InterpreterError
from reconciler.interpret.health import HEALTHY, Health
from reconciler.interpret.rules import Entry, Rule, Target
from reconciler.interpret.scripts import Script
from reconciler.runtime.workers import WorkerPool


class _Lua(Spec):
    closed = True

    lua_script: str = ""


class _Customizations(Spec):
    retention: _Lua | None = None
    replica_resource: _Lua | None = None
    component_resource: _Lua | None = None
    replica_revision: _Lua | None = None
    status_reflection: _Lua | None = None
    status_aggregation: _Lua | None = None
    health_interpretation: _Lua | None = None
    dependency_interpretation: _Lua | None = None


class _Body(Spec):
    closed = True

    target: Target
    customizations: _Customizations


class Customization(Resource):
    spec: _Body


def entries(document: Document, pool: WorkerPool) -> Iterator[Entry]:
    """Raises InputErrors, also for a script that does not compile."""
    spec = parse(Customization, document, []).spec
    for key, block in spec.customizations.model_dump(by_alias=True).items():
        if not block or not (source := block["luaScript"]).strip():
            continue
        from reconciler.interpret.lua.machine import syntax_error

        at = ("spec", "customizations", key)
        if reason := syntax_error(source):
            problem = f"the script does not compile ({reason})"
            raise InputErrors([document.error((*at, "luaScript"), problem, remedy="correct it")])
        operation, adapter = _OPERATIONS[key]
        rule = Rule(partial(adapter, Script(source, pool)), blocks=True)
        yield Entry(spec.target, operation, rule, document, at)


def _table(function: str, script: Script, *arguments: Json, references: int = 0) -> Json:
    """`references`: how many of the arguments tell what an empty table in the result is."""
    result = script.call(function, *arguments)[0]
    if not isinstance(result, dict | list):
        raise InterpreterError(f"{function} should return a table")
    return restore_empties(result, *arguments[:references])


def _health(script: Script, obj: Object) -> Health:
    healthy = script.call("InterpretHealth", obj)[0]
    if not isinstance(healthy, bool):
        raise InterpreterError("InterpretHealth should return true or false")
    return HEALTHY if healthy else Health("Progressing", "its interpreter does not find it healthy")


def _replicas(script: Script, obj: Object) -> tuple[int, Json]:
    count, requirements = script.call("GetReplicas", obj)
    if type(count) not in (int, float):
        raise InterpreterError("GetReplicas should return a number")
    return int(count), restore_empties(requirements)


def _components(script: Script, obj: Object) -> Json:
    result = restore_empties(script.call("GetComponents", obj)[0])
    return [] if result in (None, {}) else result


def _dependencies(script: Script, obj: Object) -> Json:
    return _table("GetDependencies", script, obj) or []


def _aggregate(script: Script, obj: Object, items: list[Object] | None) -> Json:
    return _table("AggregateStatus", script, obj, items and [_as_go_sends(item) for item in items])


def _as_go_sends(item: Object) -> Object:
    fields = ("clusterName", "applied", "appliedMessage", "health")
    return {"clusterName": "", "status": item.get("status")} | {
        name: item[name] for name in fields if item.get(name)
    }


_OPERATIONS: dict[str, tuple[str, Callable[..., Json]]] = {
    "retention": ("retain", partial(_table, "Retain", references=2)),
    "replicaResource": ("replicas", _replicas),
    "componentResource": ("components", _components),
    "replicaRevision": ("revise", partial(_table, "ReviseReplica", references=1)),
    "statusReflection": ("status", partial(_table, "ReflectStatus")),
    "statusAggregation": ("aggregate", _aggregate),
    "healthInterpretation": ("health", _health),
    "dependencyInterpretation": ("dependencies", _dependencies),
}
