"""What only the cluster can show against a deletion: another owner, or all that would go with the object."""

from collections.abc import Callable

from reconciler.api.annotations import REPO_LABEL, asks_to_be_kept, read_policy
from reconciler.api.data import Object, dig
from reconciler.api.errors import ReconcilerError
from reconciler.api.kinds import CRD, HOLDS_DATA, NAMESPACE, Key
from reconciler.api.ledger import DESTROYS_DATA, HOLD_REASONS, Tombstone
from reconciler.converge import fields
from reconciler.converge.applying.claimants import claimant
from reconciler.converge.pruning.dependents import Dependents, holds_data, list_metadata, listed_holds_data
from reconciler.converge.scope import Blocked, RepoScope
from reconciler.runtime.tasks import together


class Objection(ReconcilerError):
    """The removal is to be held for this reason."""


class Objections:
    """For one pass over a bundle's tombstones, which share its lists."""

    def __init__(self, repo: RepoScope, wake_on: Callable[[Key], None] = lambda key: None) -> None:
        self._repo, self._link, self._wake_on = repo, repo.cluster.link, wake_on
        self._dependents = Dependents(repo.cluster)

    async def check(self, stone: Tombstone, key: Key, live: Object) -> None:
        """Raises Objection, or Blocked if waiting can help."""
        if stone.approved_uid is None:
            allowed = read_policy(live["metadata"]).allow_deletion
            if allowed is False:
                raise Objection(HOLD_REASONS["asked"])
            if not allowed:
                await self._check_owners(live)
                await self._check_what_goes_with_it(key, live)
        if key.type in (NAMESPACE, CRD):
            await self._check_contents(stone, key, live)

    async def _check_owners(self, live: Object) -> None:
        """An object often leaves Git because a controller or another tool has taken it over."""
        identity, metadata = self._repo.identity, live["metadata"]
        ours = dig(fields.owned_by(live, identity.manager), "f:metadata") or {}
        theirs = {"managedFields": list(fields.others(live, identity.manager))} | {
            section: {
                key: value
                for key, value in (metadata.get(section) or {}).items()
                if key != REPO_LABEL and dig(ours, f"f:{section}", f"f:{key}") is None
            }
            for section in ("labels", "annotations")
        }
        owners = None if "f:ownerReferences" in ours else metadata.get("ownerReferences")
        as_they_see_it = live | {"metadata": metadata | theirs | {"ownerReferences": owners}}
        if claim := await claimant(as_they_see_it, self._link, identity.label):
            raise Objection(claim.partition(";")[0])  # Its remedy is for taking the object over.

    async def _check_what_goes_with_it(self, key: Key, live: Object) -> None:
        # `plan.holds` has judged Kubernetes' own kinds, for which a bundle's options can opt in.
        if key.type not in HOLDS_DATA and await holds_data(self._repo.cluster, live):
            raise Objection(DESTROYS_DATA)
        if dependent := await self._dependents.precious(key, live["metadata"]["uid"]):
            raise Objection(f"deleting it also deletes {dependent}")

    async def _check_contents(self, stone: Tombstone, key: Key, live: Object) -> None:
        """Deleting a Namespace or a CRD deletes all that it holds, so the guards apply to each of those too."""
        kind = (dig(live, "spec", "group"), dig(live, "spec", "names", "kind"))
        namespace = key.name if key.type == NAMESPACE else ""
        cluster = self._repo.cluster
        for other in cluster.wanted_keys():
            is_inside = other.namespace == namespace if namespace else other.type == kind
            # A claim counts only if its claimant is able to apply the object.
            if is_inside and any(item.confirmed or not item.failure for _, item in cluster.wanted(other)):
                raise _still_in_git(stone, other)
        await self._link.discovery.refresh()
        catalog = self._link.catalog
        failing = catalog.failing_groups if namespace else catalog.failing_groups & {kind[0]}
        if failing and stone.approved_uid is None:
            raise Objection(f"what it holds is unknown while the API {min(failing)} is failing")
        resources = [r for r in catalog.preferred.values() if r.listable and (r.namespaced or not namespace)]
        resources = [r for r in resources if namespace or (r.group, r.kind) == kind]
        entries = self._repo.ledger.entries.values()
        stones = {catalog.identify(s.key): s for entry in entries for s in entry.tombstones.values()}
        listed = await together(list_metadata(cluster, resource, namespace) for resource in resources)
        for resource, found in zip(resources, listed, strict=True):
            for inside, metadata in found.items():
                if cluster.wanted(inside):
                    raise _still_in_git(stone, inside)
                self._check_inside(inside, metadata, stones.get(inside))
                if stone.approved_uid is None and await listed_holds_data(
                    cluster, resource, inside, metadata
                ):
                    raise Objection(f"it still holds {inside}, which holds data and is not in Git")

    def _check_inside(self, key: Key, metadata: Object, own: Tombstone | None) -> None:
        owner = dig(metadata, "labels", REPO_LABEL)
        if (asks_to_be_kept(metadata) and not metadata.get("ownerReferences")) or (own and own.keep):
            raise Objection(f"it still holds {key}, which asks to be kept")
        if own:
            self._wake_on(key)
            raise Blocked(f"it still holds {key}, which {'is held' if own.hold else 'goes first'}")
        applied = fields.owned_by({"metadata": metadata}, f"{fields.OUR_MANAGERS}{owner}")
        if applied and owner != self._repo.identity.label:
            raise Objection(f"it still holds {key}, which belongs to repository {owner}")


def _still_in_git(container: Tombstone, inside: Key) -> ReconcilerError:
    """An approval must not lie in wait until, much later, the last object leaves."""
    refusal = Objection if container.approved_uid else Blocked
    return refusal(f"it still holds {inside}, which is in Git")
