"""Follows one GitRepo: polls its source, and turns each new snapshot into a revision."""

import asyncio
import logging
import re
from collections.abc import Callable
from pathlib import Path

from reconciler.api.config import GitRepo
from reconciler.api.data import digest
from reconciler.api.decisions import Subject
from reconciler.api.errors import InputError, InputErrors, ReconcilerError
from reconciler.api.ledger import Identity
from reconciler.api.tree import Snapshot
from reconciler.formats.fleet.scan import Scan, Scanner
from reconciler.pipeline.decisions import Decisions
from reconciler.pipeline.revision import Revision, revise
from reconciler.plan.placement.seating import Topic
from reconciler.plan.placement.seats import Assignment
from reconciler.plan.targets import Workspace
from reconciler.render.job import Access
from reconciler.runtime import metrics
from reconciler.sources import urls
from reconciler.sources.source import Source, open_source

log = logging.getLogger(__name__)

PLACEMENT = "placement"
_SOURCE_FIELDS = {
    "repo",
    "branch",
    "revision",
    "client_secret_name",
    "ca_bundle",
    "insecure_skip_tls_verify",
    "proxy",
    "verify",
}


def identify(repo: GitRepo, *, with_paths: bool) -> Identity:
    """Stored on clusters, so this must never change."""
    url = urls.normalise(repo.spec.repo)
    unique = digest(repo.workspace, repo.name, url, _paths(repo) if with_paths else [])[:10]
    readable = re.sub("[^a-z0-9]+", "-", repo.name.lower())[:40].strip("-")
    return Identity(label=f"{readable or 'repo'}-{unique}", workspace=repo.workspace, name=repo.name, url=url)


def _paths(repo: GitRepo) -> list[str]:
    return sorted({str(Path(path.strip("/") or ".")) for path in repo.spec.paths} - {"."})


def subject_of(repo: str, topic: Topic) -> Subject:
    """A rule's decision is copied into every ledger of the repository, so any one of them restores it."""
    if topic.is_rule:
        return Subject(PLACEMENT, repo, detail=f"{topic.stage}/{topic.name}")
    return Subject(PLACEMENT, repo, topic.name, detail=topic.stage)


class Repository:
    def __init__(
        self,
        identity: Identity,
        access: Access,
        workspace: Workspace,
        state_dir: Path,
        decisions: Decisions,
        opener: Callable[..., Source] = open_source,
    ) -> None:
        self.identity, self.access, self.workspace = identity, access, workspace
        self.source = opener(access.repo, lambda: self.access.secrets, state_dir / "git", [state_dir])
        self.revision: Revision | None = None
        self.token = ""  # Names the revision, alike in every process that has read the same.
        self.error: ReconcilerError | None = None
        self.polls = 0  # Successful ones, counted as they begin.
        self._scanner = Scanner(access)
        self._begun = 0
        self.refusal: ReconcilerError | None = None  # Why it must not be fetched at all.
        self.troubles: dict[Topic, str] = {}  # Placement's failures.
        self.outdated = False  # A placement decision is newer than the revision.
        self.on_revised: Callable[[], None] = lambda: None
        self._decisions, self._revising, self._refloat = decisions, asyncio.Lock(), False

    @property
    def scope(self) -> list[object]:
        """What selects bundles other than commits do. A pinned revision moves on as commits do."""
        repo = (
            self.revision.access if self.revision else self.access
        ).repo  # An edit counts once it is read.
        return [repo.spec.branch, _paths(repo), sorted((b.base, b.options) for b in repo.spec.bundles)]

    def serves(self, repo: GitRepo) -> bool:
        """Whether an edited GitRepo can keep this source."""
        return repo.spec.model_dump(include=_SOURCE_FIELDS) == self.access.repo.spec.model_dump(
            include=_SOURCE_FIELDS
        )

    def configure(self, access: Access, workspace: Workspace) -> None:
        if access != self.access:
            self.access, self._scanner = access, Scanner(access)
        self.workspace = workspace

    def refloat(self) -> bool:
        """Makes the next poll resolve floating references again. False if there are none."""
        targeted = self.revision.targeted.values() if self.revision else ()
        self._refloat = any(variant.floating for classes in targeted for variant, _ in classes)
        return self._refloat

    def is_current(self, revision: Revision) -> bool:
        return (
            revision is self.revision
            and revision.access is self.access
            and revision.workspace is self.workspace
        )

    async def rearrange(self) -> None:
        """Follows the record of decisions, which needs no poll: a failover must not wait for Git."""
        async with self._revising:
            if last := self.revision:
                # An edit of both GitRepo and clusters counts as a whole, once it is read.
                workspace = self.workspace if last.access is self.access else last.workspace
                if self.outdated or self.troubles != last.troubles or workspace is not last.workspace:
                    await self._revise(last.snapshot, last.scanned, last.access, workspace)

    def next_poll(self) -> int:
        """The number of a poll that has not begun yet."""
        return self._begun + 1

    async def refresh(self) -> None:
        """On failure the last good revision stays, and `error` says why."""
        self._begun = number = self._begun + 1
        try:
            if self.refusal:
                raise self.refusal.with_traceback(None)
            with metrics.FETCH_SECONDS.time():
                snapshot = await self.source.poll()
            async with self._revising:
                await self._read(snapshot)
        except ReconcilerError as error:
            metrics.FETCHES.labels(self.identity.name, "failed").inc()
            if str(error) != str(self.error):
                log.error("repository %s: %s", self.identity.name, error)
            self.error = error
        else:
            metrics.FETCHES.labels(self.identity.name, "ok").inc()
            self.error, self.polls = None, number

    async def _read(self, snapshot: Snapshot) -> None:
        last, access, workspace = self.revision, self.access, self.workspace
        refloat, self._refloat = self._refloat, False
        if last and last.snapshot is snapshot and last.access is access and not _worth_another_try(last.scan):
            if last.workspace is workspace and not refloat:
                return
            scan = last.scanned
        else:
            scan = await self._scanner.scan(snapshot.tree)
            self._tell(scan, last, snapshot)
        await self._revise(snapshot, scan, access, workspace, refloat=refloat)

    async def _revise(
        self, snapshot: Snapshot, scan: Scan, access: Access, workspace: Workspace, *, refloat: bool = False
    ) -> None:
        self.outdated = False
        self.revision = revision = await asyncio.to_thread(
            revise,
            self.revision,
            snapshot,
            scan,
            access,
            workspace,
            recall=self._recall,
            troubles=dict(self.troubles),
            refloat=refloat,
        )
        answers = sorted((tuple(topic), answer.stored()) for topic, answer in revision.answers.items())
        self.token = digest(snapshot.commit, workspace.fingerprint, access.repo.model_dump_json(), answers)
        self.troubles = {topic: why for topic, why in self.troubles.items() if topic in revision.questions}
        self.on_revised()

    def _recall(self, topic: Topic) -> Assignment | None:
        value = self._decisions.get(subject_of(self.identity.label, topic))
        return Assignment.restored(value) if value else None

    def _tell(self, scan: Scan, last: Revision | None, snapshot: Snapshot) -> None:
        name = self.identity.name
        if last is None or last.snapshot.commit != snapshot.commit:
            log.info(
                "repository %s is at %s; bundles: %d",
                name,
                snapshot.commit[:10],
                len(scan.bundles) + len(scan.failures),
            )
        told = {*last.scan.warnings, *map(str, last.scan.errors)} if last else set()
        for warning in (warning for warning in scan.warnings if warning not in told):
            log.warning("repository %s: %s", name, warning)
        for error in (error for error in scan.errors if str(error) not in told):
            log.error("repository %s: %s", name, error)

    def problems(self) -> list[str]:
        """What is wrong with the repository as a whole."""
        found = [str(self.error)] if self.error else []
        if scan := self.revision and self.revision.scan:
            found += map(str, scan.errors)
            if not (scan.bundles or scan.failures or scan.errors):
                found.append("it holds no manifests, kustomization or chart; check the branch and paths")
        return [*found, *self.troubles.values()]


def _worth_another_try(scan: Scan) -> bool:
    errors = (*scan.errors, *(failure.error for failure in scan.failures.values()))
    return not all(isinstance(error, InputError | InputErrors) for error in errors)
