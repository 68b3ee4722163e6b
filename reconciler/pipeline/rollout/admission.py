"""Decides which of a repository's changes one cluster takes now, and reports how it stands."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from reconciler.api.config import Cluster, Schedule
from reconciler.api.decisions import Decision, Facts, Subject
from reconciler.api.ledger import Desired, Entry, Unknown
from reconciler.api.rollout import Strategy
from reconciler.converge.tenant import Tenant
from reconciler.pipeline.decisions import PAUSE, ROLLBACK, cluster_name
from reconciler.pipeline.repository import Repository
from reconciler.pipeline.revision import Revision
from reconciler.pipeline.rollout.rollouts import KNOWN, Rollouts
from reconciler.plan.board import ABSENT, Standing
from reconciler.plan.moves import moves_by_content
from reconciler.plan.partitions import is_staged
from reconciler.plan.succession import FAILED, HEALTHY, origin_after_rollback
from reconciler.plan.windows import closure

ITS_TURN = "it waits for its turn"  # The rollout knows more, and status asks it.
READING = "the other clusters' ledgers are being read, in case they record a pause"
CHECKING = "the health of its present release is being read"
_REMOVAL = "removal"


class _Staged(NamedTuple):
    release: str | None
    input: str = ""
    frozen: str = ""
    failing: bool = False


_UNKNOWN = _Staged(None)


class Admission:
    def __init__(
        self, rollouts: Rollouts, repository: Repository, tenant: Tenant, *, observes_first: bool
    ) -> None:
        """`observes_first` lets a release found at start be judged before it is replaced, for rollback."""
        self._rollouts, self._repository, self._tenant = rollouts, repository, tenant
        self._decisions, self._label = rollouts.decisions, tenant.identity.label
        self._observes_first = observes_first
        self._cluster: Cluster | None = None
        self._staged: dict[str, _Staged] = {}
        self._coordinated: set[str] = set()
        self._moves: dict[str, str] = {}
        self.token = ""  # Of the revision that was last judged.
        self.departing: dict[str, Strategy] = {}
        # A waiting release, and the commit that brought it.
        self._first_staged: dict[str, tuple[str, str]] = {}
        self._facts: Facts = {}
        self._window, self._window_changes_at = "", math.inf
        self.changes_at = math.inf  # When a window that holds something back may open.

    def admit(
        self, desired: Desired, revision: Revision, cluster: Cluster, schedules: Sequence[Schedule]
    ) -> Desired:
        """`desired`, with what must wait moved from `wanted` to `unknown`."""
        self._cluster, entries = cluster, self._tenant.ledger.entries
        self._decisions.merge(self._tenant.ledger.decisions)
        moves = {**moves_by_content(entries, desired), **desired.moves}
        for name, former in moves.items():
            self._decisions.follow_move(self._label, former, name)
        staying = {*desired.wanted, *desired.unknown, *moves.values()}
        departing = {name: entry for name, entry in entries.items() if entry.release and name not in staying}
        self._facts = self._decisions.binding(self._label, cluster.ref, {*entries, *desired.wanted})
        self._window, self._window_changes_at = closure(schedules, time.time())
        self.changes_at = math.inf

        wanted, unknown = {}, dict(desired.unknown)
        self._staged = {name: _Staged(None, failing=bool(each.error)) for name, each in unknown.items()}
        for name in (*desired.wanted, *departing):
            old, new = entries.get(moves.get(name, name)), desired.wanted.get(name)
            verdict = self._judge(name, old, new and self._with_facts(name, new, old, revision), revision)
            if isinstance(verdict, Unknown):
                unknown[name] = verdict
            elif verdict:
                wanted[name] = verdict

        self._coordinated = {name for name in self._staged if _is_staged(revision, name, entries.get(name))}
        self._moves, self.token = moves, self._repository.token
        self.departing = {name: entry.strategy for name, entry in departing.items() if entry.strategy}
        standings = {name: self.standing(name) for name in self._coordinated}
        self._rollouts.report(self._label, cluster.ref, self.token, standings, self.departing)
        return replace(desired, wanted=wanted, unknown=unknown, moves=moves, decisions=self._facts)

    def _judge(
        self, name: str, old: Entry | None, new: Entry | None, revision: Revision
    ) -> Entry | Unknown | None:
        """The entry that the bundle is to have, None if it may leave, or why it stays as it is."""
        assert self._cluster
        staged = (
            _Staged(new.release.id, new.origin.input[:16])
            if new and new.release
            else _Staged(ABSENT, _REMOVAL)
        )
        undo = self._facts.get(Subject(ROLLBACK, self._label, name, cluster_name(self._cluster.ref)))
        if undo and _still_rolled_back(undo, staged, revision.snapshot.commit):
            self._staged[name] = staged._replace(frozen=undo.value["reason"])
            if old and old.release and old.previous and old.release.id == undo.value["undo"]:
                self.changes_at = 0  # The next pass shows the bad release as held back.
                return _undone(old)
            return _withheld(undo.value["reason"], old)
        if old and old.release and _has(old, new):
            self._staged[name] = staged._replace(release=old.release.id)
            return new
        frozen = self._pause(name, old, revision) or self._window
        self._staged[name] = staged._replace(frozen=frozen)
        if self._window:
            self.changes_at = min(self.changes_at, self._window_changes_at)
        reason = frozen or self._delay(name, old, staged, revision)
        return _withheld(reason, new) if reason else new

    def withheld(self, name: str, reason: str) -> str:
        """The full reason, for status."""
        return (
            self._rollouts.reason(self._label, name, self._cluster.ref)
            if reason == ITS_TURN and self._cluster
            else reason
        )

    def changed(self, name: str) -> None:
        """The bundle's entry or report has changed."""
        if name in self._coordinated and self._cluster:
            self._rollouts.update(self._label, self._cluster.ref, name, self.standing(name))

    def refresh(self) -> None:
        for name in self._coordinated:
            self.changed(name)

    def recorded(self) -> None:
        """After the offer. A moved bundle's standing was that of its old name until now."""
        for name in self._moves:
            self.changed(name)

    def coordinates(self, name: str) -> bool:
        return name in self._coordinated

    def standings(self) -> dict[str, Standing]:
        """Of every bundle, staged or not."""
        return {name: self.standing(name) for name in sorted({*self._staged, *self._tenant.ledger.entries})}

    def standing(self, name: str) -> Standing:
        staged, entries = self._staged.get(name, _UNKNOWN), self._tenant.ledger.entries
        name, frozen = name if name in entries else self._moves.get(name, name), bool(staged.frozen)
        if (entry := entries.get(name)) is None:
            return Standing(
                staged.release, ABSENT, True, frozen=frozen, failing=staged.failing, input=staged.input
            )
        run = self._tenant.runs[name]
        report = run.report
        failing = staged.failing or report.degraded or (report.state == "ErrApplied" and not report.hopeful)
        if entry.release is None:
            gone = not (report.hopeful or report.removing)
            return Standing(staged.release, ABSENT, gone, frozen=frozen, failing=failing, input=staged.input)
        unread = run.was_healthy is None and name not in self._tenant.brought
        return Standing(
            staged=staged.release,
            released=None if unread else entry.release.id,
            available=report.ready and FAILED not in entry.notes,
            frozen=frozen,
            failing=failing,
            proven=bool(run.was_healthy) or entry.noted(HEALTHY),
            undoable=entry.previous is not None,
            input=staged.input,
            released_at=entry.released_at,
            commit=entry.commit,
        )

    def _with_facts(self, name: str, new: Entry, old: Entry | None, revision: Revision) -> Entry:
        bundle = revision.scan.bundles.get(name)
        if bundle and (bundle.spec.rollout_strategy or bundle.spec.paused):
            new = replace(new, strategy=bundle.spec.rollout_strategy, paused=bundle.spec.paused)
        if _has(old, new) or new.release is None:
            self._first_staged.pop(name, None)
            return new
        if self._first_staged.get(name, ("", ""))[0] != new.release.id:
            self._first_staged[name] = new.release.id, revision.snapshot.commit
        return replace(new, commit=self._first_staged[name][1])

    def _pause(self, name: str, old: Entry | None, revision: Revision) -> str:
        assert self._cluster
        pauses = [
            decision
            for subject, decision in self._facts.items()
            if subject.kind == PAUSE and subject.bundle in ("", name)
        ]
        latest = max(pauses, key=lambda decision: decision.at, default=None)
        if latest and latest.value:
            return "it is paused; run `reconciler resume`"
        if self._cluster.spec.paused or self._repository.access.repo.spec.paused:
            return (
                f"the {'Cluster' if self._cluster.spec.paused else 'GitRepo'} is paused in the configuration"
            )
        if bundle := revision.scan.bundles.get(name):
            return "the bundle is paused in its fleet.yaml" if bundle.spec.paused else ""
        if old and old.paused and not (latest and latest.at > old.released_at):
            return f"it was paused when it left Git; run `reconciler resume {name}`"
        return ""

    def _delay(self, name: str, old: Entry | None, staged: _Staged, revision: Revision) -> str:
        assert self._cluster
        found = old is not None and name not in self._tenant.brought
        if found and not self._decisions.get(Subject(KNOWN, self._label)):
            return READING
        if _is_staged(revision, name, old):
            return (
                ""
                if self._rollouts.grant(self._label, name, self._cluster.ref) == staged.release
                else ITS_TURN
            )
        unread = self._observes_first and name in self._tenant.landing and name not in self._tenant.brought
        return CHECKING if unread else ""


def _is_staged(revision: Revision, name: str, old: Entry | None) -> bool:
    bundle = revision.scan.bundles.get(name)
    strategy = bundle.spec.rollout_strategy if bundle else old.strategy if old else None
    return is_staged(strategy, revision.cluster_counts.get(name, old.clusters if old else 0))


def _has(old: Entry | None, new: Entry | None) -> bool:
    """Whether the cluster has the release, or has tried it under `atomic` and gone back."""
    if old is None or new is None or old.release is None:
        return False
    return old.release is new.release or (FAILED in old.notes and old.origin.input == new.origin.input)


def _still_rolled_back(undo: Decision, staged: _Staged, commit: str) -> bool:
    return bool(
        undo.value
        and (
            undo.value["input"] == staged.input
            or (not undo.value["input"] and undo.value["commit"] == commit)
        )
    )


def _undone(entry: Entry) -> Entry:
    """With no input, so that the bad one is not taken to give these manifests."""
    origin = replace(origin_after_rollback(entry), input="")
    return replace(
        entry, release=entry.previous, origin=origin, commit=entry.previous_commit, event="rollback"
    )


def _withheld(reason: str, staged: Entry | None) -> Unknown:
    manifests = staged.release.manifests if staged and staged.release else ()
    keys, names = frozenset(m.key for m in manifests), {m.key.name for m in manifests}
    return Unknown(withheld=reason, staged=keys, may_contain=names.__contains__)
