"""What a failed attempt on an object means, and when to make the next."""

import math
import time

from reconciler.api.errors import ReconcilerError
from reconciler.api.kinds import Key
from reconciler.converge.item import Failure, Item
from reconciler.converge.link import KindUnavailable, OutOfBounds
from reconciler.converge.scope import Blocked, Refused, RepoScope
from reconciler.kube.errors import ApiError, describe, is_outage

_PATIENCE = 4  # Failures in a row that `sync` still takes for an outage.
_LONGEST_PAUSE_SECONDS = 120
_LONGEST_OUTAGE_PAUSE_SECONDS = 15


def failure_of(
    item: Item, error: ReconcilerError, crd: Item | None, *, wrote: bool, sensitive: bool
) -> Failure:
    """`crd` declares the item's kind, if Git does. If `sensitive`, the live object may hold a secret."""
    attempts = item.failure.attempts + 1 if item.failure else 1
    retry_at = time.monotonic() + _pause(error, attempts)
    hopeful, request = is_outage(error) and attempts < _PATIENCE, None
    if crd and _awaits_definition(error, crd, attempts):
        hopeful = True
    elif _is_permanent(error):
        retry_at = math.inf
    elif isinstance(error, Blocked):
        hopeful, request = error.hopeful, error.request
        retry_at = math.inf if request else error.until or retry_at
    message = describe(error, secret=item.manifest.secret or sensitive)
    return Failure(
        message=message,
        retry_at=retry_at,
        attempts=attempts,
        hopeful=hopeful,
        outage=is_outage(error),
        refused=wrote,
        request=request,
    )


def retry_on_change(repo: RepoScope, item: Item, obstacle: Key) -> None:
    def retry(_: object) -> None:
        if item.failure:
            item.failure = None
            repo.wake(item.bundle)

    repo.cluster.on_change(obstacle, retry, slot=item)


def _pause(error: ReconcilerError, attempts: int) -> float:
    passing = is_outage(error) or isinstance(error, KindUnavailable)
    longest = _LONGEST_OUTAGE_PAUSE_SECONDS if passing else _LONGEST_PAUSE_SECONDS
    return min(longest, 0.1 * 3.0 ** min(attempts - 1, 8))


def _is_permanent(error: ReconcilerError) -> bool:
    return isinstance(error, OutOfBounds | Refused) or (isinstance(error, ApiError) and error.permanent)


def _awaits_definition(error: ReconcilerError, crd: Item, attempts: int) -> bool:
    """The server takes a moment to serve a new CRD, or its new schema."""
    if isinstance(error, KindUnavailable):
        return crd.failure is None and crd.health.status != "Degraded"
    return isinstance(error, ApiError) and error.status in (404, 422, 500) and attempts < _PATIENCE
