"""Follows a collection: list, then watch from the list's version, for as long as it takes."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import AsyncIterator
from typing import Protocol

import orjson

from reconciler.api.data import Object
from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.kube.client import JSON, METADATA, METADATA_LIST, Client, Dropped, Query
from reconciler.kube.errors import ApiError
from reconciler.runtime.backoff import Backoff

IDLE_SECONDS = 70.0  # Servers send a bookmark about once a minute.
_PATIENCE = 5  # How many times in a row a watch may be throttled or cut short before that is an error.
_REDIALS = 2
_SHORT_SECONDS = 0.5


class Follower(Protocol):
    async def listed(self, pages: AsyncIterator[Object]) -> None:
        """Everything there is. What is not in it was deleted during a gap."""

    def changed(self, obj: Object, *, gone: bool) -> None: ...


class Watch:
    def __init__(
        self, client: Client, path: str, query: Query, follower: Follower, *, metadata_only: bool = False
    ) -> None:
        self._client, self._path, self._query, self._follower = client, path, query, follower
        self._metadata_only = metadata_only
        self._version: str | None = None
        self._backoff = Backoff()
        self.error: ReconcilerError | None = None  # Why the watch is down.

    async def list(self) -> None:
        version = None

        async def pages() -> AsyncIterator[Object]:
            nonlocal version
            accept = METADATA_LIST if self._metadata_only else JSON
            async for page in self._client.pages(self._path, self._query, accept=accept):
                version = page["metadata"].get("resourceVersion")
                yield page

        await self._follower.listed(pages())
        self._version, self.error = version, None

    async def run(self, idle_seconds: float = IDLE_SECONDS) -> None:
        """Returns only if the server no longer has the kind."""
        while True:
            try:
                if self._version is None:
                    await self.list()
                if await self._stream(idle_seconds):
                    continue
                if self._backoff.attempts >= _PATIENCE:
                    self.error = TransientError(
                        "watches end as soon as they begin; check the proxy or load balancer of the API server"
                    )
            except ReconcilerError as error:
                status = error.status if isinstance(error, ApiError) else None
                if status == 404:
                    return
                if status not in (None, 429):
                    self._version = None  # Too old, or too new after a restore: either way, list again.
                self.error = None if self._will_pass(error) else error
            await asyncio.sleep(self._backoff.next_delay())

    def _will_pass(self, error: ReconcilerError) -> bool:
        if isinstance(error, ApiError):
            # The server throttles the watches of a CRD for a moment each time that it changes.
            return error.status == 410 or (error.status == 429 and self._backoff.attempts < _PATIENCE)
        # A load balancer that has cut this watch has often cut the pool's idle connections too.
        return isinstance(error, Dropped) and self.error is None and self._backoff.attempts < _REDIALS

    async def _stream(self, idle_seconds: float) -> bool:
        """Follows one watch request to its end. Returns whether it worked: it lasted, or brought news."""
        query = {
            **self._query,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version or "",
            "timeoutSeconds": str(random.randint(300, 600)),
        }
        accept = METADATA if self._metadata_only else JSON
        events = self._client.events(self._path, query, accept=accept, idle_seconds=idle_seconds)
        first_version = self._version
        opened_at = math.inf
        try:
            async with contextlib.aclosing(events):  # type: ignore[type-var]
                async for event in events:
                    if event["type"] == "OPENED":
                        self.error = None
                        opened_at = time.monotonic()
                    else:
                        self._take(event)
        finally:
            worked = time.monotonic() - opened_at > _SHORT_SECONDS or self._version != first_version
            if worked:
                self._backoff.reset()
        return worked

    def _take(self, event: Object) -> None:
        obj = event["object"]
        if event["type"] == "ERROR":
            raise ApiError(obj.get("code", 500), orjson.dumps(obj))
        self._version = obj["metadata"]["resourceVersion"]
        if event["type"] != "BOOKMARK":
            self._follower.changed(obj, gone=event["type"] == "DELETED")
