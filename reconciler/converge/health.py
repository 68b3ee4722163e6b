"""An item's health: its own readiness checks if it has any, and otherwise its kind's interpreter."""

import contextlib

from reconciler.api.data import Json, Object, dig
from reconciler.api.errors import ReconcilerError
from reconciler.api.release import Manifest, Settings
from reconciler.interpret.cel import readiness_check
from reconciler.interpret.health import Health
from reconciler.interpret.interpreters import Interpreters

HEALTHY = Health("Healthy", "")


def assess(
    live: Object, manifest: Manifest, settings: Settings, interpreters: Interpreters
) -> tuple[Health, Json]:
    """Health and reflected status. Blocks if the kind has a script."""
    live = _without_ignored_conditions(live, settings)
    status = None
    if interpreters.has(live["apiVersion"], live["kind"], "aggregate"):
        with contextlib.suppress(ReconcilerError):
            status = interpreters.status(live)
    if manifest.policy.readiness:
        return _checked(live, manifest), status
    health = HEALTHY if manifest.is_patch else interpreters.health(live)
    if manifest.secret and health.message:
        health = health._replace(message=health.status)  # Controllers quote what they were given.
    return health, status


def is_ready(health: Health) -> bool:
    """What someone has suspended on purpose holds nothing up."""
    return health.status in ("Healthy", "Suspended")


def _checked(live: Object, manifest: Manifest) -> Health:
    generation, observed = live["metadata"].get("generation"), dig(live, "status", "observedGeneration")
    if isinstance(observed, int) and isinstance(generation, int) and observed < generation:
        return Health("Progressing", f"its controller has not yet seen generation {generation}")
    failing = [
        name for name, expression in manifest.policy.readiness if not readiness_check(expression)(live)
    ]
    return Health("Progressing", f"waiting for {', '.join(failing)}") if failing else HEALTHY


def _without_ignored_conditions(live: Object, settings: Settings) -> Object:
    conditions = dig(live, "status", "conditions")
    if not settings.ignored_conditions or not isinstance(conditions, list):
        return live
    kept = [
        condition
        for condition in conditions
        if not any(
            pairs and all(dig(condition, key) == value for key, value in pairs.items())
            for pairs in settings.ignored_conditions
        )
    ]
    return live | {"status": live["status"] | {"conditions": kept}}
