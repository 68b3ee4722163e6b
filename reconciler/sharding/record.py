"""The record of decisions in the home. It is spread over pages, since one ConfigMap would not hold a fleet's."""

import asyncio
import logging
import zlib
from collections import defaultdict
from collections.abc import Set

from reconciler.api.decisions import Decision, Facts, Subject
from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.kube.errors import ApiError
from reconciler.pipeline.decisions import Decisions, decode, encode, later, worth_keeping
from reconciler.runtime.tasks import together
from reconciler.sharding.home import Home
from reconciler.sharding.papers import pack

log = logging.getLogger(__name__)

PAGES = 32
_ATTEMPTS, _SAVE_SECONDS = 5, 5


def page_of(subject: Subject) -> int:
    return zlib.crc32("\0".join(subject).encode()) % PAGES


class HomeShelf:
    withdrawn_seconds = 600.0

    def __init__(self, home: Home, decisions: Decisions) -> None:
        self._home, self._decisions = home, decisions
        self._names = [home.options.name(f"decisions-{page}") for page in range(PAGES)]
        saver = home.worker("save decisions", decisions.save, home.tasks)
        decisions.listeners.append(lambda subject: saver.wake() if subject in decisions.unsaved else None)
        home.papers.listeners.append(self._changed)

    async def load(self) -> Facts:
        return {subject: made for name in self._names for subject, made in self._read(name).items()}

    async def store(self, facts: Facts, changed: Set[Subject]) -> Facts:
        pages: defaultdict[str, dict[Subject, Decision]] = defaultdict(dict)
        for subject in changed:
            pages[self._names[page_of(subject)]][subject] = facts[subject]
        try:
            async with asyncio.timeout(_SAVE_SECONDS):
                await together(self._add(name, page) for name, page in pages.items())
        except TimeoutError:
            raise TransientError("the home cluster did not take the decisions in time") from None
        return {}  # The watch brings what others decide.

    async def _add(self, name: str, facts: Facts) -> None:
        papers = self._home.papers
        for attempt in range(1, _ATTEMPTS + 1):
            stored = self._read(name)
            if not (news := later(stored, facts)):
                return None
            packed = pack(encode(worth_keeping({**stored, **news}, self.withdrawn_seconds)))
            try:
                return await papers.write(self._home.client, name, papers[name]._replace(packed=packed))
            except ApiError as error:
                if error.status != 409 or attempt == _ATTEMPTS:
                    raise
                await asyncio.sleep(0.02 * 2**attempt)  # For the watch to bring the other's write.

    def _read(self, name: str) -> Facts:
        return decode(paper.content) if (paper := self._home.papers.all.get(name)) else {}

    def _changed(self, name: str) -> None:
        if name not in self._names:
            return
        if name not in self._home.papers.all:
            self._decisions.note_loss()
        try:
            self._decisions.merge(self._read(name), saved=True)
        except ReconcilerError as error:
            log.error("%s", error)
