"""The record of decisions that span clusters. Those that bind a ledger are copied into it as well."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Container
from pathlib import Path
from typing import Protocol

import orjson

from reconciler.model.config import Ref
from reconciler.model.data import Json
from reconciler.model.decisions import Decision, Facts, Subject, restored, stored
from reconciler.model.errors import ReconcilerError, TransientError
from reconciler.store.files import write_atomically

log = logging.getLogger(__name__)

FORMAT = 1
PAUSE, ROLLBACK = "pause", "rollback"
# Losing one of these could release something or move it, so ledgers keep copies. Losing any other only delays.
BINDING = {PAUSE, ROLLBACK, "placement"}


def cluster_name(ref: Ref) -> str:
    return "/".join(ref)


class Shelf(Protocol):
    """Where the record is kept."""

    async def update(self, change: Callable[[bytes | None], bytes | None]) -> None:
        """Calls `change` with what is stored, and stores its result unless that is None."""


class FileShelf:
    def __init__(self, path: Path) -> None:
        self._path = path

    async def update(self, change: Callable[[bytes | None], bytes | None]) -> None:
        data = None
        with contextlib.suppress(OSError):
            data = self._path.read_bytes()
        if (data := change(data)) is not None:
            try:
                await asyncio.to_thread(write_atomically, self._path, data)
            except OSError as error:
                raise TransientError(f"cannot write {self._path}: {error.strerror}") from None


class Decisions:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._facts: dict[Subject, Decision] = {}
        self._binding: defaultdict[str, set[Subject]] = defaultdict(set)  # By cluster, or "" for any.
        self._saving = asyncio.Lock()
        self.unsaved = False
        self.listeners: list[Callable[[Subject], None]] = []

    def get(self, subject: Subject) -> Json:
        return decision.value if (decision := self._facts.get(subject)) else None

    def set(self, subject: Subject, value: Json) -> None:
        """None withdraws a decision."""
        if (
            value != self.get(subject) or subject.kind == PAUSE
        ):  # A later, equal pause overrides narrower ones.
            last = self._facts.get(subject)
            self._put(subject, Decision(value, max(time.time(), last.at + 1e-3 if last else 0)))

    def about(self, kind: str) -> list[Subject]:
        return [
            subject
            for subject, made in self._facts.items()
            if subject.kind == kind and made.value is not None
        ]

    def merge(self, facts: Facts) -> None:
        for subject, decision in facts.items():
            if subject not in self._facts or self._facts[subject].at < decision.at:
                self._put(subject, decision)

    def binding(self, repo: str, cluster: Ref, bundles: Container[str]) -> dict[Subject, Decision]:
        subjects = (*self._binding[""], *self._binding.get(cluster_name(cluster), ()))
        return {
            s: self._facts[s]
            for s in subjects
            if s.repo in ("", repo) and (not s.bundle or s.bundle in bundles)
        }

    def follow_move(self, repo: str, old: str, new: str) -> None:
        moved = {
            s._replace(bundle=new): d for s, d in self._facts.items() if (s.repo, s.bundle) == (repo, old)
        }
        self.merge(moved)

    async def load(self) -> None:
        await self._shelf.update(self._absorb)

    async def save(self) -> None:
        """Merges first, since another process may share the record."""

        def change(data: bytes | None) -> bytes:
            self._absorb(data)
            self.unsaved = False
            self._facts = {s: d for s, d in self._facts.items() if d.value is not None or s.kind in BINDING}
            return orjson.dumps({"format": FORMAT, "facts": stored(self._facts)})

        async with self._saving:
            try:
                await self._shelf.update(change)
            except ReconcilerError:
                self.unsaved = True
                raise

    def _absorb(self, data: bytes | None) -> None:
        if data is None:
            return
        try:
            record = orjson.loads(data)
            if record["format"] > FORMAT:
                raise ReconcilerError(
                    f"the record of decisions has format {record['format']}; upgrade reconciler"
                )
            self.merge(restored(record["facts"]))
        except (ValueError, KeyError, TypeError):
            log.warning("the record of decisions is damaged; it will be rebuilt from the ledgers")

    def _put(self, subject: Subject, decision: Decision) -> None:
        self._facts[subject], self.unsaved = decision, True
        if subject.kind in BINDING:
            self._binding[subject.cluster].add(subject)
        for listener in self.listeners:
            listener(subject)
