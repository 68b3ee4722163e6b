"""A TCP proxy on loopback that plays a slow or broken network."""

import asyncio
import contextlib
import threading
import time

from reconciler.sandbox.processes import free_port


class Proxy:
    """Stands in front of a sandbox server until closed. `delay` is the added round trip, in seconds.

    With `idle`, it cuts a connection on which the server has been silent for that long, as a load balancer does.
    """

    def __init__(self, server, delay=0.0, idle=None):
        self.delay = delay
        self.idle = idle
        self.port, self._target = free_port(), server.port
        self.url = f"https://127.0.0.1:{self.port}"
        self.kubeconfig = server.write_kubeconfig(server.folder / f"kubeconfig-{self.port}", url=self.url)
        self._listener = None
        self._silent = False
        self._writers, self._dead = set(), set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.restore()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def cut(self):
        """Drops the open connections. New ones still work."""
        self._call(self._cut())

    def refuse(self):
        """Drops the open connections and refuses new ones, until `restore`."""
        self._call(self._refuse())

    def go_silent(self):
        """Swallows every byte and closes nothing, like a firewall that has forgotten its connections.

        Those connections stay dead after `restore`: only a client that times out gets through again.
        """
        self._call(self._go_silent())

    def restore(self):
        """Lets new connections through."""
        self._call(self._restore())

    def close(self):
        if not self._loop.is_closed():
            self._call(self._finish())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _call(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _cut(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _refuse(self):
        if self._listener:
            self._listener.close()
            self._listener = None
        await self._cut()

    async def _go_silent(self):
        await self._restore()
        self._silent = True
        self._dead |= self._writers

    async def _restore(self):
        self._silent = False
        self._listener = self._listener or await asyncio.start_server(self._serve, "127.0.0.1", self.port)

    async def _finish(self):
        await self._refuse()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    async def _serve(self, from_client, to_client):
        ends = {to_client}
        self._writers |= ends
        with contextlib.suppress(OSError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self._target)
            ends.add(to_server)
            self._writers |= ends
            if self._silent or to_client in self._dead:
                self._dead |= ends
            returning = asyncio.create_task(self._forward(from_server, to_client, self.idle))
            await self._forward(from_client, to_server)
            to_server.transport.abort()
            await returning
        to_client.transport.abort()
        self._writers -= ends
        self._dead -= ends

    async def _forward(self, reader, writer, idle=None):
        # Reading goes on while earlier bytes wait, so the delay does not limit the bandwidth.
        in_flight = asyncio.Queue()
        delivery = asyncio.create_task(self._deliver(in_flight, writer))
        with contextlib.suppress(OSError):
            while data := await asyncio.wait_for(reader.read(2**16), idle):
                in_flight.put_nowait((time.monotonic() + self.delay / 2, data))
        in_flight.put_nowait(None)
        await delivery

    async def _deliver(self, in_flight, writer):
        while item := await in_flight.get():
            due, data = item
            await asyncio.sleep(due - time.monotonic())
            if writer not in self._dead and not writer.is_closing():
                writer.write(data)
        if writer not in self._dead:
            writer.close()
