"""Objects with a repository's marks that its ledger has lost. They are shown, and never deleted unasked."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from reconciler.converge.hooks import HOOK_INTENT
from reconciler.converge.scope import RepoScope
from reconciler.converge.tasks import together
from reconciler.kube.client import METADATA_LIST
from reconciler.kube.discovery import Resource
from reconciler.kube.errors import ApiError
from reconciler.model.annotations import REPO_LABEL
from reconciler.model.ledger import Entry, Ledger, Tombstone


def among_watched(repo: RepoScope) -> Iterator[tuple[str, Tombstone]]:
    """A tombstone for each, with the bundle that its mark names."""
    identify, label = repo.cluster.link.catalog.identify, repo.identity.label
    buried = {identify(key) for entry in repo.ledger.entries.values() for key in entry.tombstones}
    for feed in list(repo.cluster.observer.feeds.values()):
        for key, seen in feed.objects.items():
            if seen.repo != label or not seen.genuine or key in repo.index.items or key in buried:
                continue
            if seen.bundle and not seen.terminating and not seen.intent.startswith(HOOK_INTENT):
                version, commit = feed.resource.api_version, repo.ledger.commit
                yield (
                    seen.bundle,
                    Tombstone(key=key, api_version=version, commit=commit, hold="stray", weighed=True),
                )


def recorded(repo: RepoScope, ledger: Ledger) -> Ledger:
    entries = dict(ledger.entries)
    for bundle, stone in among_watched(repo):
        entry = entries.get(bundle) or Entry(release=None)
        entries[bundle] = replace(entry, tombstones={stone.key: stone, **entry.tombstones})
    return replace(ledger, entries=entries)


async def watch_every_marked_kind(repo: RepoScope) -> None:
    """A lost ledger may have held kinds that Git no longer mentions, and so nothing watches."""
    link, observer = repo.cluster.link, repo.cluster.observer
    watched = {(resource.group, resource.kind) for resource in observer.feeds}

    async def look(resource: Resource) -> None:
        query = {"labelSelector": f"{REPO_LABEL}={repo.identity.label}"}
        with contextlib.suppress(ApiError):  # A kind that we may not list is one that we never applied.
            if await link.client.list(resource.path(link.confined_to), query, accept=METADATA_LIST):
                await observer.feed(resource)

    await together(
        look(resource)
        for kind, resource in link.catalog.preferred.items()
        if resource.listable and kind not in watched and (resource.namespaced or not link.confined_to)
    )
