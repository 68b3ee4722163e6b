"""One call of an interpreter, on a Deployment as the API server returns it."""

import contextlib
import timeit
from collections.abc import Callable, Iterator
from statistics import median

from benchmarks.table import Row
from reconciler.interpret.interpreters import Interpreters
from tests.interpret.documents import condition, customization, interpreter, thing, using

_CALLS, _ROUNDS = 200, 9
_LABELS = {"app.kubernetes.io/name": "web", "app.kubernetes.io/instance": "shop"}
_CONTAINER = {
    "name": "web",
    "image": "registry.example/web:1.2.3",
    "env": [{"name": f"SETTING_{n}", "value": "on"} for n in range(8)],
    "envFrom": [{"configMapRef": {"name": "web"}}, {"secretRef": {"name": "web"}}],
    "ports": [{"name": "http", "containerPort": 8080, "protocol": "TCP"}],
    "readinessProbe": {"httpGet": {"path": "/ready", "port": "http"}, "periodSeconds": 10},
    "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "256Mi"}},
}
_SPEC = {
    "replicas": 3,
    "selector": {"matchLabels": _LABELS},
    "template": {"metadata": {"labels": _LABELS}, "spec": {"containers": [_CONTAINER]}},
}
_STATUS = {
    "observedGeneration": 4,
    "conditions": [
        condition(name, reason="Done", message="It is done.", lastTransitionTime="2024-01-02T03:04:05Z")
        for name in ("Progressing", "Available")
    ],
} | dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas", "availableReplicas"), 3)
_CASES = [
    {"status": "Degraded", "condition": "Progressing=False"},
    {"status": "Suspended", "when": "self.spec.paused"},
    {
        "status": "Healthy",
        "condition": "Available",
        "when": "self.status.readyReplicas >= self.spec.replicas",
    },
]
_SCRIPT = """
function InterpretHealth(obj)
  for _, condition in ipairs(obj.status.conditions) do
    if condition.type == "Available" and condition.status == "True" then
      return obj.status.readyReplicas >= obj.spec.replicas
    end
  end
  return false
end"""


def run(apps: int) -> Iterator[Row]:
    """A call costs the same whatever the number of bundles."""
    owned = [{"manager": "reconciler", "operation": "Apply", "fieldsV1": {"f:spec": _owned(_SPEC)}}]
    live = thing("apps/v1", "Deployment", _SPEC, _STATUS, generation=4, labels=_LABELS, managedFields=owned)
    variants = {
        "built in": Interpreters(),
        "declarative": using(interpreter("Deployment", "apps/v1", health=_CASES)),
        "Lua": using(customization("Deployment", "apps/v1", healthInterpretation=_SCRIPT)),
    }
    for name, rules in variants.items():
        with contextlib.closing(rules):
            assert rules.health(live).status == "Healthy"
            yield Row(f"Health check, {name}", _microseconds(rules.health, live), "µs")
    yield Row("Dependencies of a Deployment", _microseconds(Interpreters().dependencies, live), "µs")


def _owned(value: object) -> object:
    """The shape of `managedFields`: every key again, without its value."""
    if isinstance(value, list):
        return {f"k:{position}": _owned(item) for position, item in enumerate(value)}
    return {f"f:{key}": _owned(item) for key, item in value.items()} if isinstance(value, dict) else {}


def _microseconds(call: Callable[..., object], live: object) -> float:
    return median(timeit.repeat(lambda: call(live), number=_CALLS, repeat=_ROUNDS)) / _CALLS * 1e6
