"""Implements `diff`, which advances the ledgers in memory and compares them with the live objects."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from reconciler.api.config import Ref
from reconciler.api.release import Manifest
from reconciler.config.current import Role
from reconciler.config.inputs import Inputs
from reconciler.controllers.manager import reading_clusters, reading_ledgers, running
from reconciler.ledger.entries import Desired, Ledger
from reconciler.preview.deployed import Deployed, find_deployed
from reconciler.preview.diff import Difference, differences
from reconciler.preview.selection import bundles_at, bundles_in, desired_alone, refuse_unmatched
from reconciler.preview.working_copies import WorkingCopies, read_from
from reconciler.releases.resolver import Resolver
from reconciler.releases.revision import Revision
from reconciler.releases.staging import desired_state
from reconciler.render.folders import join
from reconciler.runtime.tasks import together
from reconciler.sources.git.checkout import Checkout
from reconciler.sources.source import open_source
from reconciler.state.clusters import ManagedCluster
from reconciler.state.deployments import RepoSync
from reconciler.state.stores import Stores

log = logging.getLogger(__name__)

_NEEDS_CONFIGURATION = "it depends on cluster groups or values that no ledger records; use `diff --config`"


async def run_diff(inputs: Inputs, *, fetch: bool) -> tuple[list[tuple[str, Difference]], list[str]]:
    """Returns each difference with its cluster's name, and the errors."""
    working_copies: dict[Ref, Checkout] = {}
    if deployed := await find_deployed(inputs):
        inputs = _as_deployed(inputs, deployed)
        if deployed.is_from_git:
            working_copies[deployed.head.repo.workspace, deployed.head.repo.name] = deployed.clone.checkout
    elif inputs.config and not fetch:
        copies = WorkingCopies(inputs.config)
        inputs = replace(inputs, opener=copies.open, amend=copies.choose_branch)
        working_copies = copies.used
    narrowed = bool(inputs.bundles or (deployed and deployed.clone.paths))
    controllers = reading_ledgers if narrowed else reading_clusters
    async with running(inputs, Role(writes=False), controllers) as (stores, _):
        await stores.activity.until_idle()
        _check_patterns(stores)
        _warn_of_stale_copies(stores, working_copies)
        preview = _Preview(stores, deployed, working_copies, narrowed=narrowed)
        found = [
            each for some in await together(map(preview.compare, stores.clusters.values())) for each in some
        ]
        failed = [f"{cluster}: {each.key}: {each.note}" for cluster, each in found if each.action == "error"]
        changes = [(cluster, each) for cluster, each in found if each.action != "error"]
        return changes, [*stores.problems(), *sorted(preview.errors), *failed]


def _as_deployed(inputs: Inputs, deployed: Deployed) -> Inputs:
    log.info("comparing %s with repository %s", deployed.location, deployed)
    writer = deployed.head.writer
    if not (writer and writer.spec is not None):
        log.warning("its ledger does not record its paths until its next sync; give any with --path")
    return replace(
        inputs,
        amend=deployed.in_place_of_source,
        opener=lambda repo, *rest: open_source(read_from(str(deployed.location), repo), *rest),
    )


def _check_patterns(stores: Stores) -> None:
    revisions = [repo.revision for repo in stores.repos.values() if repo.revision]
    if len(revisions) == len(stores.repos) and all(each.connected for each in stores.clusters.values()):
        recorded = {name for sync in stores.all_syncs() for name in sync.ledger.entries}
        refuse_unmatched(stores.inputs.bundles, bundles_in(revisions) | recorded)


def _warn_of_stale_copies(stores: Stores, working_copies: Mapping[Ref, Checkout]) -> None:
    commits = {((s.identity.workspace, s.identity.name), s.ledger.commit) for s in stores.all_syncs()}
    for ref, commit in sorted(commits):
        if commit and ref in working_copies and working_copies[ref].lacks(commit):
            problem = "the working copy lacks the deployed commit %s of %s, whose changes show as undone"
            log.warning(f"{problem}; pull or rebase first", commit[:10], ref[1])


class _Part(NamedTuple):
    """One repository's part of a cluster's preview."""

    sync: RepoSync
    revision: Revision
    chosen: set[str]
    desired: Desired


async def _rendered(cluster: ManagedCluster, parts: list[_Part]) -> list[_Part]:
    """Renders the chosen bundles, or all of the cluster's if any other could alter the result."""

    def is_served(manifest: Manifest) -> bool:
        return manifest.key.type in cluster.kube.mapper.preferred

    def arguments(part: _Part) -> tuple[Revision, Ledger, Resolver, str]:
        return part.revision, part.sync.ledger, cluster.resolver, part.desired.scope

    alone = await together(desired_alone(part.chosen, *arguments(part), is_served) for part in parts)
    found = [desired for desired in alone if desired]
    if len(found) < len(parts):
        found = await together(desired_state(*arguments(part)) for part in parts)
    return [part._replace(desired=desired) for part, desired in zip(parts, found, strict=True)]


class _Preview:
    """Owns one run's errors. It replaces the stores' ledgers in memory, so it can compare only once."""

    def __init__(
        self,
        stores: Stores,
        deployed: Deployed | None,
        working_copies: Mapping[Ref, Checkout],
        *,
        narrowed: bool,
    ) -> None:
        self.errors: set[str] = set()
        self._stores = stores
        self._deployed = deployed
        self._working_copies = working_copies
        self._narrowed = narrowed

    async def compare(self, cluster: ManagedCluster) -> list[tuple[str, Difference]]:
        stored = [sync.ledger for sync in cluster.syncs.values()]
        parts = [
            _Part(sync, revision, self._chosen(sync, revision), sync.gather_staged(revision))
            for sync in cluster.syncs.values()
            if (revision := self._stores.repos[sync.label].revision) and (self._narrowed or sync.is_staged)
        ]
        if self._narrowed:
            parts = await _rendered(cluster, parts)
        # An object may move between repositories, so every ledger is advanced before any is compared.
        covered = [(part.sync, self._advance(part)) for part in parts]
        found = await together(
            differences(cluster, sync, stored=stored, only=names) for sync, names in covered
        )
        return [(cluster.name, each) for some in found for each in some]

    def _advance(self, part: _Part) -> set[str]:
        """Advances one ledger in memory, and returns the bundles to compare."""
        sync, revision, chosen, desired = part
        chosen |= {new for new, old in desired.moves.items() if old in chosen}
        for name in chosen & desired.unknown.keys():
            if not desired.unknown[name].withheld:
                self.errors.add(f"bundle {name}: {desired.unknown[name].message}")
        for name in chosen & revision.scan.bundles.keys():
            if self._deployed and self._deployed.needs_configuration(revision.scan.bundles[name]):
                self.errors.add(f"bundle {name}: {_NEEDS_CONFIGURATION}")
                chosen.remove(name)
        sync.journal.preview(partial(sync.advanced, desired=self._as_merged(sync, desired)))
        return chosen

    def _chosen(self, sync: RepoSync, revision: Revision) -> set[str]:
        names = bundles_in([revision]) | sync.ledger.entries.keys()
        deployed = self._deployed
        if deployed and deployed.clone.paths:
            folders = {name: entry.origin.directory for name, entry in sync.ledger.entries.items()}
            folders |= {name: failure.directories[0] for name, failure in revision.scan.failures.items()}
            folders |= {name: bundle.directory for name, bundle in revision.scan.bundles.items()}
            in_clone = {name: join(deployed.folder, folder) for name, folder in folders.items()}
            # A folder that is in no bundle, such as a kustomize base, may be read by any.
            names = bundles_at(deployed.clone.paths, in_clone) or names
        return set(filter(self._stores.inputs.chooses, names))

    def _as_merged(self, sync: RepoSync, desired: Desired) -> Desired:
        """Lets a working copy continue the ledger's history, as it will once it is merged."""
        ledger = sync.ledger
        if self._deployed and not self._deployed.is_on_disk:
            return replace(desired, lineage=ledger.lineage, scope=ledger.scope)
        if (sync.identity.workspace, sync.identity.name) in self._working_copies:
            return replace(desired, lineage=ledger.lineage)
        return desired
