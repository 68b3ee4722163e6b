"""The record of decisions that span clusters. Those that bind a ledger are copied into it as well."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Set
from pathlib import Path
from typing import Protocol

import orjson

from reconciler.api.config import Ref
from reconciler.api.data import Json
from reconciler.api.decisions import Decision, Facts, Subject, restored, stored
from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.runtime.files import write_atomically

log = logging.getLogger(__name__)

FORMAT = 1
PAUSE, ROLLBACK = "pause", "rollback"
# Word for other processes: that a held action is approved, and that a webhook has come.
RELEASE, PUSH = "release", "push"
# Losing one of these could release something or move it, so ledgers keep copies. Losing any other only delays.
BINDING = {PAUSE, ROLLBACK, "placement"}


def cluster_name(ref: Ref) -> str:
    return "/".join(ref)


def ref_of(name: str) -> Ref:
    workspace, _, cluster = name.partition("/")
    return workspace, cluster


def later(known: Facts, others: Facts) -> dict[Subject, Decision]:
    """Those of `others` that stand."""
    return {s: d for s, d in others.items() if s not in known or known[s].at < d.at}


def worth_keeping(facts: Facts, withdrawn_seconds: float) -> dict[Subject, Decision]:
    since = time.time() - withdrawn_seconds
    return {s: d for s, d in facts.items() if d.value is not None or s.kind in BINDING or d.at > since}


def encode(facts: Facts) -> bytes:
    return orjson.dumps({"format": FORMAT, "facts": stored(facts)})


def decode(data: bytes) -> Facts:
    try:
        record = orjson.loads(data)
        if record["format"] > FORMAT:
            raise ReconcilerError(
                f"the record of decisions has format {record['format']}; upgrade reconciler"
            )
        return restored(record["facts"])
    except (ValueError, KeyError, TypeError):
        log.warning("the record of decisions is damaged; it will be rebuilt from the ledgers")
        return {}


class Shelf(Protocol):
    """Where the record is kept."""

    withdrawn_seconds: float  # For which it keeps a withdrawal, so that other processes see it.

    async def load(self) -> Facts: ...

    async def store(self, facts: Facts, changed: Set[Subject]) -> Facts:
        """Merges, since other processes may share it. Returns what it has learnt from them."""


class FileShelf:
    withdrawn_seconds = 0.0

    def __init__(self, path: Path) -> None:
        self._path = path

    async def load(self) -> Facts:
        try:
            return decode(self._path.read_bytes())
        except OSError:
            return {}

    async def store(self, facts: Facts, changed: Set[Subject]) -> Facts:
        learnt = later(facts, await self.load())
        data = encode(worth_keeping({**facts, **learnt}, self.withdrawn_seconds))
        try:
            await asyncio.to_thread(write_atomically, self._path, data)
        except OSError as error:
            raise TransientError(f"cannot write {self._path}: {error.strerror}") from None
        return learnt


class Decisions:
    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf
        self._facts: dict[Subject, Decision] = {}
        self._binding: defaultdict[str, set[Subject]] = defaultdict(set)  # By cluster, or "" for any.
        self._standing: defaultdict[str, set[Subject]] = defaultdict(set)  # By kind.
        self._saving = asyncio.Lock()
        self.unsaved: set[Subject] = set()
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
        return sorted(self._standing[kind])

    def facts(self, subjects: Iterable[Subject]) -> dict[Subject, Decision]:
        return {subject: self._facts[subject] for subject in subjects}

    def merge(self, facts: Facts, *, saved: bool = False) -> None:
        for subject, decision in later(self._facts, facts).items():
            self._put(subject, decision, saved=saved)

    def concerning(self, cluster: Ref) -> dict[Subject, Decision]:
        """The binding decisions, of any repository."""
        return self.facts((*self._binding[""], *self._binding.get(cluster_name(cluster), ())))

    def binding(self, repo: str, cluster: Ref, bundles: Container[str]) -> dict[Subject, Decision]:
        facts = self.concerning(cluster).items()
        return {s: d for s, d in facts if s.repo in ("", repo) and (not s.bundle or s.bundle in bundles)}

    def follow_move(self, repo: str, old: str, new: str) -> None:
        moved = {
            s._replace(bundle=new): d for s, d in self._facts.items() if (s.repo, s.bundle) == (repo, old)
        }
        self.merge(moved)

    async def load(self) -> None:
        self.merge(await self.shelf.load(), saved=True)

    async def save(self) -> None:
        async with self._saving:
            if not self.unsaved:
                return
            changed, self.unsaved = self.unsaved, set()
            try:
                self.merge(await self.shelf.store(dict(self._facts), changed), saved=True)
            except BaseException:  # A save that is cancelled is made up for at the stop.
                self.unsaved |= changed
                raise
            self._facts = worth_keeping(self._facts, self.shelf.withdrawn_seconds) | self.facts(self.unsaved)

    def note_loss(self) -> None:
        """Some of the stored record has gone."""
        self.unsaved |= self._facts.keys()

    def _put(self, subject: Subject, decision: Decision, *, saved: bool = False) -> None:
        self._facts[subject] = decision
        if not saved:
            self.unsaved.add(subject)
        standing = self._standing[subject.kind]
        (standing.discard if decision.value is None else standing.add)(subject)
        if subject.kind in BINDING:
            self._binding[subject.cluster].add(subject)
        for listener in self.listeners:
            listener(subject)
