"""Hook annotations, Helm's and Argo CD's."""

from dataclasses import dataclass

from reconciler.api.annotations import AnnotationError
from reconciler.api.data import Object

HELM_HOOK, ARGO_HOOK = "helm.sh/hook", "argocd.argoproj.io/hook"

_EVENTS: dict[str, dict[str, set[str]]] = {
    HELM_HOOK: {
        f"{when}-{what}": {f"{when}-{what}"}
        for when in ("pre", "post")
        for what in ("install", "upgrade", "delete", "rollback")
    }
    | {name: set() for name in ("test", "test-success", "test-failure", "crd-install")},
    ARGO_HOOK: {
        "presync": {"pre-install", "pre-upgrade"},
        "sync": {"post-install", "post-upgrade"},
        "postsync": {"post-install", "post-upgrade"},
        "predelete": {"pre-delete"},
        "postdelete": {"post-delete"},
        "syncfail": set(),
        "skip": set(),
    },
}
_WEIGHT = {HELM_HOOK: "helm.sh/hook-weight", ARGO_HOOK: "argocd.argoproj.io/sync-wave"}
_DELETE_POLICIES = {"beforehookcreation", "hooksucceeded", "hookfailed"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Hook:
    events: frozenset[str]  # Empty for a hook that never runs, such as a test.
    weight: int
    after_ready: bool
    delete_before: bool
    delete_on_success: bool
    delete_on_failure: bool


def read_hook(metadata: Object) -> Hook | None:
    """Raises AnnotationError."""
    annotations = metadata.get("annotations") or {}
    key = HELM_HOOK if HELM_HOOK in annotations else ARGO_HOOK
    if key not in annotations:
        return None
    names = _words(annotations[key])
    if unknown := names - _EVENTS[key].keys():
        raise AnnotationError(key, f"names the unknown event {min(unknown)!r}")
    policy_key = key + "-delete-policy"
    policies = _words(annotations.get(policy_key, "").replace("-", "")) or {"beforehookcreation"}
    if not policies <= _DELETE_POLICIES:
        raise AnnotationError(policy_key, "should list before-hook-creation, hook-succeeded or hook-failed")
    try:
        weight = int(annotations.get(_WEIGHT[key]) or 0)
    except ValueError:
        raise AnnotationError(_WEIGHT[key], "should be a whole number") from None
    return Hook(
        events=frozenset(event for name in names for event in _EVENTS[key][name]),
        weight=weight,
        after_ready="postsync" in names,
        delete_before="beforehookcreation" in policies,
        delete_on_success="hooksucceeded" in policies,
        delete_on_failure="hookfailed" in policies,
    )


def _words(text: str) -> set[str]:
    return {word.strip().lower() for word in text.split(",")} - {""}


def is_hook(metadata: Object) -> bool:
    return not {HELM_HOOK, ARGO_HOOK}.isdisjoint(metadata.get("annotations") or ())
