"""The interface: for each kind and operation the user's rule wins, then the shipped one."""

from collections.abc import Mapping, Sequence

from reconciler.interpret.builtin_health import BUILTIN_HEALTH
from reconciler.interpret.errors import InterpreterError
from reconciler.interpret.health import Health, standard_health
from reconciler.model.data import Object
from reconciler.model.yaml_reader import Document

__all__ = ["Health", "InterpreterError", "Interpreters"]


class Interpreters:
    """So far only built-in health: every other operation gives its answer for a kind with no rule."""

    def __init__(self, documents: Sequence[Document] = (), argo_scripts: Mapping[str, bytes] = {}) -> None:
        if documents or argo_scripts:
            raise InterpreterError("this version does not run users' interpreters")

    def has(self, api_version: str, kind: str, operation: str) -> bool:
        return operation == "health" and (api_version.rpartition("/")[0], kind) in BUILTIN_HEALTH

    def blocks(self, api_version: str, kind: str) -> bool:
        return False

    def health(self, obj: Object) -> Health:
        rule = BUILTIN_HEALTH.get((obj["apiVersion"].rpartition("/")[0], obj["kind"]), standard_health)
        return rule(obj)

    def retains(self, obj: Object) -> bool:
        return False

    def retain(self, desired: Object, observed: Object) -> Object:
        return desired

    def dependencies(self, obj: Object) -> list[Object]:
        return []

    def status(self, obj: Object) -> Object | None:
        return obj.get("status")

    def aggregate(self, obj: Object, items: Sequence[Object] | None) -> Object:
        return obj

    def summarise(self, obj: Object, items: Sequence[Object]) -> str:
        return ""

    def close(self) -> None:
        pass
