"""The user's own interpreters, in any of the three forms."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from reconciler.api.data import dig
from reconciler.api.errors import InputError, InputErrors, ReconcilerError, location
from reconciler.api.yaml_reader import Document
from reconciler.interpret import declarative
from reconciler.interpret.lua import karmada
from reconciler.interpret.lua.argo import ArgoScripts
from reconciler.interpret.rules import Entry, Rule
from reconciler.runtime.workers import WorkerPool

DOCUMENT_KINDS = ("Interpreter", "ResourceInterpreterCustomization")


class UserRules:
    def __init__(
        self, documents: Sequence[Document], argo_scripts: Mapping[str, bytes], pool: WorkerPool
    ) -> None:
        self._argo = ArgoScripts(argo_scripts, pool)
        self._entries: list[Entry] = []
        errors: list[ReconcilerError] = []
        for document in documents:
            scripted = dig(document.value, "kind") == "ResourceInterpreterCustomization"
            try:
                self._entries += (
                    karmada.entries(document, pool) if scripted else declarative.entries(document)
                )
            except InputErrors as found:
                errors += found.errors
        if errors := errors + _clashes(self._entries):
            raise InputErrors(errors)

    def find(self, api_version: str, kind: str, operation: str) -> list[Rule]:
        """All that apply for dependencies. Otherwise the closest, and a document before a folder."""
        entries = [entry for entry in self._entries if entry.operation == operation]
        matching = [entry for entry in entries if entry.target.closeness(api_version, kind)]
        matching.sort(key=lambda entry: -entry.target.closeness(api_version, kind))
        # The user asked for this retention, so it holds whatever Git sets.
        rules = [replace(entry.rule, matters=lambda _: True) for entry in matching]
        if operation == "health" and (script := self._argo.find(api_version.rpartition("/")[0], kind)):
            rules.append(script)
        return rules if operation == "dependencies" else rules[:1]


def _clashes(entries: Iterable[Entry]) -> list[InputError]:
    first: dict[tuple[str, str, str], Entry] = {}
    errors = []
    for entry in entries:
        for kind in entry.target.kind:
            earlier = first.setdefault((entry.target.api_version, kind, entry.operation), entry)
            if earlier is not entry and entry.operation != "dependencies":
                where = location(earlier.document.path, earlier.document.locate(earlier.at)[0])
                problem = f"{kind} already has a {entry.operation} rule, at {where}"
                errors.append(entry.document.error(entry.at, problem, remedy="keep one"))
    return errors
