"""What to keep of one cluster's status, and how the statuses of many clusters become one."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import PlainValidator

from reconciler.api.data import Json, Object, clone, dig
from reconciler.api.schema import Spec
from reconciler.interpret.combiners import COMBINERS, Combiner, Report, worst_of
from reconciler.interpret.empties import restore_empties
from reconciler.interpret.values import Readable, Writable

_TEMPLATE_GENERATION = "resourcetemplate.karmada.io/generation"

# The count that is fine, the count of all, and the word for it.
_COUNTS = (
    ("readyReplicas", "replicas", "ready"),
    ("numberReady", "desiredNumberScheduled", "ready"),
    ("readyPods", "matchedPods", "ready"),
    ("readyWorkerReplicas", "desiredWorkerReplicas", "ready"),
    ("readyInstances", "instances", "ready"),
    ("currentHealthy", "expectedPods", "healthy"),
)


def _combiner(given: Json) -> Combiner:
    if isinstance(given, list):
        return worst_of(given)
    if not isinstance(given, str) or given not in COMBINERS:
        raise ValueError(f"should be a list of values from worst to best, or one of {', '.join(COMBINERS)}")
    return COMBINERS[given]


class StatusRule(Spec):
    fields: dict[Writable, Annotated[Combiner, PlainValidator(_combiner)]]
    accompany: dict[Writable, Readable] = {}
    reflect_all: bool = False
    generations: bool = False
    copy_single: bool = False

    def reflect(self, obj: Object) -> Object:
        status = obj.get("status")
        if not isinstance(status, dict):
            return {}
        names = status if self.reflect_all else [path.steps[0] for path in (*self.fields, *self.accompany)]
        kept = {name: status.get(name) for name in names}
        if self.generations:
            template = str(dig(obj, "metadata", "annotations", _TEMPLATE_GENERATION))
            kept["observedGeneration"] = status.get("observedGeneration")
            kept["generation"] = dig(obj, "metadata", "generation")
            kept["resourceTemplateGeneration"] = int(template) if template.isdecimal() else None
        return dict(restore_empties({name: value for name, value in kept.items() if value is not None}))

    def aggregate(self, obj: Object, items: Sequence[Object] | None) -> Object:
        if items is None and not self.generations:
            return obj
        statuses = [(item.get("clusterName", ""), item.get("status") or {}) for item in items or ()]
        if self.copy_single and len(statuses) <= 1:
            return obj | {"status": clone(statuses[0][1])} if statuses else obj
        combined = clone(obj.get("status") or {})
        for path, combine in self.fields.items():
            value = combine([Report(cluster, path.first(status)) for cluster, status in statuses])
            if value is not None:
                path.put(combined, value)
        for path, leader in self.accompany.items():
            agreeing = (status for _, status in statuses if leader.first(status) == leader.first(combined))
            if (value := path.first(next(agreeing, None))) is not None:
                path.put(combined, value)
        if self.generations:
            generation = dig(obj, "metadata", "generation") or 0
            current = all(_has_seen(status, generation) for _, status in statuses)
            combined["observedGeneration"] = generation if current else combined.get("observedGeneration", 0)
        return obj | {"status": restore_empties(combined)}


def _has_seen(status: Object, template_generation: int) -> bool:
    return bool(
        status.get("observedGeneration", 0) >= status.get("generation", 0)
        and status.get("resourceTemplateGeneration", 0) >= template_generation
    )


def as_on_a_hub(obj: Object, items: Sequence[Object]) -> tuple[Object, list[Object]]:
    """Adds what Karmada's hub would have: a generation, and the generation that each cluster was sent."""
    template = obj | {"metadata": (obj.get("metadata") or {}) | {"generation": 1}}
    template.pop("status", None)
    stamped = [
        item | {"status": item["status"] | {"resourceTemplateGeneration": int(item.get("applied", True))}}
        if item.get("status")
        else item
        for item in items
    ]
    return template, stamped


def summary(status: Json) -> str:
    counts = {name: value for name, value in (status or {}).items() if type(value) is int}
    if "replicas" in counts:  # Pods that could not be created are only among the unavailable.
        wanted = counts.get("availableReplicas", 0) + counts.get("unavailableReplicas", 0)
        counts["replicas"] = max(counts["replicas"], wanted)
    for fine, total, word in _COUNTS:
        if fine in counts and total in counts:
            return f"{counts[fine]}/{counts[total]} {word}"
    return ", ".join(
        f"{counts[word]} {word}" for word in ("active", "succeeded", "failed") if counts.get(word)
    )
