"""The rules that come with the product. A file of `library/` is read when a kind of its group is first met.

A file serves the API group that it is named after, and the groups below that. `core.yaml` serves `v1`.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path

from reconciler.api.yaml_reader import Document, read_documents
from reconciler.interpret import data_kinds, declarative
from reconciler.interpret.builtin_health import BUILTIN_HEALTH
from reconciler.interpret.clustered_kinds import CLUSTERED_KINDS
from reconciler.interpret.rules import Rule, Target

LIBRARY = Path(__file__).with_name("library")


def shipped_rule(api_version: str, kind: str, operation: str) -> Rule | None:
    group = api_version.rpartition("/")[0]
    if operation == "holdsData":
        condition = data_kinds.shipped_condition(group, kind)
        return Rule(condition) if condition else None
    code = (
        BUILTIN_HEALTH.get((group, kind))
        if operation == "health"
        else CLUSTERED_KINDS.get((group, kind, operation))
    )
    if code:
        return Rule(code)
    key, labels = declarative.spec_key(operation), (group or "core").split(".")
    domains = _files().keys() & {".".join(labels[start:]) for start in range(len(labels))}
    candidates = [
        (closeness, document)
        for domain in sorted(domains)
        for target, document in _documents(domain)
        if key in document.value["spec"] and (closeness := target.closeness(api_version, kind))
    ]
    if not candidates:
        return None
    document = max(candidates, key=lambda candidate: candidate[0])[1]
    # Only the part that was asked for is compiled, so CEL is loaded only when it is about to run.
    part = {name: document.value["spec"][name] for name in ("target", key)}
    entries = declarative.entries(replace(document, value=document.value | {"spec": part}))
    return next(entry.rule for entry in entries if entry.operation == operation)


@cache
def _files() -> dict[str, Path]:
    files = {path.stem: path for path in LIBRARY.glob("*.yaml")}
    return files | {"upbound.io": files["crossplane.io"]}  # Upbound's providers are Crossplane's.


@cache
def _documents(domain: str) -> list[tuple[Target, Document]]:
    path = _files()[domain]
    documents = read_documents(path.read_bytes(), path.name)
    return [(Target.model_validate(document.value["spec"]["target"]), document) for document in documents]
