"""Per-object annotations: ours, Eno's, and other tools' equivalents, read into one policy."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from reconciler.api.data import Object
from reconciler.api.durations import parse_duration
from reconciler.api.overrides import Override, parse_overrides

PREFIX = "reconciler.gitops/"
_ENO = "eno.azure.io/"
_FLUX = "kustomize.toolkit.fluxcd.io/"
_ARGO = "argocd.argoproj.io/"

# Our marks on a live object.
REPO_LABEL = PREFIX + "repo"
BUNDLE_MARK = PREFIX + "bundle"
INTENT_MARK = PREFIX + "applied"
RELEASE_NAME_MARK = PREFIX + "release-name"  # Only where a chart keeps the name of a former folder.
MARKS = (BUNDLE_MARK, INTENT_MARK, RELEASE_NAME_MARK)

# Labels of the daemon's own objects, which no repository may declare, take over or patch.
LEDGER_LABEL, INSTANCE_LABEL = PREFIX + "ledger", PREFIX + "instance"
CHALLENGER_LABEL = PREFIX + "challenger"  # On a ledger's head, while another writer asks to take it over.

# (annotation, one of its comma-separated values) -> (our annotation, its value)
_EQUIVALENTS = {
    ("helm.sh/resource-policy", "keep"): ("deletion-strategy", "orphan"),
    (_FLUX + "prune", "disabled"): ("deletion-strategy", "orphan"),
    (_FLUX + "force", "enabled"): ("recreate", "true"),
    (_FLUX + "ssa", "ifnotpresent"): ("disable-updates", "true"),
    (_FLUX + "ssa", "ignore"): ("disable-reconciliation", "true"),
    (_FLUX + "reconcile", "disabled"): ("disable-reconciliation", "true"),
    (_ARGO + "sync-options", "prune=false"): ("deletion-strategy", "orphan"),
    (_ARGO + "sync-options", "delete=false"): ("deletion-strategy", "orphan"),
    (_ARGO + "sync-options", "prune=confirm"): ("allow-deletion", "false"),
    (_ARGO + "sync-options", "delete=confirm"): ("allow-deletion", "false"),
    (_ARGO + "sync-options", "force=true"): ("recreate", "true"),
    ("client.lifecycle.config.k8s.io/deletion", "detach"): ("deletion-strategy", "orphan"),
    ("client.lifecycle.config.k8s.io/mutation", "ignore"): ("disable-updates", "true"),
    ("cli-utils.sigs.k8s.io/on-remove", "keep"): ("deletion-strategy", "orphan"),
    ("kapp.k14s.io/delete-strategy", "orphan"): ("deletion-strategy", "orphan"),
    ("objectset.rio.cattle.io/prune", "false"): ("deletion-strategy", "orphan"),
    ("kapp.k14s.io/update-strategy", "skip"): ("disable-updates", "true"),
    ("kapp.k14s.io/update-strategy", "fallback-on-replace"): ("recreate", "true"),
}
_RENAMED = {_ARGO + "sync-wave": "readiness-group"}
_FOREIGN_KEYS = {key for key, _ in _EQUIVALENTS}
# A typo in one of these would otherwise cost the object that it was meant to protect.
_GUARD_VALUES = {
    "helm.sh/resource-policy": ("keep",),
    _FLUX + "prune": ("disabled", "enabled"),
    _FLUX + "force": ("disabled", "enabled"),
    _FLUX + "reconcile": ("disabled", "enabled"),
    _FLUX + "ssa": ("override", "merge", "ifnotpresent", "ignore"),
    "client.lifecycle.config.k8s.io/deletion": ("detach",),
    "cli-utils.sigs.k8s.io/on-remove": ("keep",),
    "kapp.k14s.io/delete-strategy": ("orphan",),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    reconcile_interval: float | None = None
    readiness: tuple[tuple[str, str], ...] = ()  # (name, CEL expression)
    readiness_group: int = 0
    deletion_group: int | None = None
    deletion_strategy: str = ""
    allow_deletion: bool | None = None  # None leaves it to the kind.
    disable_updates: bool = False
    disable_reconciliation: bool = False
    replace: bool = False
    recreate: bool = False
    adopt: bool = False
    shared: bool = False
    fail_open: bool = False
    overrides: tuple[Override, ...] = ()

    @property
    def keep(self) -> bool:
        return self.deletion_strategy == "orphan" or self.disable_reconciliation


DEFAULT_POLICY = Policy()


class AnnotationError(ValueError):
    def __init__(self, key: str, problem: str, remedy: str = "correct it") -> None:
        super().__init__(f"annotation {key} {problem}")
        self.key, self.remedy = key, remedy


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError('should be "true" or "false"')
    return text.lower() == "true"


def _go_bool(text: str) -> bool:
    return _switch({"1": "true", "t": "true", "0": "false", "f": "false"}.get(text.lower(), text))


def _integer(text: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        raise ValueError("should be a whole number")
    return int(text)


def _interval(text: str) -> float:
    return max(1.0, parse_duration(text))


def _strategy(text: str) -> str:
    if text.lower() not in ("orphan", "foreground"):
        raise ValueError("should be orphan or foreground")
    return text.lower()


def _overrides(text: str) -> tuple[Override, ...]:
    overrides = parse_overrides(text)
    for path in (override.path for override in overrides):
        if path[:2] == ("metadata", "annotations") and str(path[-1]).startswith((PREFIX, _ENO)):
            raise ValueError(f"may not set {path[-1]}, which is read before overrides apply")
    return overrides


_PARSERS: dict[str, Callable[[str], Any]] = {
    "reconcile-interval": _interval,
    "use-default-reconcile-interval": _switch,
    "readiness-group": _integer,
    "deletion-group": _integer,
    "deletion-strategy": _strategy,
    "allow-deletion": _switch,
    "disable-updates": _switch,
    "disable-reconciliation": _switch,
    "replace": _switch,
    "recreate": _switch,
    "adopt": _switch,
    "shared": _switch,
    "fail-open": _go_bool,
    "overrides": _overrides,
}


def read_policy(metadata: Object) -> Policy:
    """Raises AnnotationError."""
    fields: dict[str, Any] = {}
    checks = {}
    for key, name, text in _settings(metadata):
        if name in _PARSERS:
            try:
                value = _PARSERS[name](text.strip())
            except ValueError as error:
                raise AnnotationError(key, str(error)) from None
            if fields.get(field := name.replace("-", "_")) != "orphan":  # Keeping wins over all else.
                fields[field] = value
        elif name == "readiness" or name.startswith("readiness-"):
            if re.fullmatch(r"\s*[-+]?\d+\s*", text):  # Valid CEL, which would never be ready.
                raise AnnotationError(key, "is a number, not a check", "did you mean readiness-group?")
            checks[key] = text
        else:
            close = difflib.get_close_matches(name, [*_PARSERS, "readiness"], n=1)
            remedy = f"did you mean {close[0]}?" if close else f"use one of {', '.join(sorted(_PARSERS))}"
            raise AnnotationError(key, "is unknown", remedy)
    if fields.pop("use_default_reconcile_interval", False):
        fields.setdefault("reconcile_interval", 300.0)
    return Policy(readiness=tuple(sorted(checks.items())), **fields) if fields or checks else DEFAULT_POLICY


def is_the_daemons(metadata: Object) -> bool:
    return not {LEDGER_LABEL, INSTANCE_LABEL}.isdisjoint(metadata.get("labels") or ())


def asks_to_be_kept(metadata: Object) -> bool:
    """For live objects. One whose annotations cannot be understood is kept too."""
    try:
        return read_policy(metadata).keep
    except AnnotationError:
        return True


def _settings(metadata: Object) -> Iterator[tuple[str, str, str]]:
    """(annotation, our name for it, its value), with ours last so that they win."""
    annotations: Mapping[str, str] = metadata.get("annotations") or {}
    labels: Mapping[str, str] = metadata.get("labels") or {}  # Flux reads labels too.
    for key, text in (*labels.items(), *annotations.items()):
        if key in _RENAMED:
            yield key, _RENAMED[key], text
        elif key in _FOREIGN_KEYS:
            values = text.replace(" ", "").strip().lower().split(",")
            if key in _GUARD_VALUES and text and values[0] not in _GUARD_VALUES[key]:
                raise AnnotationError(key, f"should be {' or '.join(_GUARD_VALUES[key])}")
            if key == _ARGO + "sync-options":
                _check_argo_guards(key, values)
            yield from ((key, *_EQUIVALENTS[key, value]) for value in values if (key, value) in _EQUIVALENTS)
    for prefix in (_ENO, PREFIX):
        for key, text in annotations.items():
            if key.startswith(prefix) and key not in MARKS:
                yield key, key.removeprefix(prefix), text


def _check_argo_guards(key: str, options: list[str]) -> None:
    for name, _, value in (option.partition("=") for option in options):
        if name in ("prune", "delete") and value not in ("true", "false", "confirm"):
            raise AnnotationError(key, f"should set {name.title()} to false or confirm")
