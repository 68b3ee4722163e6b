"""Merges a bundle's options for one cluster: the base, its customizations, then the GitRepo's overrides."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from reconciler.api.config import GitRepoSpec
from reconciler.api.data import deep_merge
from reconciler.api.fleet import Customization, FleetFile, Options, ValuesFrom
from reconciler.api.release import checked_type
from reconciler.api.schema import Spec

S = TypeVar("S", bound=Spec)


def _reference(entry: ValuesFrom) -> Hashable:
    return tuple(
        ref and (ref.namespace, ref.name, ref.key) for ref in (entry.config_map_key_ref, entry.secret_key_ref)
    )


_LIST_KEYS: dict[str, Callable[[Any], Hashable]] = {
    "compare_patches": lambda patch: (patch.api_version, patch.kind, patch.namespace, patch.name),
    "downstream_resources": lambda resource: (resource.kind.lower(), resource.name),
    "health_check_exprs": checked_type,
    "values_from": _reference,
}


def options_for(bundle: FleetFile, customizations: Sequence[Customization], repo: GitRepoSpec) -> Options:
    base = Options.model_construct(**{name: getattr(bundle, name) for name in Options.model_fields})
    given = repo.correct_drift  # Fleet exports `enabled: false` as `{}`, which must override nothing.
    if given is not None and (
        (given.enabled and "enabled" in given.model_fields_set) or base.correct_drift is None
    ):
        base = base.model_copy(update={"correct_drift": given})
    base = base.model_copy(
        update={"force_sync_generation": repo.force_sync_generation or base.force_sync_generation}
    )
    for customization in customizations:
        base = _merge(base, customization)
    overrides = {
        "namespace": repo.target_namespace or base.namespace,
        "keep_resources": repo.keep_resources or base.keep_resources,
        "delete_namespace": repo.delete_namespace or base.delete_namespace,
    }
    return base.model_copy(update=overrides)


def _merge(base: S, over: Spec) -> S:
    """Returns `base` combined with the fields that `over` sets explicitly."""
    names = over.model_fields_set & type(base).model_fields.keys()
    return base.model_copy(update={n: _combine(n, getattr(base, n), getattr(over, n)) for n in names})


def _combine(name: str, base: Any, over: Any) -> Any:
    if name in ("correct_drift", "create_namespace", "prune"):
        return over
    if isinstance(base, Spec) and over is not None:
        return _merge(base, over)
    if isinstance(base, dict):
        return deep_merge(base, over)
    if name in _LIST_KEYS:
        key = _LIST_KEYS[name]
        replacements: dict[Hashable, Any] = {}
        for entry in over:
            replacements.setdefault(key(entry), entry)
        kept = [replacements.pop(key(entry), entry) for entry in base]
        return kept + list(replacements.values())
    if isinstance(base, list):
        return base + over
    if name == "timeout_seconds" and over < 0:
        return 0
    return over or base  # Text replaces when it is not empty, and a switch can only be turned on.
