"""One target in depth: its objects, their health, and how they differ."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from reconciler.api.config import Ref
from reconciler.api.data import Object
from reconciler.api.diff import unified
from reconciler.api.errors import ReconcilerError
from reconciler.api.kinds import Key
from reconciler.api.release import Manifest, Release, secrecy_of
from reconciler.apply.objects import TrackedObject, is_ready
from reconciler.interpret.interpreters import Interpreters
from reconciler.ledger.entries import Entry
from reconciler.preview.diff import differences
from reconciler.runtime.workers import to_worker_thread
from reconciler.state.deployments import BundleDeployment
from reconciler.state.stores import Stores
from reconciler.status.cache import StatusCache
from reconciler.status.rows import ClusterRows, RepoRows, paced

_MOST_LINES = 2000


async def describe_target(stores: Stores, cache: StatusCache, label: str, bundle: str, ref: Ref) -> Object:
    """Returns a target's row and objects. `objects` is None if another process serves the cluster."""
    local = stores.clusters.get(ref)
    clusters = [cache.of(local)] if local else [each for each in cache.remote() if each.ref == ref]
    rows = ((c, repo, row) for c in clusters for repo in c.repos if repo.label == label for row in repo.rows)
    for cluster, repo, row in rows:
        if row.bundle == bundle:
            sync = stores.sync(label, ref)
            objects = [_object(tracked) for tracked in sync.index.of_bundle(bundle)] if sync else []
            more = {"released": row.released, "objects": objects if local else None}
            return cluster.place(repo) | row.described() | more
    raise ReconcilerError(f"bundle {bundle} is not on cluster {ref[1]}")


def _object(tracked: TrackedObject) -> Object:
    trouble = tracked.failure.message if tracked.failure else tracked.drift
    message = trouble or tracked.health.message
    return tracked.key._asdict() | {"health": tracked.health.status, "message": message}


async def describe_diffs(stores: Stores, label: str, bundle: str, ref: Ref) -> Object:
    """Returns what a waiting release would change, how the cluster differs from its own, and what that changed."""
    sync = stores.sync(label, ref)
    if sync is None:
        raise ReconcilerError(f"this process is not connected to cluster {ref[1]}")
    cluster = stores.clusters[ref]
    deployment = sync.deployments.get(bundle) or BundleDeployment()
    entry = deployment.entry or Entry(release=None)
    staged = deployment.rendered.release if deployment.rendered else None
    offline = cluster.offline
    live = [] if offline else await differences(cluster, sync, only=[bundle])

    def compare() -> Object:
        return {
            "next": list(_between(entry.release, staged)) if staged else [],
            "live": [_change(each.key, each.action, each.lines(), each.note) for each in live],
            "last": list(_between(entry.previous, entry.release)) if entry.previous else [],
        }

    return await asyncio.to_thread(compare) | ({"live": None} if offline else {})


def _by_key(release: Release | None) -> dict[Key, Manifest]:
    if release is None:
        return {}
    return {manifest.key: manifest for manifest in (*release.manifests, *release.hooks)}


def _between(before: Release | None, after: Release | None) -> Iterable[Object]:
    old = _by_key(before)
    new = _by_key(after)
    for key in sorted(old.keys() | new.keys()):
        was = old.get(key)
        will_be = new.get(key)
        if was and will_be and was.digest == will_be.digest:
            continue
        lines = unified(
            was.parse() if was else None, will_be.parse() if will_be else None, secrecy_of(was, will_be)
        )
        if was is None:
            yield _change(key, "create", lines)
        else:
            yield _change(key, "update" if will_be else "delete", lines)


def _change(key: Key, action: str, lines: list[str], note: str = "") -> Object:
    if len(lines) > _MOST_LINES:
        lines = [*lines[:_MOST_LINES], f" ... and {len(lines) - _MOST_LINES} more lines"]
    return key._asdict() | {"action": action, "note": note, "diff": "\n".join(lines)}


_Copies = dict[tuple[str, str, Key], list[tuple[str, TrackedObject]]]


async def summarise_objects(stores: Stores, chosen: Iterable[tuple[ClusterRows, RepoRows]]) -> list[Object]:
    """Sums up each object across the fleet, as in "web: 57/60 ready on 20 clusters"."""
    copies: _Copies = defaultdict(list)
    interpreters = stores.config.interpreters
    async for cluster, repo in paced(chosen):
        sync = stores.sync(repo.label, cluster.ref)
        if sync is None:
            continue
        # A confined cluster has the object in a namespace of its own.
        confined = stores.clusters[cluster.ref].kube.confined_to
        for tracked in dict.fromkeys(each for row in repo.rows for each in sync.index.of_bundle(row.bundle)):
            manifest = tracked.manifest
            if manifest.is_patch:
                continue
            if interpreters.has(manifest.api_version, tracked.key.kind, "aggregate"):
                key = tracked.key._replace(namespace="") if confined else tracked.key
                copies[repo.repo, tracked.bundle, key].append((cluster.name, tracked))
    return await to_worker_thread(_summarise, copies, interpreters)


def _summarise(copies: _Copies, interpreters: Interpreters) -> list[Object]:
    found = []
    for (repo, bundle, key), items in sorted(copies.items()):
        statuses = [
            {
                "clusterName": cluster,
                "status": item.status,
                "applied": item.confirmed is not None,
                "health": "Healthy" if is_ready(item.health) else "Unhealthy",
            }
            for cluster, item in items
        ]
        if summary := interpreters.summarise(items[0][1].manifest.parse(), statuses):
            subject = {"repo": repo, "bundle": bundle, **key._asdict()}
            found.append(subject | {"summary": summary, "clusters": len(items)})
    return found
