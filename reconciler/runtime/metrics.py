"""Counters and timings. No label names a cluster, bundle or object, so the number of series is bounded."""

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)

FETCHES = Counter("reconciler_fetches", "Polls of a source.", ["repo", "result"])
FETCH_SECONDS = Histogram("reconciler_fetch_duration_seconds", "Time of one poll.", buckets=_SECONDS)
RENDERS = Counter("reconciler_renders", "Renders that no cache could answer.", ["renderer", "result"])
RENDER_SECONDS = Histogram("reconciler_render_duration_seconds", "Time of one render.", buckets=_SECONDS)
APPLIES = Counter("reconciler_applies", "Objects written, or refused by the server.", ["result"])
APPLY_SECONDS = Histogram("reconciler_apply_duration_seconds", "Time to apply one object.", buckets=_SECONDS)
PRUNES = Counter("reconciler_prunes", "Objects deleted, or kept and no longer tracked.", ["result"])
DRIFT_REPAIRS = Counter("reconciler_drift_repairs", "Objects put back after someone changed or deleted them.")
API_REQUESTS = Counter("reconciler_api_requests", "Requests to API servers.", ["method", "code"])
QUEUE_DEPTH = Gauge("reconciler_queue_depth", "Targets that are queued or being worked on.")
LATENESS_SECONDS = Histogram(
    "reconciler_schedule_lateness_seconds", "How late scheduled work began.", ["task"], buckets=_SECONDS
)
COMMIT_SECONDS = Histogram(
    "reconciler_commit_to_applied_seconds",
    "From a commit's time to a target being applied.",
    buckets=(1, 2.5, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600, 14400),  # Staged rollouts take hours.
)
WEBHOOKS = Counter("reconciler_webhooks", "Webhook calls.", ["result"])
NOTIFICATIONS = Counter("reconciler_notifications", "Attempts to send a notification.", ["result"])
LEADER = Gauge("reconciler_leader", "1 in the process that decides rollouts and sends notifications.")
LEADER.set(1)  # Until an election says otherwise.

# A series that first appears at 1 shows no increase, so an alert would miss the first failure.
for _counter, _results in (
    (APPLIES, ("created", "updated", "unchanged", "patched", "failed")),
    (PRUNES, ("deleted", "kept")),
    (WEBHOOKS, ("triggered", "ignored", "refused")),
    (NOTIFICATIONS, ("sent", "failed", "dropped")),
):
    for _result in _results:
        _counter.labels(_result)
for _renderer in ("raw", "kustomize", "helm"):
    for _result in ("ok", "failed"):
        RENDERS.labels(_renderer, _result)
