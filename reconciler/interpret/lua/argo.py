"""Argo CD's health scripts, in folders named `<group>/<Kind>`, where `_` matches anything."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import partial
from pathlib import PurePosixPath
from typing import get_args

from reconciler.api.data import Object
from reconciler.api.errors import InputError
from reconciler.api.yaml_reader import decode
from reconciler.interpret.errors import InterpreterError
from reconciler.interpret.health import Health, Status, standard_health
from reconciler.interpret.rules import Rule
from reconciler.interpret.scripts import Script
from reconciler.runtime.workers import WorkerPool

_UNDOTTED_GROUPS = ("_", "apps", "autoscaling", "batch", "extensions", "policy")


class ArgoScripts:
    """As in Argo CD, a script is compiled when it is first used, so a broken one affects only its kind."""

    def __init__(self, scripts: Mapping[str, bytes], pool: WorkerPool) -> None:
        self._rules: dict[str, Rule] = {}
        for path, data in sorted(scripts.items()):
            script = Script(decode(data, path), pool)
            if (key := _key(path)) in self._rules:
                raise InputError(path, None, "another script is for the same kind", remedy="keep one")
            self._rules[key] = Rule(partial(_health, script), blocks=True)
        self._patterns = sorted(key for key in self._rules if "*" in key)

    def find(self, group: str, kind: str) -> Rule | None:
        name = f"{group}/{kind}"
        matching = (pattern for pattern in self._patterns if fnmatchcase(name, pattern))
        return self._rules.get(name) or self._rules.get(next(matching, ""))


def _key(path: str) -> str:
    """A kind of the core group has no group folder. The name of any custom group has a dot."""
    folder = PurePosixPath(path).parent
    group = folder.parent.name
    return f"{group if '.' in group or group in _UNDOTTED_GROUPS else ''}/{folder.name}".replace("_", "*")


def _health(script: Script, obj: Object) -> Health:
    result = script.call(None, obj)[0]
    if result in (None, {}):  # To Argo CD that is no opinion, and holds nothing up.
        return standard_health(obj)
    if not isinstance(result, dict):
        raise InterpreterError("the script should return a table with a status")
    fields = {name.lower(): value for name, value in sorted(result.items())}  # Go's JSON ignores case.
    if fields.get("status") not in get_args(Status):
        return Health("Unknown", "Lua returned an invalid health status")  # Argo CD's own answer.
    return Health(fields["status"], str(fields.get("message", "")))
