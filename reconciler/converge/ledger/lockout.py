"""Lets a commit mend an admission webhook or policy of ours that blocks the ledger itself.

The ledger is written before any object, so such a commit could otherwise never land. Kubernetes exempts these
kinds from admission for the same reason. The ledger tracks them already, so nothing is left untracked.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from reconciler.api.data import dig
from reconciler.api.ledger import Ledger
from reconciler.converge.applying import writer
from reconciler.converge.applying.desired import desired_body
from reconciler.converge.item import Item
from reconciler.converge.ledger.store import Unwritable
from reconciler.converge.pruning.doubts import Doubts
from reconciler.converge.pruning.objections import Objections
from reconciler.converge.pruning.removal import is_ours, must_stay
from reconciler.converge.scope import RepoScope
from reconciler.runtime.backoff import Backoff

log = logging.getLogger(__name__)

_ADMISSION = "admissionregistration.k8s.io"
_ATTEMPTS = 6  # The API server takes a moment to notice that its admission has changed.


async def write_despite_own_admission(
    repo: RepoScope, write: Callable[[], Awaitable[None]], advanced: Callable[[Ledger], Ledger]
) -> None:
    """Calls `write`. `advanced` gives the ledger that it writes. Raises Unwritable if nothing helps."""
    backoff = Backoff(0.1, 2)
    tried: list[Item] = []
    mended = False
    async with contextlib.AsyncExitStack() as locks:
        while True:
            try:
                return await write()
            except Unwritable as error:
                for item in _blamed(repo, error):
                    if item in tried:
                        continue
                    tried.append(item)
                    # The lock keeps a repair from the old ledger away until the new one is written.
                    await locks.enter_async_context(repo.cluster.link.locks.hold(item.key))
                    if await _mend(repo, item, advanced(repo.ledger)):
                        mended = True
                        backoff.reset()
                if not mended or backoff.attempts >= _ATTEMPTS:
                    raise
            await asyncio.sleep(backoff.next_delay())


def _blamed(repo: RepoScope, error: Unwritable) -> list[Item]:
    """The repository's admission objects that the refusal names."""

    def is_named(item: Item) -> bool:
        webhooks = item.manifest.parse().get("webhooks") or []
        quoted = [f'webhook "{dig(webhook, "name")}"' for webhook in webhooks] or [f"'{item.key.name}'"]
        return any(name in error.refusal.message for name in quoted)

    ours = (item for item in repo.index.items.values() if item.key.group == _ADMISSION)
    return [item for item in ours if is_named(item)]


async def _mend(repo: RepoScope, item: Item, wanted: Ledger) -> bool:
    """Applies or deletes the object as the `wanted` ledger would. False if that leaves it as it is."""
    link = repo.cluster.link.acting_as(item.settings.service_account)
    path = (await link.resource(item.manifest.api_version, item.key.kind)).path_of(item.key)
    live = await link.client.get(path)
    if live is None or not is_ours(repo, live):
        return False
    for bundle, entry in wanted.entries.items():
        if entry.release and item.key in entry.release.declared():
            manifest = next(m for m in entry.release.manifests if m.key == item.key and not m.is_patch)
            policy = manifest.policy
            if (
                manifest.digest == item.manifest.digest
                or policy.disable_updates
                or policy.disable_reconciliation
            ):
                return False
            changed = Item(item.key, repo.identity)
            changed.assign(bundle, manifest, entry.release.settings, retains=False, fresh=True)
            link = repo.cluster.link.acting_as(changed.settings.service_account)
            link.check_bounds(changed.key, changed.settings)
            body = await desired_body(changed, live, repo.cluster.interpreters)
            changed.mark(body)
            await writer.apply(link, path, changed, body)
            log.warning("%s: %s blocks the ledger, so it is updated first", repo.cluster.name, item.key)
            return True
        tombstone = entry.tombstones.get(item.key)
        stays = must_stay(repo, item.key, live) or len(repo.cluster.wanted(item.key)) > 1
        if tombstone and tombstone.unopposed and not stays:
            doubts = Doubts(repo, wanted.offer)
            if doubts.delay or doubts.known_move(item.key) or doubts.possible_move(item.key):
                return False
            await Objections(repo).check(tombstone, item.key, live)
            await link.delete(path, live)
            log.warning("%s: %s blocks the ledger, so it is deleted first", repo.cluster.name, item.key)
            return True
    return False
