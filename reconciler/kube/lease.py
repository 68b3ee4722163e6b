"""Election by Lease. A Lease does not fence, so its holder checks its own deadline before each write.

The `kubernetes` package's LeaderElection offers no such deadline, lets a renewal hang past it, reads the wall
clock, and cannot release a Lease. It also polls each Lease, where one watch serves all of them here.
"""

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
# Fractions of a Lease's duration. They give client-go's 10 s and 2 s for its 15 s.
_RENEW_DEADLINE = 2 / 3
_RETRY_PERIOD = 2 / 15


class _Observation(NamedTuple):
    record: Object
    expires: float  # By our own clock, from when it was seen to change. Other clocks are not trusted.


class Leases:
    """Leases owns the last version of each Lease that a watch has shown, and knows when each expires."""

    def __init__(self) -> None:
        self._seen: dict[str, _Observation] = {}

    def holder(self, name: str) -> str:
        """Returns the identity that holds a Lease, or "" if it is free or has expired."""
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
            self._seen[name] = _Observation(
                obj, time.monotonic() + obj["spec"].get("leaseDurationSeconds", 0)
            )


class Lease:
    """A Lease is this process's claim on one Lease object.

    It is `held` only until a deadline that counts from when the last successful write was sent, and so passes
    before any other process sees the Lease expire.
    """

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
        self.name = name
        self._identity = identity
        self._seconds = seconds
        self._client = client
        self._leases = leases
        self._path = LEASES.path(namespace, name)
        self._labels = dict(labels)
        self._record: Object = {}
        self._deadline = -math.inf

    @property
    def held(self) -> bool:
        return time.monotonic() < self._deadline

    def check(self) -> None:
        if not self.held:
            raise TransientError(f"this process does not hold the Lease {self.name}")

    async def acquire(self) -> bool:
        """Tries to take the Lease. Returns False if another process holds it, or was quicker."""
        if self._leases.holder(self.name) not in ("", self._identity):
            return False
        self._record = self._leases.record(self.name)
        sent = time.monotonic()
        spec = {"acquireTime": _now(), "leaseTransitions": _transitions(self._record) + 1}
        try:
            await self._put(spec, self._identity, self._seconds * _RENEW_DEADLINE)
        except ApiError as error:
            if error.status not in (409, 422):  # 422 means that another process has created the Lease.
                raise
            if current := await self._client.get(self._path):
                self._leases.changed(current, gone=False)
            return False
        self._deadline = sent + self._seconds * _RENEW_DEADLINE
        return self.held

    async def keep(self) -> None:
        """Renews the Lease, and returns once it is lost. A renewal that is answered late does not count."""
        while self.held:
            await asyncio.sleep(min(self._seconds * _RETRY_PERIOD, self._deadline - time.monotonic()))
            with contextlib.suppress(ReconcilerError):
                await self._renew()

    async def release(self) -> None:
        """Frees the Lease, so that the next holder need not wait. The caller must have stopped its work."""
        self._deadline = -math.inf
        with contextlib.suppress(ReconcilerError, TimeoutError):
            async with asyncio.timeout(1):
                self._record = await self._client.get(self._path) or {}
                if _holder(self._record) == self._identity:
                    await self._put({"leaseDurationSeconds": 1}, "", 1)

    async def _renew(self) -> None:
        seen = self._leases.record(self.name)
        sent = time.monotonic()
        if _transitions(seen) > _transitions(self._record):
            self._deadline = -math.inf  # Someone has freed it by hand, and another has taken it.
        self.check()
        # Both records are ours, so their times come from one clock.
        if _holder(seen) == self._identity and seen["spec"]["renewTime"] >= self._record["spec"]["renewTime"]:
            self._record = seen  # Someone has edited it, or the answer to a renewal was lost.
        await self._put({}, self._identity, min(self._deadline - sent, self._seconds * _RENEW_DEADLINE / 2))
        self.check()
        self._deadline = sent + self._seconds * _RENEW_DEADLINE

    async def _put(self, changes: Object, holder: str, timeout: float) -> None:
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
            async with asyncio.timeout(timeout):
                self._record = await self._client.send(
                    "PUT", self._path, {"metadata": metadata, "spec": spec}
                )
        except TimeoutError:
            raise TransientError(f"the Lease {self.name} could not be written in time") from None


def _holder(record: Object) -> str:
    return str(dig(record, "spec", "holderIdentity") or "")


def _transitions(record: Object) -> int:
    return int(dig(record, "spec", "leaseTransitions") or 0)


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
