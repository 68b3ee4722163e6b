"""Lets through exactly the held actions that an operator names."""

from collections.abc import Callable

from reconciler.converge.item import Request
from reconciler.converge.tasks import together
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.status import Target, targets


async def approve(engine: Engine, chosen: Callable[[Target, Request], bool]) -> list[str]:
    """The ids of what was approved."""
    found = [(target, [r for r in target.report.held if chosen(target, r)]) for target in targets(engine)]
    await together(
        target.delivery.tenant.approve(target.bundle, requests) for target, requests in found if requests
    )
    return [target.request_id(request) for target, requests in found for request in requests]
