"""Makes rules of other tools' Lua scripts: Karmada's customizations, and Argo CD's health checks."""

from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from pathlib import PurePosixPath
from typing import get_args

from reconciler.api.config import Resource
from reconciler.api.data import Json, Object
from reconciler.api.errors import InputError, InputErrors
from reconciler.api.schema import Spec, parse
from reconciler.api.yaml_reader import Document, decode
from reconciler.interpret.health import HEALTHY, Health, Status, standard_health
from reconciler.interpret.operations import InterpreterError
from reconciler.interpret.results import restore_empties
from reconciler.interpret.rules import DeclaredRule, Rule, Target
from reconciler.interpret.scripts import Script
from reconciler.runtime.workers import WorkerPool

_UNDOTTED_GROUPS = ("_", "apps", "autoscaling", "batch", "extensions", "policy")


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
    """Karmada's ResourceInterpreterCustomization, which has a Lua function for each operation."""

    spec: _Body


def karmada_rules(document: Document, pool: WorkerPool) -> Iterator[DeclaredRule]:
    """Yields the rules of a customization. Raises InputErrors, also for a script that does not compile."""
    spec = parse(Customization, document, []).spec
    for key, block in spec.customizations.model_dump(by_alias=True).items():
        if not block or not (source := block["luaScript"]).strip():
            continue
        from reconciler.interpret.lua.vm import syntax_error

        at = ("spec", "customizations", key)
        if reason := syntax_error(source):
            problem = f"the script does not compile ({reason})"
            raise InputErrors([document.error((*at, "luaScript"), problem, remedy="correct it")])
        operation, adapter = _OPERATIONS[key]
        rule = Rule(partial(adapter, Script(source, pool)), blocks=True)
        yield DeclaredRule(spec.target, operation, rule, document, at)


def _call_for_table(function: str, script: Script, *arguments: Json, references: int = 0) -> Json:
    """Calls a function that returns a table. The first `references` arguments tell what an empty one in it is."""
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
    return _call_for_table("GetDependencies", script, obj) or []


def _aggregate(script: Script, obj: Object, items: list[Object] | None) -> Json:
    return _call_for_table("AggregateStatus", script, obj, items and [_as_go_sends(item) for item in items])


def _as_go_sends(item: Object) -> Object:
    """Gives a cluster's status item the fields that Karmada's Go type would marshal."""
    fields = ("clusterName", "applied", "appliedMessage", "health")
    present = {name: item[name] for name in fields if item.get(name)}
    return {"clusterName": "", "status": item.get("status")} | present


_OPERATIONS: dict[str, tuple[str, Callable[..., Json]]] = {
    "retention": ("retain", partial(_call_for_table, "Retain", references=2)),
    "replicaResource": ("replicas", _replicas),
    "componentResource": ("components", _components),
    "replicaRevision": ("revise", partial(_call_for_table, "ReviseReplica", references=1)),
    "statusReflection": ("status", partial(_call_for_table, "ReflectStatus")),
    "statusAggregation": ("aggregate", _aggregate),
    "healthInterpretation": ("health", _health),
    "dependencyInterpretation": ("dependencies", _dependencies),
}


class ArgoScripts:
    """Holds Argo CD's health scripts, from folders named `<group>/<Kind>`, where `_` matches anything.

    As in Argo CD, a script is compiled when it is first used, so a broken one affects only its kind.
    """

    def __init__(self, scripts: Mapping[str, bytes], pool: WorkerPool) -> None:
        self._rules: dict[str, Rule] = {}
        for path, data in sorted(scripts.items()):
            script = Script(decode(data, path), pool)
            if (key := _argo_key(path)) in self._rules:
                raise InputError(path, None, "another script is for the same kind", remedy="keep one")
            self._rules[key] = Rule(partial(_argo_health, script), blocks=True)
        self._patterns = sorted(key for key in self._rules if "*" in key)

    def find(self, group: str, kind: str) -> Rule | None:
        name = f"{group}/{kind}"
        matching = (pattern for pattern in self._patterns if fnmatchcase(name, pattern))
        return self._rules.get(name) or self._rules.get(next(matching, ""))


def _argo_key(path: str) -> str:
    """Returns a script's `group/Kind`. A core kind has no group folder, and any custom group has a dot."""
    folder = PurePosixPath(path).parent
    group = folder.parent.name
    return f"{group if '.' in group or group in _UNDOTTED_GROUPS else ''}/{folder.name}".replace("_", "*")


def _argo_health(script: Script, obj: Object) -> Health:
    result = script.call(None, obj)[0]
    if result in (None, {}):  # To Argo CD that is no opinion, and holds nothing up.
        return standard_health(obj)
    if not isinstance(result, dict):
        raise InterpreterError("the script should return a table with a status")
    fields = {name.lower(): value for name, value in sorted(result.items())}  # Go's JSON ignores case.
    if fields.get("status") not in get_args(Status):
        return Health("Unknown", "Lua returned an invalid health status")  # Argo CD's own answer.
    return Health(fields["status"], str(fields.get("message", "")))
