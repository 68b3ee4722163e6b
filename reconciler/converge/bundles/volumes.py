"""A claim that binds only once a Pod uses it must not hold up whatever brings that Pod."""

from reconciler.api.data import Object, dig
from reconciler.converge.item import Item
from reconciler.converge.link import Link
from reconciler.interpret.health import Health
from reconciler.kube.errors import ApiError

_CLAIM = ("", "PersistentVolumeClaim")
_CLASSES = "/apis/storage.k8s.io/v1/storageclasses"
_SIGNS_OF_PROVISIONING = {"volume.kubernetes.io/selected-node", "volume.kubernetes.io/storage-provisioner"}
_UNCLAIMED = Health("Suspended", "it is bound once a Pod uses it")


def is_pending_claim(item: Item) -> bool:
    own_checks = item.manifest.is_patch or item.manifest.policy.readiness
    changed = item.health is not item.examined
    return item.key.type == _CLAIM and changed and not own_checks and item.health.status == "Progressing"


async def excuse(link: Link, item: Item) -> None:
    """Interpreters see one object, and this depends on a second. The claim's next change undoes it."""
    health = item.health
    live = await link.client.get((await link.resource("v1", item.key.kind)).path_of(item.key))
    waits = await _awaits_consumer(link, live) if live else False
    if waits and item.health is health:
        item.health = _UNCLAIMED
    if waits is not None:
        item.examined = health


async def _awaits_consumer(link: Link, claim: Object) -> bool | None:
    """None while its class does not exist."""
    metadata, name = claim["metadata"], dig(claim, "spec", "storageClassName")
    under_way = _SIGNS_OF_PROVISIONING.intersection(metadata.get("annotations") or ())
    if not name or under_way or "deletionTimestamp" in metadata or dig(claim, "spec", "volumeName"):
        return False
    try:
        storage_class = await link.client.get(f"{_CLASSES}/{name}")
    except ApiError as error:
        if error.status != 403:
            raise
        return True  # With any other class, a sign of provisioning follows at once.
    return storage_class.get("volumeBindingMode") == "WaitForFirstConsumer" if storage_class else None
