"""How one bundle stands on one cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from reconciler.api.fleet import State
from reconciler.api.kinds import Key
from reconciler.converge.health import is_ready
from reconciler.converge.item import Item, Request
from reconciler.converge.pruning.pruner import Pruning

_NAMED_IN_A_MESSAGE = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    state: State = "WaitApplied"  # Of the objects in Git. Removals do not change it.
    message: str = ""
    release: str = ""  # The id that it is about.
    modified: Mapping[Key, str] = field(default_factory=dict)
    non_ready: Mapping[Key, str] = field(default_factory=dict)
    removing: Mapping[Key, str] = field(default_factory=dict)
    held: Sequence[Request] = ()
    ready: bool = False  # Everything is applied, present and healthy.
    degraded: bool = False  # Something has failed, as opposed to not being ready yet.
    hopeful: bool = True  # It is waiting for something that should happen by itself.
    outage: str = (
        ""  # What is being tried again after a failure that may pass, such as a webhook that is down.
    )


def is_applied(item: Item) -> bool:
    """Whether the manifest has landed, whatever has happened to the object since."""
    done = item.confirmed is not None or item.checked_at is not None
    return done or (item.failure is not None and _tolerated(item))


def _tolerated(item: Item) -> bool:
    asks_deletion = item.failure and item.failure.request and item.failure.request.action == "delete"
    return bool(item.manifest.policy.fail_open or item.drift or asks_deletion)


def is_available(item: Item) -> bool:
    if item.failure and _tolerated(item) and not item.drift and not item.manifest.policy.readiness:
        return True
    return is_applied(item) and is_ready(item.health)


def compose(
    release: str,
    items: Sequence[Item],
    contested: Sequence[Request],
    pruning: Pruning,
    *,
    error: str | None,
    waiting: str | None,
    stuck: bool,
    outage: str,
) -> Report:
    failing = [(item, item.failure) for item in items if item.failure and not _tolerated(item)]
    errors = {item.key: failure.message for item, failure in failing if not failure.hopeful}
    errors |= {request.key: request.reason for request in contested} | pruning.errors
    retrying = {item.key: failure.message for item, failure in failing if failure.hopeful}
    modified = {
        item.key: item.failure.message if item.failure else item.drift for item in items if item.drift
    }
    unavailable = [item for item in items if not is_available(item)]
    non_ready = {
        item.key: item.health.message or item.health.status
        for item in unavailable
        if is_applied(item) and not (item.drift and item.view is None)
    }
    state: State
    if error or errors:
        state, message = "ErrApplied", error or listing(errors)
    elif waiting or retrying or not all(map(is_applied, items)):
        state, message = "WaitApplied", waiting or listing(retrying)
    elif non_ready:
        state, message = "NotReady", listing(non_ready)
    else:
        state, message = "Modified" if modified else "Ready", listing(modified)
    requests = [item.failure.request for item in items if item.failure and item.failure.request]
    return Report(
        state=state,
        message=message,
        release=release,
        modified=modified,
        non_ready=non_ready,
        removing=pruning.pending,
        held=(*pruning.held, *requests, *contested),
        ready=state in ("Ready", "Modified") and not unavailable,
        degraded=any(item.health.status == "Degraded" for item in unavailable),
        hopeful=bool(retrying or pruning.hopeful or ((waiting or state == "WaitApplied") and not stuck)),
        outage=outage or listing({item.key: failure.message for item, failure in failing if failure.outage}),
    )


def listing(messages: Mapping[Key, str]) -> str:
    lines = [f"{key}: {message}" for key, message in list(messages.items())[:_NAMED_IN_A_MESSAGE]]
    if (more := len(messages) - len(lines)) > 0:
        lines.append(f"and {more} more")
    return "\n".join(lines)
