"""Where server-side apply gives a pod's spec another meaning than its author expects."""

import logging
from collections import Counter
from collections.abc import Iterator

from reconciler.api.data import Object, dig, encode
from reconciler.api.kinds import JOB, Key

log = logging.getLogger(__name__)

_TEMPLATE = ("spec", "template", "spec")
_PATHS: dict[tuple[str, str], tuple[str, ...]] = {
    ("", "Pod"): ("spec",),
    ("", "PodTemplate"): ("template", "spec"),
    ("", "ReplicationController"): _TEMPLATE,
    ("batch", "CronJob"): ("spec", "jobTemplate", *_TEMPLATE),
    JOB: _TEMPLATE,
    **{("apps", kind): _TEMPLATE for kind in ("DaemonSet", "Deployment", "ReplicaSet", "StatefulSet")},
}


def make_applicable(key: Key, body: Object) -> None:
    spec = dig(body, *_PATHS[key.type]) if key.type in _PATHS else None
    if not isinstance(spec, dict):
        return
    # The server fills each of these in from the other, so one that we did not own would bring back an old value.
    if (account := spec.get("serviceAccountName", spec.get("serviceAccount"))) is not None:
        spec.setdefault("serviceAccountName", account)
        spec.setdefault("serviceAccount", account)
    for _, container in _containers(spec):
        if isinstance(env := container.get("env"), list):
            container["env"] = _without_repeats(key, env)


def undeclared_pull_policies(body: Object) -> Iterator[tuple[str, ...]]:
    """As `managedFields` paths. The default follows the first tag, so defaulting it again can restart Pods."""
    path = _PATHS.get(Key.of(body).type)
    for section, container in _containers(dig(body, *path) if path else None):
        if path and "imagePullPolicy" not in container:
            item = "k:" + encode({"name": container.get("name")}).decode()
            yield (*(f"f:{step}" for step in (*path, section)), item, "f:imagePullPolicy")


def _containers(spec: Object | None) -> Iterator[tuple[str, Object]]:
    for section in ("initContainers", "containers"):
        if isinstance(listed := dig(spec, section), list):
            yield from ((section, container) for container in listed if isinstance(container, dict))


def _without_repeats(key: Key, env: list[Object]) -> list[Object]:
    """A container gets the last of several values, but an apply refuses them.

    One that is used as `$(NAME)` before its last value cannot be dropped, and is left for the server to name.
    """
    names = [str(dig(entry, "name")) for entry in env]
    for name in (name for name, count in Counter(names).items() if count > 1):
        places = [index for index, entry in enumerate(env) if str(dig(entry, "name")) == name]
        if not any(f"$({name})" in str(dig(entry, "value")) for entry in env[: places[-1] + 1]):
            log.warning("%s sets the variable %s more than once; the last value is used", key, name)
            env = [entry for index, entry in enumerate(env) if index not in places[:-1]]
    return env
