"""Election by Lease. A Lease does not fence, so its holder checks its own deadline before each write."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from reconciler.api.data import Object, dig
from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.kube.client import Client
from reconciler.kube.discovery import Resource
from reconciler.kube.errors import ApiError

LEASES = Resource(
    group="coordination.k8s.io",
    api_version="coordination.k8s.io/v1",
    kind="Lease",
    plural="leases",
    namespaced=True,
)
# Parts of the duration, which give client-go's 10 s and 2 s for its 15 s.
DEADLINE, RENEWAL = 2 / 3, 2 / 15


class _Sighting(NamedTuple):
    record: Object
    expires: float  # By our own clock, from when it was seen to change. Other clocks are not trusted.


class Leases:
    """Who holds what, as a watch tells it."""

    def __init__(self) -> None:
        self._seen: dict[str, _Sighting] = {}

    def holder(self, name: str) -> str:
        """Empty if it is free."""
        seen = self._seen.get(name)
        return _holder(seen.record) if seen and time.monotonic() < seen.expires else ""

    def record(self, name: str) -> Object:
        return self._seen[name].record if name in self._seen else {}

    async def listed(self, pages: AsyncIterator[Object]) -> None:
        found = {item["metadata"]["name"]: item async for page in pages for item in page["items"]}
        for name in self._seen.keys() - found.keys():
            self.changed(self._seen[name].record, gone=True)
        for record in found.values():
            self.changed(record, gone=False)

    def changed(self, obj: Object, *, gone: bool) -> None:
        name = obj["metadata"]["name"]
        if gone:  # Its holder may not know yet, so it still has to run out.
            obj = {"metadata": {"name": name}, "spec": obj["spec"]}
        if obj["metadata"].get("resourceVersion") != dig(self.record(name), "metadata", "resourceVersion"):
            self._seen[name] = _Sighting(obj, time.monotonic() + obj["spec"].get("leaseDurationSeconds", 0))


class Lease:
    def __init__(
        self,
        client: Client,
        leases: Leases,
        *,
        namespace: str,
        name: str,
        labels: Mapping[str, str],
        identity: str,
        seconds: float,
    ) -> None:
        self.name, self._identity, self._seconds = name, identity, seconds
        self._client, self._leases = client, leases
        self._path, self._labels = LEASES.path(namespace, name), dict(labels)
        self._record: Object = {}
        self._deadline = -math.inf

    @property
    def held(self) -> bool:
        return time.monotonic() < self._deadline

    def check(self) -> None:
        if not self.held:
            raise TransientError(f"this process does not hold the Lease {self.name}")

    async def acquire(self) -> bool:
        """False if another has it, or was quicker."""
        if self._leases.holder(self.name) not in ("", self._identity):
            return False
        self._record, sent = self._leases.record(self.name), time.monotonic()
        spec = {"acquireTime": _now(), "leaseTransitions": _transitions(self._record) + 1}
        try:
            await self._put(spec, self._identity, self._seconds * DEADLINE)
        except ApiError as error:
            if error.status not in (409, 422):  # The second is for one that has appeared.
                raise
            if current := await self._client.get(self._path):
                self._leases.changed(current, gone=False)
            return False
        self._deadline = sent + self._seconds * DEADLINE
        return self.held

    async def keep(self) -> None:
        """Renews it, and returns once it is lost. A renewal that is answered late does not bring it back."""
        while self.held:
            await asyncio.sleep(min(self._seconds * RENEWAL, self._deadline - time.monotonic()))
            with contextlib.suppress(ReconcilerError):
                await self._renew()

    async def release(self) -> None:
        """For a holder that has stopped its work, so that the next need not wait."""
        self._deadline = -math.inf
        with contextlib.suppress(ReconcilerError, TimeoutError):
            async with asyncio.timeout(1):
                self._record = await self._client.get(self._path) or {}
                if _holder(self._record) == self._identity:
                    await self._put({"leaseDurationSeconds": 1}, "", 1)

    async def _renew(self) -> None:
        seen, sent = self._leases.record(self.name), time.monotonic()
        if _transitions(seen) > _transitions(self._record):
            self._deadline = -math.inf  # Someone has freed it by hand, and another has taken it.
        self.check()
        if _holder(seen) == self._identity and _is_newer(seen, self._record):
            self._record = seen  # Someone has edited it, or the answer to a renewal was lost.
        await self._put({}, self._identity, min(self._deadline - sent, self._seconds * DEADLINE / 2))
        self.check()
        self._deadline = sent + self._seconds * DEADLINE

    async def _put(self, changes: Object, holder: str, patience: float) -> None:
        spec = {
            **self._record.get("spec", {}),
            "holderIdentity": holder,
            "leaseDurationSeconds": math.ceil(self._seconds),
            "renewTime": _now(),
            **changes,
        }
        version = dig(self._record, "metadata", "resourceVersion")
        metadata = {"name": self.name, "labels": self._labels, "resourceVersion": version}
        try:
            async with asyncio.timeout(patience):
                self._record = await self._client.send(
                    "PUT", self._path, {"metadata": metadata, "spec": spec}
                )
        except TimeoutError:
            raise TransientError(f"the Lease {self.name} could not be written in time") from None


def _holder(record: Object) -> str:
    return str(dig(record, "spec", "holderIdentity") or "")


def _transitions(record: Object) -> int:
    return int(dig(record, "spec", "leaseTransitions") or 0)


def _is_newer(one: Object, other: Object) -> bool:
    """Both are ours, so their times are of one clock."""
    return bool(one["spec"]["renewTime"] >= other["spec"]["renewTime"])


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
