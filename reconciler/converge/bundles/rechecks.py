"""When an object is read again although no watch has shown a change."""

import math
import random
import time
from collections.abc import Iterable

from reconciler.converge.bundles.report import is_available
from reconciler.converge.item import Item
from reconciler.runtime import metrics

_UNWATCHED_POLL_SECONDS = 5


def due_at(item: Item) -> float:
    if item.checked_at is None:
        return math.inf
    interval = item.manifest.policy.reconcile_interval or math.inf
    unwatched = item.manifest.is_patch or item.manifest.policy.disable_updates
    if unwatched and not is_available(item):
        interval = min(interval, _UNWATCHED_POLL_SECONDS)
    if interval == math.inf:
        return interval
    return item.checked_at + interval * random.Random(item.checked_at).uniform(1, 1.1)


def forget_due(items: Iterable[Item]) -> None:
    for item in items:
        if (lateness := time.monotonic() - due_at(item)) >= 0:
            metrics.LATENESS_SECONDS.labels("reconcile-interval").observe(lateness)
            item.forget()
