"""Live against desired, as the server sees it. Only reads and dry runs."""

from dataclasses import dataclass, field
from typing import Literal

from reconciler.api.annotations import MARKS, REPO_LABEL
from reconciler.api.data import Object, deep_merge
from reconciler.api.diff import unified
from reconciler.api.errors import ReconcilerError
from reconciler.api.kinds import NAMESPACE, Key
from reconciler.api.ledger import Tombstone
from reconciler.converge.applying import adoption, claimants, patches, prediction, recreation, writer
from reconciler.converge.applying.desired import desired_body, overridden_body
from reconciler.converge.item import Item, content
from reconciler.converge.link import KindUnavailable, Link
from reconciler.converge.live_secrets import LiveSecrets
from reconciler.converge.observer import Unlistable
from reconciler.converge.pruning import removal
from reconciler.converge.pruning.objections import Objection, Objections
from reconciler.converge.tenant import Tenant
from reconciler.kube.errors import ApiError, describe
from reconciler.plan.succession import ONCE
from reconciler.runtime.tasks import together

_States = tuple[Object | None, Object | None, str]  # The live object, what it would become, and a note.
_SAME: _States = None, None, ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Difference:
    bundle: str
    key: Key
    action: Literal["create", "update", "delete", "hold", "keep", "error"]
    before: Object | None = field(default=None, repr=False)
    after: Object | None = field(default=None, repr=False)
    note: str = ""
    secret: bool = False
    public: Object | None = field(default=None, repr=False)  # The manifest, if only the live side is secret.

    def lines(self) -> list[str]:
        return unified(self.before, self.after, secret=self.secret, public=self.public)


async def differences(tenant: Tenant) -> list[Difference]:
    """For a tenant that has previewed an offer."""
    index, entries = tenant.index, tenant.ledger.entries
    items = [
        i
        for i in (*index.items.values(), *index.patches.values())
        if not i.manifest.policy.disable_reconciliation
    ]
    secrets = LiveSecrets(tenant.cluster.tenants.values())
    found = await together(_compare(tenant, item, secrets) for item in items)
    objections = Objections(tenant)
    found += await together(
        _leaving(tenant, objections, n, s) for n, entry in entries.items() for s in entry.tombstones.values()
    )
    found += [
        Difference(
            bundle=other,
            key=key,
            action="error",
            note=f"it is also declared by bundle {index.items[key].bundle}",
        )
        for key, by_bundle in index.claims.items()
        for other, manifest in by_bundle.items()
        if not index.items[key].admits(other, manifest)
    ]
    return sorted(filter(None, found), key=lambda difference: (difference.bundle, difference.key))


async def _compare(tenant: Tenant, item: Item, secrets: LiveSecrets) -> Difference | None:
    manifest = item.manifest
    try:
        live, after, note = await _states(tenant, item, secrets)
    except ReconcilerError as error:
        return Difference(
            bundle=item.bundle, key=item.key, action="error", note=describe(error, secret=manifest.secret)
        )
    before = live and _shown(live, item)
    after = after and _shown(after, item)
    if before == after and not note:
        return None
    action: Literal["create", "update", "hold"] = (
        "create" if before is None else "update" if after else "hold"
    )
    only_live_is_secret = not manifest.secret and secrets.may_be_in(live)
    return Difference(
        bundle=item.bundle,
        key=item.key,
        action=action,
        before=before,
        after=after,
        note=note,
        secret=manifest.secret or only_live_is_secret,
        public=manifest.parse() if only_live_is_secret else None,
    )


async def _states(tenant: Tenant, item: Item, secrets: LiveSecrets) -> _States:
    link, manifest = tenant.cluster.link.acting_as(item.settings.service_account), item.manifest
    try:
        resource = await link.resource(manifest.api_version, item.key.kind)
    except KindUnavailable:
        if tenant.cluster.crd_for(item.key) is None:
            raise
        return None, None if manifest.is_patch else await overridden_body(item, None), ""
    link.check_bounds(item.key, item.settings)
    path = resource.path_of(item.key)
    if not manifest.is_patch:
        await tenant.cluster.observer.feed(resource)
        if item.in_sync and not item.follows_overrides:
            return _SAME
    live = await link.client.get(path)
    secret = manifest.secret or secrets.may_be_in(live)
    try:
        return await _dry_run(tenant, link, path, item, live, secret=secret)
    except ApiError as error:  # A refusal may quote the live object too.
        raise ReconcilerError(describe(error, secret=secret)) from None


async def _dry_run(
    tenant: Tenant, link: Link, path: str, item: Item, live: Object | None, *, secret: bool
) -> _States:
    manifest = item.manifest
    if manifest.is_patch:
        ops = await patches.operations(item, live)
        if live and patches.deletes(ops):
            return (live, None, "a Patch asks to delete it") if patches.guards_pass(live, ops) else _SAME
        return live, live and await patches.preview(tenant, item, path, live, ops), ""
    if live is None:
        done = tenant.ledger.entries[item.bundle].notes.get(ONCE + item.key.id) == manifest.digest
        return (
            _SAME
            if done
            else (None, await overridden_body(item, None), await _refusal(tenant, link, path, item))
        )
    if manifest.policy.disable_updates:
        return _SAME
    return live, *await _updated(tenant, link, path, item, live, secret=secret)


async def _refusal(tenant: Tenant, link: Link, path: str, item: Item) -> str:
    """Of a new object, for a fault of its own: its namespace, account or schema may be yet to come."""
    body = await desired_body(item, None, tenant.cluster.interpreters)
    try:
        await writer.apply(link, path, item, body, dry_run=True)
    except ApiError as error:
        if error.permanent and tenant.cluster.crd_for(item.key) is None:
            return f"it would be refused: {describe(error, secret=item.manifest.secret)}"
    return ""


async def _updated(
    tenant: Tenant, link: Link, path: str, item: Item, live: Object, *, secret: bool
) -> tuple[Object, str]:
    claim = None if item.key.type == NAMESPACE else await claimants.claimant(live, link, item.identity.label)
    body = await desired_body(item, live, tenant.cluster.interpreters)
    item.mark_or_share(body, live)
    if recreation.is_headless(live, item.identity.manager) and recreation.wants_an_address(body):
        return deep_merge(live, body), "it would no longer be headless, but spec.clusterIP is immutable"
    if (count := writer.replicas_to_keep(link, item, body, live)) is not None:
        body = deep_merge(body, {"spec": {"replicas": count}})
    try:
        return await prediction.predict(link, path, item, body, live), claim or ""
    except ApiError as error:
        if error.status != 422 and not (error.permanent and tenant.cluster.crd_for(item.key)):
            raise
        refusal = describe(error, secret=secret)
        return deep_merge(live, body), f"a plain apply would be refused: {refusal}"


async def _leaving(
    tenant: Tenant, objections: Objections, bundle: str, stone: Tombstone
) -> Difference | None:
    try:
        feed = await removal.feed_for(tenant, stone)
        live = feed and await tenant.cluster.link.client.get(feed.resource.path_of(stone.key))
    except Unlistable as error:
        return Difference(
            bundle=bundle, key=stone.key, action="hold", note=f"it cannot be looked for: {error}"
        )
    except ReconcilerError as error:
        return Difference(bundle=bundle, key=stone.key, action="error", note=str(error))
    if not live or not removal.is_ours(tenant, live):
        return None
    key = tenant.cluster.link.catalog.identify(stone.key)
    if stone.keep or removal.must_stay(tenant, key, live) or tenant.cluster.wanted(key):
        return Difference(
            bundle=bundle, key=stone.key, action="keep", note="it stays, and is no longer tracked"
        )
    # No body: nothing records whether the release that made it put secrets in it.
    note = stone.reason if stone.hold else ""
    if not note:
        try:
            await objections.check(stone, key, live)
        except Objection as objection:
            note = str(objection)
        except ReconcilerError:
            pass  # It would only have to wait.
    return Difference(bundle=bundle, key=stone.key, action="hold" if note else "delete", note=note)


def _shown(obj: Object, item: Item) -> Object:
    """Without our marks, or kubectl's copy of an old manifest, which repeats a Secret's data."""
    shown, hidden = content(obj), {REPO_LABEL, item.identity.sharing_label, *MARKS, adoption.LAST_APPLIED}
    for section in ("labels", "annotations"):
        present = shown["metadata"].pop(section, None) or {}
        if values := {key: text for key, text in present.items() if key not in hidden}:
            shown["metadata"][section] = values
    return shown
