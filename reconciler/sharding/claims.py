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
from reconciler.runtime.tasks import Activity, together
from reconciler.runtime.workqueue import Controller
from reconciler.sharding.home import Home
from reconciler.state.stores import Stores

_FREED_AT_ONCE = 200  # Few enough that a borrowed Lease needs no renewal.


class Claims(Controller):
    """Claims the clusters that are this shard's and gives up the others, for as long as its Lease is held."""

    def __init__(self, stores: Stores, home: Home, lease: Lease, client: Client, served: set[Ref]) -> None:
        """It keeps `served` up to date, by which the process's role says which clusters it serves."""
        super().__init__(Activity())
        self._stores = stores
        self._home = home
        self._lease = lease
        self._client = client
        self._served = served
        self._wanted: dict[str, Ref] = {}  # By the name of its summary.
        self._contested = False
        self._claim_soon = home.queue(self, "claim clusters", self._claim)

    async def run(self) -> None:
        try:
            await self._home.persist(self._home.catch_up)  # The last holder may have given some up.
            self.watch(self._stores.config_changed, lambda _: self._configure())
            self.watch(self._home.config_maps.updated, self._updated)
            self._configure()
            while True:
                await asyncio.sleep(self._home.tick)
                if self._contested:
                    self._claim_soon()
        finally:
            await self.aclose()
            await self._serve(set())

    def _configure(self) -> None:
        options = self._home.options
        clusters = self._stores.config.chosen.values()
        own = (each for each in clusters if not each.spec.pull and options.shard_of(each) == options.index)
        self._wanted = {options.name("summary", cluster.ref): cluster.ref for cluster in own}
        self._claim_soon()

    def _updated(self, name: str) -> None:
        is_claimed = self._home.config_maps[name].holder == self._lease.name
        if name in self._wanted and is_claimed != (self._wanted[name] in self._served):
            self._claim_soon()

    async def _serve(self, clusters: set[Ref]) -> None:
        """Returns once no request to any other cluster is in flight."""
        if clusters != self._served:
            self._served.clear()
            self._served.update(clusters)
            self._stores.role_changed.emit()
        await self._stores.cluster_changed.until(lambda: not self._stores.closing)

    async def _claim(self) -> None:
        config_maps = self._home.config_maps
        own = self._lease.name
        wanted = self._wanted
        await self._serve({cluster for name, cluster in wanted.items() if config_maps[name].holder == own})
        given_up = [
            name for name, stored in config_maps.all.items() if stored.holder == own and name not in wanted
        ]
        await self._assign(self._client, given_up, "", was=own)
        others = defaultdict(list)
        for name in wanted:
            others[config_maps[name].holder].append(name)
        others.pop(own, None)
        self._contested = bool(others)
        await self._assign(self._client, others.pop("", ()), own, was="")
        for holder, names in others.items():
            await self._take_over(holder, names)

    async def _take_over(self, holder: str, names: list[str]) -> None:
        """Takes clusters from a shard that is gone. Its Lease is borrowed, so that it cannot come back meanwhile."""
        lease = self._home.lease(holder)
        if not holder.startswith(self._home.options.name("shard-")):
            return await self._assign(self._client, names, self._lease.name, was=holder)
        if await lease.acquire():
            client = self._home.connect(lease.check)
            try:
                await self._assign(client, names[:_FREED_AT_ONCE], self._lease.name, was=holder)
            finally:
                await self._home.disconnect(client)
                await lease.release()

    async def _assign(self, client: Client, names: Iterable[str], holder: str, *, was: str) -> None:
        config_maps = self._home.config_maps

        async def assign(name: str) -> None:
            if config_maps[name].holder == was:
                await config_maps.write(client, name, config_maps[name]._replace(holder=holder))

        await together(map(assign, names))
