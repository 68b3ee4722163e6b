"""Merge patches: Kubernetes' strategic kind for built-in objects, and RFC 7386 for all others."""

from collections.abc import Sequence

from reconciler.model.data import Json, Object

_BUILT_IN_GROUPS = frozenset({"", "apps", "autoscaling", "batch", "extensions", "policy"}) | {
    f"{group}.k8s.io"
    for group in (
        "admissionregistration", "certificates", "coordination", "discovery", "events",
        "flowcontrol.apiserver", "internal.apiserver", "networking", "node", "rbac.authorization",
        "resource", "scheduling", "storage", "storagemigration",
    )
}  # fmt: skip
_BY_VALUE = ""
# The lists that merge, by field, or by holder and field where the field alone is not enough.
_MERGE_KEYS = {
    **dict.fromkeys(
        ("containers", "drivers", "env", "ephemeralContainers", "initContainers", "matchConditions",
         "resourceClaims", "schedulingGates", "secrets", "spec.imagePullSecrets", "volumes", "webhooks",
         "ValidatingAdmissionPolicy.spec.variables"),
        "name",
    ),
    "conditions": "type",
    "containers.ports": "containerPort",
    "ephemeralContainers.ports": "containerPort",
    "hostAliases": "ip",
    "initContainers.ports": "containerPort",
    "metadata.finalizers": _BY_VALUE,
    "ownerReferences": "uid",
    "podCIDRs": _BY_VALUE,
    "Service.spec.ports": "port",
    "topologySpreadConstraints": "topologyKey",
    "volumeDevices": "devicePath",
    "volumeMounts": "mountPath",
}  # fmt: skip
_DIRECTIVES = ("$patch", "$retainKeys", "$setElementOrder/", "$deleteFromPrimitiveList/")

_At = tuple[str, ...]


def merge(base: Object, patch: Object) -> Object:
    """Raises ValueError, which quotes no value. The result is empty if the patch deletes the object."""
    group = str(base.get("apiVersion")).rpartition("/")[0]
    merged: Object = (
        _merge_map(base, patch, (str(base.get("kind")),))
        if group in _BUILT_IN_GROUPS
        else _merge_plainly(base, patch)
    )
    return merged


def _merge_plainly(base: Json, patch: Json) -> Json:
    if not isinstance(patch, dict):
        return patch
    merged = dict(base) if isinstance(base, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = _merge_plainly(merged.get(key), value)
    return merged


def _merge_map(base: Json, patch: Object, at: _At) -> Object:
    directive = patch.get("$patch", "merge")
    if directive not in ("merge", "replace", "delete"):
        raise ValueError("$patch should be replace or delete")
    if directive == "delete":
        return {}
    merged = dict(base) if isinstance(base, dict) and directive == "merge" else {}
    if "$retainKeys" in patch:
        merged = {key: value for key, value in merged.items() if key in _listed(patch, "$retainKeys")}
    for key, value in patch.items():
        if key.startswith(_DIRECTIVES):
            continue
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            merged[key] = _merge_map(merged.get(key), value, (*at, key))
        elif isinstance(value, list):
            merged[key] = _merge_list(merged.get(key), value, (*at, key))
        else:
            merged[key] = value
    for key in patch:
        directive, _, name = key.partition("/")
        if directive == "$deleteFromPrimitiveList" and isinstance(merged.get(name), list):
            merged[name] = [item for item in merged[name] if item not in _listed(patch, key)]
        elif directive == "$setElementOrder" and isinstance(merged.get(name), list):
            before = base.get(name) if isinstance(base, dict) else None
            by = _merge_key((*at, name)) or _BY_VALUE
            merged[name] = _ordered(merged[name], _listed(patch, key), before or [], by)
    return merged


def _merge_list(base: Json, patch: list[Json], at: _At) -> list[Json]:
    key, items = _merge_key(at), [item for item in patch if item != {"$patch": "replace"}]
    if key is None:
        return items
    before = base if isinstance(base, list) and len(items) == len(patch) else []
    merged = list(before)
    for item in items:
        if key and not (isinstance(item, dict) and key in item):
            raise ValueError(f"each item of {'.'.join(at[1:])} needs its {key}")
        identities = _identities(merged, key)
        identity = item[key] if key else item
        if key and item.get("$patch") == "delete":
            merged = [old for old, other in zip(merged, identities, strict=True) if other != identity]
        elif identity not in identities:
            merged.append(_merge_map({}, item, at) if key else item)
        elif key:
            index = identities.index(identity)
            merged[index] = _merge_map(merged[index], item, at)
    return _ordered(merged, items, before, key)


def _ordered(merged: list[Json], patch: Sequence[Json], base: Sequence[Json], key: str) -> list[Json]:
    """As Kubernetes orders them: the patch's items in its order, and ahead where the base has no say."""
    in_patch, in_base = _identities(patch, key), _identities(base, key)
    pairs = list(zip(_identities(merged, key), merged, strict=True))
    others = [pair for pair in pairs if pair[0] not in in_patch]
    patched = sorted((pair for pair in pairs if pair[0] in in_patch), key=lambda p: in_patch.index(p[0]))
    ordered = []
    while others and patched:
        left, right = others[0][0], patched[0][0]
        earlier = left in in_base and right in in_base and in_base.index(left) < in_base.index(right)
        ordered.append((others if earlier else patched).pop(0))
    return [item for _, item in (*ordered, *others, *patched)]


def _identities(items: Sequence[Json], key: str) -> list[Json]:
    return [item.get(key) if key and isinstance(item, dict) else item for item in items]


def _merge_key(at: _At) -> str | None:
    names = (".".join(at[-length:]) for length in (3, 2, 1))
    return next((_MERGE_KEYS[name] for name in names if name in _MERGE_KEYS), None)


def _listed(patch: Object, key: str) -> list[Json]:
    if not isinstance(value := patch[key], list):
        raise ValueError(f"{key} should be a list")
    return value
