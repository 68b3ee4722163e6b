"""What the daemon does on a schedule: polls, reloads, full checks and housekeeping."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable, Set
from datetime import UTC, datetime
from functools import partial

from apscheduler.events import EVENT_JOB_SUBMITTED, JobSubmissionEvent
from apscheduler.schedulers.asyncio import AsyncIOScheduler

from reconciler.api.decisions import Subject
from reconciler.api.errors import ReconcilerError
from reconciler.pipeline.commands import approvals, operations
from reconciler.pipeline.decisions import PUSH
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.reports.survey import Survey
from reconciler.pipeline.repository import Repository
from reconciler.runtime import metrics
from reconciler.runtime.worker import Worker
from reconciler.server.notifier import Notifier

log = logging.getLogger(__name__)

_HOUSEKEEPING_SECONDS = 2
_CHECKS_PER_SECOND = 20


class Service:
    def __init__(
        self, engine: Engine, *, interval: float, resync: float, announce: Callable[[], None]
    ) -> None:
        self.engine, self._interval, self._resync, self._announce = engine, interval, resync, announce
        self.config_error = ""
        self.survey = Survey(engine)
        self._ready = False
        # Jobs only wake workers, so none overlaps itself, and none is dropped for being late.
        self._scheduler = AsyncIOScheduler(timezone=UTC, job_defaults={"misfire_grace_time": None})
        self._scheduler.add_listener(_note_lateness, EVENT_JOB_SUBMITTED)
        self._reloader = Worker("reload configuration", self._reload, engine.tasks, lambda _: None)
        self._polls: dict[str, float] = {}

    def start(self) -> None:
        self._every("config", self._interval, self._reloader.wake)
        self._every("resync", self._resync, self._check_all)
        self._every("housekeeping", _HOUSEKEEPING_SECONDS, self._keep_house)
        self._schedule_polls()
        self._scheduler.start()
        self.engine.decisions.listeners.append(self._decided)
        self.engine.tasks.start(self.engine.configurer.watch(self._reloader.wake), "watch configuration")
        self.engine.tasks.start(Notifier(self.engine, self.survey).run(lambda: self.engine.leading), "notify")

    def stop(self) -> None:
        self._scheduler.shutdown(wait=False)

    @property
    def ready(self) -> bool:
        """From the time that every repository and cluster has had its first try, whatever came of it."""
        engine = self.engine
        self._ready = self._ready or (
            all(repository.revision or repository.error for repository in engine.repositories.values())
            and all(member.connected or member.error for member in engine.members.values())
            and all(delivery.tried for delivery in engine.deliveries())
        )
        return self._ready

    def reload_soon(self) -> None:
        self._reloader.wake()

    def pushed(self, repository: Repository) -> None:
        self.engine.poll(repository)
        if not self.engine.role.serves_all:
            self.engine.decisions.set(Subject(PUSH, repository.identity.label), time.time())

    async def approve(self, ids: Set[str], clusters: Set[str]) -> list[str]:
        """Held actions and waiting partitions, which `clusters` narrows. Returns the ids that were found."""
        approved = await approvals.approve(self.engine, lambda target, held: target.request_id(held) in ids)
        approved += await operations.approve_elsewhere(self.engine, self.survey.elsewhere(), ids)
        return approved + await operations.approve_partitions(self.engine, ids, clusters)

    def _decided(self, subject: Subject) -> None:
        if subject.kind == PUSH:
            self._poll(subject.repo)
            self.reload_soon()

    def _every(self, name: str, seconds: float, work: Callable[[], None]) -> None:
        async def job() -> None:  # APScheduler would run a plain function in a thread.
            work()

        self._scheduler.add_job(job, "interval", seconds=seconds, id=name, replace_existing=True)

    def _schedule_polls(self) -> None:
        specs = {label: repository.access.repo.spec for label, repository in self.engine.repositories.items()}
        polls = {
            label: s.polling_interval or self._interval for label, s in specs.items() if not s.disable_polling
        }
        for label in self._polls.keys() - polls.keys():
            self._scheduler.remove_job(f"poll:{label}")
        for label, seconds in polls.items() - self._polls.items():
            self._every(f"poll:{label}", seconds, partial(self._poll, label))
        self._polls = polls
        # One that is not polled must still get its first commit.
        self._every("first-poll", self._interval, self._poll_unread)

    def _poll(self, label: str) -> None:
        if repository := self.engine.repositories.get(label):
            self.engine.poll(repository)

    def _poll_unread(self) -> None:
        for label, repository in self.engine.repositories.items():
            if label not in self._polls and repository.error:
                self.engine.poll(repository)

    async def _reload(self) -> float:
        try:
            if await self.engine.reload():
                log.info("the configuration is reloaded")
                self._schedule_polls()
            self.config_error = ""
        except ReconcilerError as error:
            if str(error) != self.config_error:
                log.error("the last good configuration stays in force: %s", error)
            self.config_error = str(error)
        return math.inf

    def _check_all(self) -> None:
        """Spread out, so that a large fleet's checks do not crowd out repairs."""
        members, loop = self.engine.members.values(), asyncio.get_running_loop()
        spread = min(self._resync / 2, (len(members) - 1) / _CHECKS_PER_SECOND)
        for member in members:
            loop.call_later(random.uniform(0, spread), member.check)
        self.engine.tasks.start(self.engine.releases.collect(self._resync), "collect the store")
        for repository in self.engine.repositories.values():
            if repository.refloat():
                self.engine.poll(repository)

    def _keep_house(self) -> None:
        self._announce()
        for member in self.engine.members.values():
            member.site.save_confirmations()
            member.note_reachability()
        self.engine.tasks.start(self.engine.save(), "save decisions")


def _note_lateness(event: JobSubmissionEvent) -> None:
    lateness = (datetime.now(UTC) - event.scheduled_run_times[0]).total_seconds()
    metrics.LATENESS_SECONDS.labels(event.job_id.partition(":")[0]).observe(lateness)
