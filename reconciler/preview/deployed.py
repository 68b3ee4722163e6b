"""Finds, among the ledgers on a cluster, the repository of which a clone is a working copy."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from reconciler.api.config import Configuration, GitRepo
from reconciler.api.errors import ReconcilerError, UsageError
from reconciler.api.fleet import Bundle
from reconciler.api.identity import identify
from reconciler.config.current import Role
from reconciler.config.inputs import Inputs
from reconciler.controllers.manager import reading_ledgers, running
from reconciler.ledger.codec import Head
from reconciler.ledger.store import read_heads
from reconciler.preview.clone import Clone
from reconciler.preview.selection import overlap
from reconciler.render.folders import join
from reconciler.sources import urls
from reconciler.sources.git.checkout import Checkout, is_same_repository, lineage_of

log = logging.getLogger(__name__)

_FROM_CONFIGURATION = re.compile(r'"cluster_group(_selector)?":|\.Cluster(Values|Annotations)\b')


@dataclass(frozen=True, slots=True)
class Deployed:
    """A repository as its ledger describes it, and where its files are in a clone."""

    head: Head
    clone: Clone
    folder: str = ""  # If a folder was deployed, this is its counterpart below the clone's root.

    @property
    def location(self) -> Path:
        return self.clone.checkout.root / self.folder

    @property
    def is_from_git(self) -> bool:
        """Whether it follows commits. Only the lineage of a folder has an origin."""
        return not self.head.lineage.origin

    @property
    def is_on_disk(self) -> bool:
        """Whether the very folder at hand was deployed, so that its next `sync` is what a preview predicts."""
        return not self.is_from_git and os.path.realpath(self.head.repo.url) == str(self.location)

    @property
    def paths(self) -> list[str]:
        """What it reads, relative to the clone's root."""
        spec = self._recorded().spec
        listed = [each.base for each in spec.bundles] or spec.paths
        return [join(self.folder, path) for path in listed or [""]]

    def needs_configuration(self, bundle: Bundle) -> bool:
        """Returns whether the bundle depends on groups or values of the cluster, which no ledger records."""
        if not (self.head.writer and self.head.writer.configured):
            return False
        options = bundle.spec.model_dump_json(exclude_defaults=True, exclude={"rollout_strategy"})
        return bool(_FROM_CONFIGURATION.search(options))

    def in_place_of_source(self, config: Configuration) -> Configuration:
        """Gives the configuration of a SOURCE the identity and settings that the ledger's writer has."""
        [given] = config.repos.values()
        [cluster] = config.clusters.values()
        repo, paths_identify = self._identified()
        access = {
            name: getattr(given.spec, name) for name in ("client_secret_name", "ca_bundle", "decryption")
        }
        repo = repo.model_copy(update={"spec": repo.spec.model_copy(update=access)})
        if writer := self.head.writer:
            known = {"name": writer.cluster, "labels": writer.labels | cluster.metadata.labels}
            cluster = cluster.model_copy(update={"metadata": cluster.metadata.model_copy(update=known)})
        return replace(
            config,
            repos={repo.ref: repo},
            clusters={cluster.ref: cluster},
            secrets={(repo.workspace, name): secret for (_, name), secret in config.secrets.items()},
            paths_identify=paths_identify,
        )

    def _recorded(self, paths: Sequence[str] = ()) -> GitRepo:
        """Returns the GitRepo. `paths` count only for a ledger that an earlier version wrote without any."""
        identity = self.head.repo
        writer = self.head.writer
        spec = writer.spec if writer and writer.spec is not None else {"paths": list(paths)}
        metadata = {"name": identity.name, "namespace": identity.workspace}
        return GitRepo.model_validate({"metadata": metadata, "spec": {**spec, "repo": _url_of(identity.url)}})

    def _identified(self) -> tuple[GitRepo, bool]:
        """Returns the GitRepo that has the ledger's identity, and whether its paths are part of that."""
        identity = self.head.repo
        given = [os.path.relpath(path, self.folder or ".") for path in self.clone.paths]
        for repo in (self._recorded(given), self._recorded()):
            for with_paths in (False, True):
                if identify(repo, urls.normalise(repo.spec.repo), with_paths=with_paths) == identity:
                    return repo, with_paths
        raise UsageError(
            f"the ledger of {identity.name} does not record its paths yet; give them with --path"
        )

    def __str__(self) -> str:
        facts = [self.head.repo.url]
        if branch := self.head.lineage.branch:
            facts.append(f"branch {branch}")
        if any(self.paths):
            facts.append(f"path {' and '.join(self.paths)}")
        return f"{self.head.repo.name} ({', '.join(facts)})"


async def find_deployed(inputs: Inputs) -> Deployed | None:
    """Returns what the cluster has of the SOURCE's repository, or None if the SOURCE stands for itself.

    Raises UsageError if the options leave several repositories to choose from.
    """
    clone = Clone.of(inputs)
    if clone is None or inputs.revision:
        return None
    heads, own_label = await _read_cluster(inputs)
    own = next((head for head in heads if head.repo.label == own_label), None)
    if own and (own.lineage.origin or clone.folder):
        return None
    # A folder has the same identity as its file:// URL, whose ledger has no origin.
    related = [Deployed(own, clone)] if own else _related(heads, clone)
    chosen = [each for each in related if _fits(each, inputs)]
    if len(chosen) > 1:
        raise UsageError(_ambiguity(chosen))
    if chosen:
        return chosen[0]
    if related and inputs.branch:
        raise UsageError(f"the options fit none of this clone's repositories, which are {_listed(related)}")
    if related:
        log.warning("everything counts as new, as the options or the folder rule out %s", _listed(related))
    elif clone.checkout.remotes:
        remedy = "if it was deployed with --namespace, give that"
        log.info("the cluster has nothing from %s; %s", clone.checkout.remotes[0], remedy)
    return None


async def _read_cluster(inputs: Inputs) -> tuple[list[Head], str]:
    """Returns the heads of the cluster's ledgers, and the label that the SOURCE has as a folder."""
    role = Role(writes=False, follows_repos=False)
    async with running(replace(inputs, clusters=()), role, reading_ledgers) as (stores, _):
        config = stores.config.documents
        [repo] = config.repos.values()
        [cluster] = stores.clusters.values()
        try:
            heads = await read_heads(cluster.kube.client, cluster.kube.ledger_namespace)
        except ReconcilerError as error:
            raise ReconcilerError(f"cluster {cluster.name}: {error}") from None
    return heads, identify(repo, urls.normalise(repo.spec.repo), with_paths=config.paths_identify).label


def _related(heads: Sequence[Head], clone: Clone) -> list[Deployed]:
    """Returns the repositories whose files the clone has. A folder elsewhere counts only if nothing else does."""
    checkout = clone.checkout
    known = [Deployed(head, clone, folder) for head in heads for folder in _known_folder(head, clone)]
    return known or [
        Deployed(head, clone, _guessed_folder(head, checkout.root))
        for head in heads
        if head.lineage.origin
        and any(is_same_repository(url, head.lineage.origin) for url in checkout.remotes)
    ]


def _known_folder(head: Head, clone: Clone) -> Iterator[str]:
    """Yields the clone's folder for a ledger whose URL is the clone's repository, or a folder of that."""
    checkout = clone.checkout
    deployed = Path(head.repo.url)
    # Below the root, an origin of its own shows that a folder belongs to a nested checkout.
    may_be_inside = head.lineage.origin and head.lineage.origin == lineage_of(deployed).origin
    top = Checkout.around(str(deployed)) if may_be_inside else None
    address = urls.normalise(str(top.root)) if top else head.repo.url
    if any(is_same_repository(url, address) for url in checkout.addresses):
        yield join("", (top and top.within(str(deployed))) or "")


def _guessed_folder(head: Head, root: Path) -> str:
    """Returns the clone's folder for one that was deployed from another clone, such as a CI job's."""
    steps = Path(head.repo.url).parts[1:]
    if steps[-1:] == (Path(head.lineage.origin).name,):
        return ""
    endings = ("/".join(steps[start:]) for start in range(1, len(steps)))
    return next((ending for ending in endings if (root / ending).is_dir()), "")


def _fits(deployed: Deployed, inputs: Inputs) -> bool:
    head = deployed.head
    wanted = deployed.clone.paths or [""]
    return (
        inputs.name in ("", head.repo.name, head.repo.label)
        and inputs.branch in ("", head.lineage.branch)
        and any(overlap(path, each) for path in deployed.paths for each in wanted)
    )


def _ambiguity(candidates: Sequence[Deployed]) -> str:
    names = [each.head.repo.name for each in candidates]
    choices = sorted(
        f"--name {name if names.count(name) == 1 else each.head.repo.label} for {each}"
        for name, each in zip(names, candidates, strict=True)
    )
    return "\n".join([f"the cluster has {len(names)} repositories from this clone; choose one:", *choices])


def _url_of(address: str) -> str:
    """Returns a URL that has this normalised address. One of HTTPS would lose the port 443."""
    if address.startswith("/"):
        return Path(address).as_uri()
    authority, _, path = address.partition("/")
    return f"{'ssh' if authority.endswith(':443') else 'https'}://{authority}/{quote(path)}.git"


def _listed(repositories: Iterable[Deployed]) -> str:
    return ", ".join(sorted(map(str, repositories)))
