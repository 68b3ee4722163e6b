"""Creates an object by server-side apply, without taking one that exists."""

import orjson

from reconciler.api.data import Object, encode
from reconciler.converge import fields
from reconciler.converge.link import Link
from reconciler.kube.client import APPLY
from reconciler.kube.errors import ApiError


async def create(link: Link, path: str, body: Object, manager: str) -> Object:
    """Raises 409 if the object exists.

    `Link.create` needs one request, but relies on how kube-apiserver's storage treats `resourceVersion`.
    An aggregated server may ignore that field, or refuse it in a new object, as Calico's does with a 500.
    """
    if await link.api_services.is_local(body["apiVersion"]):
        return await link.create(path, body, manager)
    if await link.client.get(path) is not None:
        raise _already_exists()

    # Someone may create the object after that read. An apply without force changes none of their values.
    query = {"fieldManager": manager}
    reply = await link.client.exchange("PATCH", path, body, query=query, content_type=APPLY)
    if reply.status >= 300:
        raise ApiError(reply.status, reply.body)
    written: Object = orjson.loads(reply.body)
    if reply.status != 201 and any(fields.others(written, manager)):
        await _withdraw(link, path, written, manager)
        raise _already_exists()
    return written


async def _withdraw(link: Link, path: str, live: Object, manager: str) -> None:
    """An empty apply removes what the manager added to someone else's object, our marks included."""
    metadata = {key: live["metadata"][key] for key in ("name", "uid")}
    empty = {"apiVersion": live["apiVersion"], "kind": live["kind"], "metadata": metadata}
    await link.apply(path, empty, manager)


def _already_exists() -> ApiError:
    return ApiError(409, encode({"reason": "AlreadyExists", "message": "it already exists"}))
