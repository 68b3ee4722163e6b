"""Lets through exactly the held actions that an operator names."""

from collections.abc import Callable

from reconciler.converge.item import Request
from reconciler.converge.pruning.doubts import Doubts
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.reports.targets import Target, targets
from reconciler.runtime.tasks import together


async def approve(engine: Engine, chosen: Callable[[Target, Request], bool]) -> list[str]:
    """The ids of what was approved."""
    found = [(target, [r for r in target.report.held if chosen(target, r)]) for target in targets(engine)]
    await together(
        target.delivery.tenant.approve(target.bundle, requests) for target, requests in found if requests
    )
    return [target.request_id(request) for target, requests in found for request in requests]


def meant_by_sync(engine: Engine) -> Callable[[Target, Request], bool]:
    """If an earlier run has shown held removals, those are meant, and not what a newer commit has added."""
    shown_before = any(delivery.held_before for delivery in engine.deliveries())
    doubts = {delivery: Doubts(delivery.tenant) for delivery in engine.deliveries()}

    def meant(target: Target, request: Request) -> bool:
        delivery = target.delivery
        if request.key not in delivery.tenant.ledger.entries[target.bundle].tombstones:
            return True
        if doubts[delivery].possible_move(request.key):
            return False  # The flag often stands in a script, where a typo must not cost a moving object.
        return not shown_before or request.key in delivery.held_before

    return meant
