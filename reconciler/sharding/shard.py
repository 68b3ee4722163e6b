"""Which clusters a shard serves.

A cluster's summary names the Lease under which it is served, and only that Lease's holder gives it up. So
two processes never serve one cluster, however much they disagree on the number of shards or on its labels.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from reconciler.api.config import Ref
from reconciler.kube.client import Client
from reconciler.kube.lease import Lease
from reconciler.pipeline.engine import Engine
from reconciler.runtime.tasks import Tasks, together
from reconciler.sharding.home import Home

_FREED_AT_ONCE = 200  # Few enough that a borrowed Lease needs no renewal.


class Claims:
    def __init__(self, engine: Engine, home: Home, lease: Lease, client: Client) -> None:
        self._engine, self._home, self._lease, self._client = engine, home, lease, client
        self.served: set[Ref] = set()
        self._config, self._wanted = engine.config, dict[str, Ref]()
        self._contested = False
        self._borrowed = lease
        self._borrower = home.connect(lambda: self._borrowed.check())

    async def run(self, tasks: Tasks) -> None:
        """For as long as the Lease is held."""
        papers = self._home.papers
        await self._home.persist(self._home.catch_up)  # The last holder may have given some up.
        wake = self._home.worker("claim clusters", self._step, tasks).wake

        def changed(name: str) -> None:
            if name in self._wanted and (papers[name].holder == self._lease.name) != (
                self._wanted[name] in self.served
            ):
                wake()

        self._engine.listeners.append(wake)
        papers.listeners.append(changed)
        try:
            wake()
            while True:
                await asyncio.sleep(self._home.tick)
                if self._contested:
                    wake()
        finally:
            self._engine.listeners.remove(wake)
            papers.listeners.remove(changed)

    async def drop_all(self) -> None:
        self.served = set()
        await self._engine.seat()

    async def _step(self) -> None:
        papers, options, own = self._home.papers, self._home.options, self._lease.name
        if self._config is not self._engine.config:
            self._config, index = self._engine.config, options.index
            clusters = (
                c for c in self._engine.chosen_clusters() if not c.spec.pull and options.shard_of(c) == index
            )
            self._wanted = {options.name("summary", cluster.ref): cluster.ref for cluster in clusters}
        served = {cluster for name, cluster in self._wanted.items() if papers[name].holder == own}
        if served != self.served:
            self.served = served
            await self._engine.seat()
        given_up = [
            name for name, paper in papers.all.items() if paper.holder == own and name not in self._wanted
        ]
        await self._assign(self._client, given_up, "", was=own)
        others = defaultdict(list)
        for name in self._wanted:
            others[papers[name].holder].append(name)
        others.pop(own, None)
        self._contested = bool(others)
        await self._assign(self._client, others.pop("", ()), own, was="")
        for holder, names in others.items():
            await self._take_over(holder, names)

    async def _take_over(self, holder: str, names: list[str]) -> None:
        """From a shard that is gone. Its Lease is borrowed, so that it cannot come back meanwhile."""
        lease = self._borrowed = self._home.lease(holder)
        if not holder.startswith(self._home.options.name("shard-")):
            return await self._assign(self._client, names, self._lease.name, was=holder)
        if await lease.acquire():
            try:
                await self._assign(self._borrower, names[:_FREED_AT_ONCE], self._lease.name, was=holder)
            finally:
                await lease.release()

    async def _assign(self, client: Client, names: Iterable[str], holder: str, *, was: str) -> None:
        papers = self._home.papers

        async def assign(name: str) -> None:
            if papers[name].holder == was:
                await papers.write(client, name, papers[name]._replace(holder=holder))

        await together(map(assign, names))
