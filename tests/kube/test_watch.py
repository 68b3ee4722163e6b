"""Watches of a real server, through a proxy that cuts them."""

import asyncio
import contextlib

from reconciler.kube.client import Client
from reconciler.kube.credentials import Credentials
from reconciler.kube.kubeconfig import Address
from reconciler.kube.watch import Watch
from tests.support import objects as o
from tests.support.proxy import Proxy


class Names(list):
    async def listed(self, pages):
        self.extend([item["metadata"]["name"] async for page in pages for item in page["items"]])

    def changed(self, obj, *, gone):
        self.append(obj["metadata"]["name"])


@contextlib.asynccontextmanager
async def watching(proxy, namespace, names):
    client = Client(Credentials(Address(paths=str(proxy.kubeconfig))), concurrency=1)
    watch = Watch(client, f"/api/v1/namespaces/{namespace}/configmaps", {}, names)
    await watch.list()
    running = asyncio.create_task(watch.run())
    try:
        async with asyncio.timeout(30):
            yield watch
    finally:
        running.cancel()
        await client.close()


def test_a_cut_is_no_error_and_loses_nothing_but_an_outage_is_one(server, namespace):
    async def main(proxy):
        names = Names()
        async with watching(proxy, namespace, names) as watch:
            for number in range(10):
                await asyncio.to_thread(server.create, o.config_map(f"map-{number}", namespace))
                while len(names) <= number:
                    assert watch.error is None
                    await asyncio.sleep(0.005)
                proxy.cut()
            assert names == [f"map-{number}" for number in range(10)]

            proxy.refuse()
            while watch.error is None:
                await asyncio.sleep(0.02)
            assert "cannot reach the API server" in str(watch.error)

    with Proxy(server) as proxy:
        asyncio.run(main(proxy))


def test_watches_that_are_always_cut_at_once_back_off_and_are_reported(server, namespace):
    async def main(proxy):
        async with watching(proxy, namespace, Names()) as watch:
            proxy.idle = 0.25
            proxy.cut()
            while "end as soon as they begin" not in str(watch.error):
                await asyncio.sleep(0.02)

    mark = server.audit_mark()
    with Proxy(server) as proxy:
        asyncio.run(main(proxy))
    assert len([request for request in server.requests(mark) if request.verb == "watch"]) <= 14
