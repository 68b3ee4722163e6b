"""Judges an object by an entry of a bundle's `healthCheckExprs`, in the order that Flux does."""

from reconciler.api.data import Object, dig
from reconciler.api.fleet import HealthCheck
from reconciler.interpret.cel import fields_expression
from reconciler.interpret.health import HEALTHY, UNOBSERVED, Health


def checked_health(check: HealthCheck, live: Object) -> Health:
    """Returns the verdict of the first expression that is true. It may block, and it quotes nothing."""
    seen = dig(live, "status", "observedGeneration")
    generation = dig(live, "metadata", "generation")
    if type(seen) is int and type(generation) is int and seen != generation:
        return UNOBSERVED
    steps = (
        ("inProgress", check.in_progress, Health("Progressing", "healthCheckExprs: inProgress is true")),
        ("failed", check.failed, Health("Degraded", "healthCheckExprs: failed is true")),
        ("current", check.current, HEALTHY),
    )
    for name, expression, verdict in steps:
        result = fields_expression(expression)(live) if expression else False
        if result is None:
            problem = "gives neither true nor false; a field that it reads may be missing"
            return Health("Progressing", f"healthCheckExprs: {name} {problem}")
        if result:
            return verdict
    return Health("Progressing", "healthCheckExprs: current is false")
