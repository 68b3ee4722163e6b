"""Works out what a pod spec needs: other objects, and room on a node."""

from collections.abc import Iterable, Iterator
from fractions import Fraction

from reconciler.api.data import Json, Object, dig
from reconciler.interpret.quantities import Notation, Quantity, parse, round_up

# Volume type -> the kind that it names, and where.
_VOLUMES = {
    "configMap": ("ConfigMap", "name"),
    "secret": ("Secret", "secretName"),
    "persistentVolumeClaim": ("PersistentVolumeClaim", "claimName"),
    "azureFile": ("Secret", "secretName"),
    "csi": ("Secret", "nodePublishSecretRef", "name"),
} | dict.fromkeys(
    ("cephfs", "cinder", "flexVolume", "iscsi", "rbd", "scaleIO", "storageos"),
    ("Secret", "secretRef", "name"),
)
_STANDARD_RESOURCES = ("cpu", "memory", "ephemeral-storage", "pods")


def dependencies(spec: Object, namespace: str) -> list[Object]:
    named = {(kind, name) for kind, name in _named(spec) if name and isinstance(name, str)}
    return [
        {"apiVersion": "v1", "kind": kind, "namespace": namespace, "name": name}
        for kind, name in sorted(named - {("ServiceAccount", "default")})
    ]


def _named(spec: Object) -> Iterator[tuple[str, Json]]:
    yield "ServiceAccount", spec.get("serviceAccountName")
    for secret in _each(spec, "imagePullSecrets"):
        yield "Secret", secret.get("name")
    for container in _each(spec, "containers", "initContainers", "ephemeralContainers"):
        for variable in _each(container, "env"):
            if source := variable.get("valueFrom"):
                yield from _config_map_and_secret(source, "KeyRef")
        for source in _each(container, "envFrom"):
            yield from _config_map_and_secret(source, "Ref")
    for volume in _each(spec, "volumes"):
        for volume_type in volume.keys() & _VOLUMES.keys():
            kind, *path = _VOLUMES[volume_type]
            yield kind, dig(volume, volume_type, *path)
        for source in _each(volume.get("projected"), "sources"):
            yield from _config_map_and_secret(source, "")


def _config_map_and_secret(source: Json, suffix: str) -> Iterator[tuple[str, Json]]:
    yield "ConfigMap", dig(source, f"configMap{suffix}", "name")
    yield "Secret", dig(source, f"secret{suffix}", "name")


def _each(parent: Json, *fields: str) -> list[Object]:
    """Returns the items of lists, and passes over a wrong shape, which the API server explains better."""
    lists = [found for field in fields if isinstance(found := dig(parent, field), list)]
    return [item for items in lists for item in items if isinstance(item, dict)]


def requirements(spec: Object) -> Object | None:
    """Returns what one replica needs, or None if it fits anywhere. Raises ValueError for a malformed quantity."""
    requests = _summed(map(_requests, _each(spec, "containers")))
    for container in _each(spec, "initContainers"):
        for name, amount in _requests(container).items():
            requests[name] = max(amount, requests.get(name, Fraction()))
    requests = _summed([requests, _amounts(spec.get("overhead") or {})])
    resources = {name: str(Quantity(amount, _notation(name))) for name, amount in requests.items() if amount}
    return _present(resourceRequest=resources, nodeClaim=node_claim(spec)) or None


def node_claim(spec: Object) -> Object:
    affinity = dig(spec, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    return _present(
        nodeSelector=spec.get("nodeSelector"), tolerations=spec.get("tolerations"), hardNodeAffinity=affinity
    )


def _requests(container: Object) -> dict[str, Fraction]:
    limits, requests = (dig(container, "resources", part) or {} for part in ("limits", "requests"))
    return _amounts(limits | requests)


def _amounts(resources: Object) -> dict[str, Fraction]:
    return {
        name: round_up(parse(amount).value, 1000 if name == "cpu" else 1)
        for name, amount in resources.items()
        if amount is not None
        and (name in _STANDARD_RESOURCES or "/" in name or name.startswith("hugepages-"))
    }


def _summed(parts: Iterable[dict[str, Fraction]]) -> dict[str, Fraction]:
    total: dict[str, Fraction] = {}
    for part in parts:
        for name, amount in part.items():
            total[name] = total.get(name, 0) + amount
    return total


def _notation(name: str) -> Notation:
    return "binary" if name.startswith(("memory", "ephemeral-storage", "hugepages-")) else "decimal"


def _present(**fields: Json) -> Object:
    return {name: value for name, value in fields.items() if value}
