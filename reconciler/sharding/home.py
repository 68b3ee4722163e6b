"""The connection to the home cluster, and the work that is done under its Leases."""

import asyncio
import contextlib
import logging
import math
import secrets
import socket
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from reconciler.api.annotations import INSTANCE_LABEL
from reconciler.api.errors import ReconcilerError, UsageError
from reconciler.kube.client import Client
from reconciler.kube.credentials import Credentials
from reconciler.kube.errors import ApiError
from reconciler.kube.fence import Fence
from reconciler.kube.lease import LEASES, Lease, Leases
from reconciler.kube.watch import Watch
from reconciler.runtime.backoff import Backoff
from reconciler.runtime.tasks import Tasks
from reconciler.runtime.worker import Worker
from reconciler.sharding.options import ReplicaOptions
from reconciler.sharding.papers import Papers

log = logging.getLogger(__name__)

_REQUESTS = 8
_GATHER_SECONDS = 0.03  # Changes that come together share a write.


class Home:
    def __init__(self, options: ReplicaOptions) -> None:
        self.options, self.tasks = options, Tasks()
        self.tick = options.lease_seconds / 30  # Between looks for a Lease that has run out.
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._labels = {INSTANCE_LABEL: options.instance}
        self._query = {"labelSelector": f"{INSTANCE_LABEL}={options.instance}"}
        self._credentials = Credentials(options.address, urgent=True)
        self._clients: list[Client] = []
        self.client = self.connect()
        self._lease_client = self.connect()  # So that a renewal waits behind nothing.
        self.leases, self.papers = Leases(), self.new_papers()
        self._trouble = ""

    def connect(self, fence: Fence | None = None) -> Client:
        self._clients.append(Client(self._credentials, concurrency=_REQUESTS, fence=fence))
        return self._clients[-1]

    def new_papers(self) -> Papers:
        return Papers(self.options.home, self._labels)

    def lease(self, name: str, *, identity: str = "", slower: int = 1) -> Lease:
        return Lease(
            self._lease_client,
            self.leases,
            namespace=self.options.home,
            name=name,
            labels=self._labels,
            identity=identity or self._identity,
            seconds=self.options.lease_seconds * slower,
        )

    async def open(self) -> None:
        """Reads and follows all of the installation's objects."""
        leases = Watch(self.client, LEASES.path(self.options.home), self._query, self.leases)
        papers = Watch(self.client, self.papers.path, self._query, self.papers)
        try:
            await leases.list()
            await papers.list()
        except ApiError as error:
            if error.status != 403:
                raise
            raise UsageError(f"--home needs a Role for leases and configmaps: {error}") from None
        # Renewals keep the first from ever being silent, unless it is broken.
        self.tasks.start(leases.run(self.options.lease_seconds / 2), "watch leases")
        self.tasks.start(papers.run(self.options.lease_seconds * 2), "watch the home")

    async def catch_up(self) -> None:
        await self.papers.catch_up(self.client, self._query)

    async def close(self) -> None:
        await self.tasks.close()
        await asyncio.gather(*(client.close() for client in self._clients))

    async def hold(self, lease: Lease, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs `work` whenever this process has the Lease. The Lease is let go only after the work has ended."""
        while True:
            await self.persist(lease.acquire)
            log.info("this process holds the Lease %s", lease.name)
            tenure = Tasks()
            try:
                both = (
                    tenure.start(lease.keep(), lease.name),
                    tenure.start(work(), f"work under {lease.name}"),
                )
                await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
                log.warning("this process has lost the Lease %s", lease.name)
            finally:
                await tenure.close()
                await lease.release()
            await asyncio.sleep(self.tick)

    async def persist(self, attempt: Callable[[], Awaitable[bool | None]]) -> None:
        """Repeats an attempt that fails or returns False."""
        while True:
            with contextlib.suppress(ReconcilerError):
                if await self._noting_trouble(attempt) is not False:
                    return
            await asyncio.sleep(min(self.tick, 0.5))

    def worker(self, name: str, step: Callable[[], Awaitable[None]], tasks: Tasks) -> Worker:
        """One whose step is tried again if it fails."""
        backoff = Backoff(0.05, self.options.lease_seconds / 3)

        async def attempt() -> float:
            await asyncio.sleep(_GATHER_SECONDS)
            try:
                await self._noting_trouble(step)
            except ReconcilerError:
                return time.monotonic() + backoff.next_delay()
            backoff.reset()
            return math.inf

        return Worker(name, attempt, tasks, lambda _: None)

    async def _noting_trouble(self, attempt: Callable[[], Awaitable[bool | None]]) -> bool | None:
        try:
            return await attempt()
        except ReconcilerError as error:
            raced = isinstance(error, ApiError) and error.status == 409
            if not raced and str(error) != self._trouble:
                self._trouble = str(error)
                log.warning("the home cluster: %s", error)
            raise
