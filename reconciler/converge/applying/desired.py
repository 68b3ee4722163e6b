"""From a manifest to the body that is sent. CEL and scripts may block, so they run in threads."""

from reconciler.api.data import Object, dig
from reconciler.converge.applying import pod_specs
from reconciler.converge.item import Item
from reconciler.interpret.interpreters import Interpreters
from reconciler.runtime.workers import to_worker_thread


async def overridden_body(item: Item, live: Object | None) -> Object:
    return await to_worker_thread(item.body, live) if item.manifest.policy.overrides else item.body(live)


async def desired_body(item: Item, live: Object | None, interpreters: Interpreters) -> Object:
    """The manifest as it is to be sent, without our marks."""
    body = await overridden_body(item, live)
    if live and item.retains:
        body = await _retain(body, live, interpreters)
    pod_specs.make_applicable(item.key, body)
    return body


async def _retain(body: Object, live: Object, interpreters: Interpreters) -> Object:
    if interpreters.blocks(body["apiVersion"], body["kind"]):
        retained = await to_worker_thread(interpreters.retain, body, live)
    else:
        retained = interpreters.retain(body, live)
    # A rule may copy from the live object what an apply must not hold, but may not change which object it is.
    sections = {key: value for key in ("labels", "annotations") if (value := dig(retained, "metadata", key))}
    identity = {
        "apiVersion": body["apiVersion"],
        "kind": body["kind"],
        "metadata": body["metadata"] | sections,
    }
    return {key: value for key, value in retained.items() if key != "status"} | identity
