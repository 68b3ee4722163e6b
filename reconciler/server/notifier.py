"""Announces outcomes. It works from how the fleet stands, so a restart loses none and repeats none."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

import aiohttp

from reconciler.api.config import Notification
from reconciler.api.data import Object
from reconciler.api.decisions import Subject
from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.api.ledger import Identity
from reconciler.pipeline.decisions import ROLLBACK, cluster_name
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.reports.outcomes import Evidence, Outcome, is_news, judge, remember
from reconciler.pipeline.reports.rows import ClusterRows, paced
from reconciler.pipeline.reports.survey import Survey
from reconciler.pipeline.repository import Repository
from reconciler.runtime import http, metrics
from reconciler.runtime.backoff import Backoff
from reconciler.server.messages import Message, compose
from reconciler.sources.git.revisions import TAGS, Wanted

log = logging.getLogger(__name__)

_NOTIFIED = "notified"
_LOOK_SECONDS = 0.5
# How long an outcome must last. That passes over brief errors, and gathers clusters into one message.
_SETTLE_SECONDS = {"deployed": 0, "failed": 5}
_USUAL_SETTLE_SECONDS = 1
_ATTEMPTS, _LONGEST_WAIT_SECONDS = 15, 300
_ALREADY_SET = b"Cannot transition status"  # GitLab refuses a status that the commit has already.
_TIMEOUT = aiohttp.ClientTimeout(total=15)


class Refusal(TransientError):
    def __init__(self, problem: str, retry_after: str) -> None:
        super().__init__(problem)
        self.seconds = min(int(retry_after), 3600) if retry_after.isdecimal() and len(retry_after) < 10 else 0


class Notifier:
    def __init__(self, engine: Engine, survey: Survey) -> None:
        self._engine, self._survey = engine, survey
        self._leading: Callable[[], bool] = lambda: False
        self._seen: dict[Subject, tuple[str, float]] = {}  # The outcome, and since when.
        self._sending: dict[Subject, asyncio.Task[None]] = {}

    async def run(self, leading: Callable[[], bool]) -> None:
        self._leading = leading
        while True:
            started = time.monotonic()
            if leading() and self._engine.config.notifications:
                await self._look()
            await asyncio.sleep(min(10, max(_LOOK_SECONDS, 20 * (time.monotonic() - started))))

    async def _look(self) -> None:
        engine, clusters = self._engine, await self._survey.clusters()
        self._sending = {subject: task for subject, task in self._sending.items() if not task.done()}
        if engine.config.clusters.keys() - engine.rollouts.excluded - {cluster.ref for cluster in clusters}:
            return  # Some have yet to be heard of, and any of them may be failing.
        for repository in list(engine.repositories.values()):
            wanted = [
                each for each in engine.config.notifications.values() if _covers(each, repository.identity)
            ]
            ref = _followed_ref(repository)
            if wanted and (evidence := await self._gather(repository, clusters)):
                for notification in wanted:
                    self._consider(notification, repository.identity, evidence, ref)

    async def _gather(self, repository: Repository, clusters: Sequence[ClusterRows]) -> Evidence | None:
        engine, revision, identity = self._engine, repository.revision, repository.identity
        if revision is None:
            return None
        campaigns = [each for each in engine.rollouts.campaigns() if each.repo == identity.label]
        undone = (subject for subject in engine.decisions.about(ROLLBACK) if subject.repo == identity.label)
        evidence = Evidence(
            commit=revision.snapshot.commit,
            errors=[
                *map(str, revision.scan.errors),
                *(f"{c.bundle}: {c.overdue}" for c in campaigns if c.overdue),
            ],
            rollbacks={engine.decisions.get(subject)["reason"] for subject in undone},
            partitions=[(each.bundle, name) for each in campaigns for name in each.last.unapproved],
        )
        async for cluster in paced(clusters):
            for sheet in (sheet for sheet in cluster.sheets if sheet.label == identity.label):
                evidence.add(cluster, sheet.rows)
        return evidence

    def _consider(self, notification: Notification, repo: Identity, evidence: Evidence, ref: str) -> None:
        subject = Subject(_NOTIFIED, repo.label, detail=cluster_name(notification.ref))
        told: Object = self._engine.decisions.get(subject) or {}
        outcome, now = judge(evidence, told.get("releases", {})), time.monotonic()
        if self._seen.get(subject, ("", 0))[0] != (name := outcome.commit + outcome.key):
            self._seen[subject] = name, now
        settled_at = self._seen[subject][1] + _SETTLE_SECONDS.get(outcome.kind, _USUAL_SETTLE_SECONDS)
        if subject in self._sending or now < settled_at:
            return
        per_commit = notification.spec.sets_statuses
        if per_commit and told.get("kind") in ("pending", "waiting") and told["commit"] != outcome.commit:
            summary = f"was superseded by {outcome.commit[:10]}"
            outcome = Outcome(kind="superseded", commit=told["commit"], summary=summary)
            ref = told.get("ref", "")  # GitLab ends only the status that has the same ref.
        elif not is_news(outcome, told, per_commit=per_commit):
            return

        async def announce() -> None:
            if await self._deliver(notification, repo, outcome, ref):
                self._engine.decisions.set(subject, remember(outcome, told) | {"ref": ref})
                with contextlib.suppress(ReconcilerError):  # Housekeeping tries again.
                    await self._engine.decisions.save()

        self._sending[subject] = self._engine.tasks.start(announce(), f"notify {notification.name}")

    async def _deliver(self, notification: Notification, repo: Identity, outcome: Outcome, ref: str) -> bool:
        """Whether it is dealt with. After a change of leader or configuration, it is considered afresh."""
        spec, backoff = notification.spec, Backoff(1, _LONGEST_WAIT_SECONDS)
        if spec.events and outcome.kind not in spec.events:
            return True
        secret = self._secret(notification)
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                if secret is None:
                    raise ReconcilerError(f"there is no Secret {spec.secret_name} in its workspace")
                if message := compose(notification, secret, repo, outcome, ref):
                    await _post(message)
                    metrics.NOTIFICATIONS.labels("sent").inc()
                return True
            except ReconcilerError as error:
                last = attempt == _ATTEMPTS
                metrics.NOTIFICATIONS.labels("dropped" if last else "failed").inc()
                fate = "is dropped" if last else "will be retried"
                log.warning("notification %s %s: %s", notification.name, fate, error)
                asked = error.seconds if isinstance(error, Refusal) else 0
                due = time.monotonic() + max(backoff.next_delay(), asked)
            while not last and time.monotonic() < due:
                await asyncio.sleep(_LOOK_SECONDS)
                configured = self._engine.config.notifications.get(notification.ref)
                if not self._leading() or (configured, self._secret(notification)) != (notification, secret):
                    return False
        return True

    def _secret(self, notification: Notification) -> dict[str, bytes] | None:
        secret = self._engine.config.secrets.get((notification.workspace, notification.spec.secret_name))
        return dict(secret.values) if secret else None


def _covers(notification: Notification, repo: Identity) -> bool:
    patterns = notification.spec.repos or ["*"]
    return notification.workspace == repo.workspace and any(fnmatchcase(repo.name, each) for each in patterns)


def _followed_ref(repository: Repository) -> str:
    """The name of the branch or tag that the present commit came from. A commit's id or a range has none."""
    if repository.revision is None:
        return ""
    if branch := repository.revision.snapshot.lineage.branch:
        return branch
    wanted = Wanted.by(repository.revision.access.repo)
    if wanted.commit or TAGS in wanted.refs:
        return ""
    return wanted.refs[0].removeprefix(TAGS) if wanted.refs[0].startswith(TAGS) else ""


async def _post(message: Message) -> None:
    """Its errors quote nothing of the request or the answer, since the URL is a credential."""
    headers = {"Content-Type": "application/json", **message.headers}
    try:
        async with (
            http.Session() as session,
            session.request(
                "POST", message.url, data=message.body, headers=headers, timeout=_TIMEOUT
            ) as response,
        ):
            complaint = await response.content.read(4096) if response.status == 400 else b""
            if response.status >= 300 and _ALREADY_SET not in complaint:
                retry_after = response.headers.get("Retry-After", "")
                raise Refusal(f"the receiver answered {response.status}", retry_after)
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise TransientError(f"the receiver cannot be reached ({type(error).__name__})") from None
