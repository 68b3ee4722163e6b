"""A renamed Service with a fixed port or address, which cannot be created until the old one has gone."""

from reconciler.api.data import Object, dig
from reconciler.api.errors import ReconcilerError
from reconciler.converge.item import Item
from reconciler.converge.scope import RepoScope

SERVICE = ("", "Service")
_SINGLE = ("clusterIP", "healthCheckNodePort")


async def makes_way(repo: RepoScope, path: str, refused: list[Item]) -> bool:
    """Whether taken addresses are all that is wrong with a bundle, and the Service at `path` has one of them."""
    if not all(item.failure and "already allocated" in item.failure.message for item in refused):
        return False
    try:
        taken = _addresses(await repo.cluster.link.client.get(path))
        heirs = [item for item in refused if taken & _addresses(item.manifest.parse())]
        for item in heirs:
            await _try_without_addresses(repo, item)
    except ReconcilerError:
        return False
    return bool(heirs)


def _addresses(service: Object | None) -> set[object]:
    spec = dig(service, "spec") or {}
    ports = (port.get("nodePort") for port in spec.get("ports") or [])
    return {*ports, *map(spec.get, _SINGLE), *(spec.get("clusterIPs") or [])} - {None, 0, "", "None"}


async def _try_without_addresses(repo: RepoScope, item: Item) -> None:
    """The server allocates before it validates, so its refusal may hide another."""
    link, body = repo.cluster.link.acting_as(item.settings.service_account), item.manifest.parse()
    spec = {key: value for key, value in body["spec"].items() if key not in (*_SINGLE, "clusterIPs")}
    spec["ports"] = [port | {"nodePort": 0} for port in spec.get("ports") or []]
    path = link.catalog.preferred[SERVICE].path_of(item.key)
    await link.apply(path, body | {"spec": spec}, item.identity.manager, dry_run=True)
