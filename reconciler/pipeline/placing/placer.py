"""Makes one repository's placement decisions, and records them. Revisions follow the record, not this."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from reconciler.api.config import Ref
from reconciler.api.errors import ReconcilerError
from reconciler.api.placement import Failover
from reconciler.pipeline.placing.answers import Host, Inquiry
from reconciler.pipeline.placing.outlook import Unknowable
from reconciler.pipeline.repository import Repository, subject_of
from reconciler.pipeline.revision import Revision
from reconciler.plan.placement.rules import Verdict
from reconciler.plan.placement.seating import STAGES, Question, Topic
from reconciler.plan.placement.seats import succeeding
from reconciler.runtime.tasks import Tasks, together
from reconciler.runtime.worker import Worker

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5  # Between looks at what is already in memory: reachability and health.
_ASK_SECONDS = 60  # Between questions to advisors, while nothing else changes.
_RETRY_SECONDS = 5
_PAUSE_SECONDS = 0.02


@dataclass(slots=True)
class Deliberation:
    inputs: object = None
    due: float = 0
    verdict: Verdict = field(default_factory=Verdict)
    commit: str = ""
    at: float = 0


class Placer:
    def __init__(
        self, host: Host, repository: Repository, tasks: Tasks, activity: Callable[[int], None]
    ) -> None:
        self._host, self._repository, self._label = host, repository, repository.identity.label
        self.deliberations: dict[Topic, Deliberation] = {}
        self._restored = False
        self.wake = Worker(f"place {repository.identity.name}", self._step, tasks, activity).wake
        self._follower = Worker(f"rearrange {repository.identity.name}", self._follow, tasks, activity)

    def follow_record(self) -> None:
        """Apart from deciding, which may wait for a slow advisor or be another process's job."""
        self._repository.outdated = True
        self._follower.wake()

    async def _follow(self) -> float:
        await self._repository.rearrange()
        return math.inf

    async def _step(self) -> float:
        while self._host.leading and (revision := self._repository.revision) and revision.questions:
            if not self._restored:
                await self._restore(revision)
            offline, unread = (
                self._host.outlook.offline(),
                self._host.outlook.connecting(revision.workspace.clusters),
            )
            for stage in STAGES:
                await self._repository.rearrange()
                revision = self._repository.revision or revision
                asked = (
                    (topic, question)
                    for topic, question in revision.questions.items()
                    if topic.stage == stage
                )
                await together(self._consider(revision, *each, offline, unread) for each in asked)
            await self._repository.rearrange()
            if self._host.mode == "run":
                return time.monotonic() + _LOOK_SECONDS
            if not self._hands_over():
                break
            await asyncio.sleep(_PAUSE_SECONDS)
        return math.inf

    async def _restore(self, revision: Revision) -> None:
        """The ledgers know what a lost record held, and where bundles run that were never decided on."""
        clusters = {seat.cluster for question in revision.questions.values() for seat in question.allowed}
        while self._host.outlook.connecting(clusters):
            await asyncio.sleep(_PAUSE_SECONDS)
        self._restored = True

    def _hands_over(self) -> bool:
        """Whether a single pass should stay, to remove an old copy whose successors are nearly ready."""
        revision, outlook = self._repository.revision, self._host.outlook
        if revision is None or self._host.mode != "sync":
            return False
        offline = outlook.offline()
        return any(
            any(seat.cluster not in offline for seat in answer.leaving)
            and outlook.progress(self._label, revision, question.bundles) != "stuck"
            for topic, question in revision.questions.items()
            if topic.stage != "spared"
            and topic not in revision.troubles
            and (answer := revision.answers.get(topic))
        )

    async def _consider(
        self, revision: Revision, topic: Topic, question: Question, offline: set[Ref], unread: bool
    ) -> None:
        host, config, last = self._host, self._host.config, revision.answers.get(topic)
        if not self._repository.is_current(revision):
            return  # Another step follows its successor.
        replaced = (
            bool(last and last.leaving)
            and host.outlook.progress(self._label, revision, question.bundles) == "ready"
        )
        failed = {
            ref for ref in offline if host.outlook.has_failed(self._failover(revision, topic), ref, True)
        }
        inputs = (revision, config, offline, unread, failed, replaced)
        deliberation = self.deliberations.setdefault(topic, Deliberation())
        if inputs == deliberation.inputs and time.monotonic() < deliberation.due:
            return
        inquiry = Inquiry(
            host=host,
            config=config,
            repo=self._label,
            revision=revision,
            topic=topic,
            question=question,
            recorded=last,
        )
        try:
            before, new, verdict = await inquiry.answer()
        except ReconcilerError as error:
            deliberation.inputs, deliberation.due = inputs, time.monotonic() + _RETRY_SECONDS
            return self._fail(topic, error, decided=last is not None)
        if not host.leading:
            return
        subject = subject_of(self._label, topic)
        if not self._repository.is_current(revision) or host.decisions.get(subject) != (
            last and last.stored()
        ):
            return
        commit = revision.snapshot.commit
        self.deliberations[topic] = Deliberation(
            inputs, time.monotonic() + _ASK_SECONDS, verdict, commit, time.time()
        )
        self._repository.troubles.pop(topic, None)
        if topic.stage != "spared":
            new = succeeding(before, new, offline=offline, replaced=replaced)
            new = replace(
                new, leaving=frozenset(seat for seat in new.leaving if seat.cluster in config.clusters)
            )
        if new != last:
            host.decisions.set(subject, replace(new, commit=commit).stored())
            if host.mode == "offline" and last is None and topic.stage != "shares":
                log.warning("%s is decided without knowing where its bundles run now", topic)

    def _failover(self, revision: Revision, topic: Topic) -> Failover | None:
        if topic.is_rule:
            rule = self._host.config.rules.get((revision.access.repo.workspace, topic.name))
            return rule.spec.failover if rule else None
        scheduling = revision.scan.bundles[topic.name].spec.replica_scheduling
        return scheduling.failover if scheduling else None

    def _fail(self, topic: Topic, error: ReconcilerError, *, decided: bool) -> None:
        message = f"{topic}: {error}" + ("; the last decision stands" if decided else "")
        if decided and isinstance(error, Unknowable):
            log.warning("%s", message)
        elif self._repository.troubles.get(topic) != message:
            self._repository.troubles[topic] = message
            if self._host.mode == "run":
                log.error("repository %s: %s", self._repository.identity.name, message)
