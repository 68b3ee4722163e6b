"""Follows a collection: list, then watch from the list's version, for as long as it takes."""

import asyncio
import contextlib
import math
import random
from collections.abc import AsyncIterator
from typing import Protocol

import orjson

from reconciler.api.data import Object
from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.kube.client import JSON, METADATA, METADATA_LIST, Client, Dropped, Query
from reconciler.kube.errors import ApiError
from reconciler.runtime import clock
from reconciler.runtime.backoff import Backoff
from reconciler.runtime.signals import Signal

IDLE_SECONDS = 70.0  # Servers send a bookmark about once a minute.
_PATIENCE = 5  # How many times in a row a watch may be throttled or cut short before that is an error.
_REDIALS = 2
_SHORT_SECONDS = 0.5


class EventHandler(Protocol):
    async def listed(self, pages: AsyncIterator[Object]) -> None:
        """Takes the whole collection. An object that is not in it was deleted during a gap in the watch."""

    def changed(self, obj: Object, *, gone: bool) -> None: ...


class Watch:
    """Keeps a handler informed of one collection, as client-go's reflector does.

    It lists once, watches from the list's version, and lists again whenever the server has lost that version.
    """

    def __init__(
        self, client: Client, path: str, query: Query, handler: EventHandler, *, metadata_only: bool = False
    ) -> None:
        self._client = client
        self._path = path
        self._query = query
        self._handler = handler
        self._metadata_only = metadata_only
        self._backoff = Backoff()
        self._interrupted = False
        self.version: str | None = None  # The resourceVersion up to which the handler is informed.
        self.error: ReconcilerError | None = None  # Why the watch is down.
        self.error_changed = Signal[()]()
        self.resumed = Signal[()]()  # The watch is open again, after a request that ended before its time.

    def set_error(self, error: ReconcilerError | None) -> None:
        before = self.error
        self.error = error
        if str(before) != str(error):
            self.error_changed.emit()

    async def list(self) -> None:
        version = None

        async def pages() -> AsyncIterator[Object]:
            nonlocal version
            accept = METADATA_LIST if self._metadata_only else JSON
            async for page in self._client.pages(self._path, self._query, accept=accept):
                version = page["metadata"].get("resourceVersion")
                yield page

        await self._handler.listed(pages())
        self.version = version
        self.set_error(None)

    async def run(self, idle_seconds: float = IDLE_SECONDS) -> None:
        """Returns only if the server no longer has the kind."""
        while True:
            try:
                if self.version is None:
                    await self.list()
                if await self._stream(idle_seconds):
                    continue
                if self._backoff.attempts >= _PATIENCE:
                    remedy = "check the proxy or load balancer of the API server"
                    self.set_error(TransientError(f"watches end as soon as they begin; {remedy}"))
            except ReconcilerError as error:
                status = error.status if isinstance(error, ApiError) else None
                if status == 404:
                    return
                if status not in (None, 429):
                    self.version = None  # Too old, or too new after a restore: either way, list again.
                self.set_error(None if self._will_pass(error) else error)
            await asyncio.sleep(self._backoff.next_delay())

    def _will_pass(self, error: ReconcilerError) -> bool:
        if isinstance(error, ApiError):
            # The server throttles the watches of a CRD for a moment each time that it changes.
            return error.status == 410 or (error.status == 429 and self._backoff.attempts < _PATIENCE)
        # A load balancer that has cut this watch has often cut the pool's idle connections too.
        return isinstance(error, Dropped) and self.error is None and self._backoff.attempts < _REDIALS

    async def _stream(self, idle_seconds: float) -> bool:
        """Follows one watch request to its end. Returns whether it worked: it lasted, or brought news."""
        seconds = random.randint(300, 600)
        query = {
            **self._query,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self.version or "",
            "timeoutSeconds": str(seconds),
        }
        accept = METADATA if self._metadata_only else JSON
        events = self._client.events(self._path, query, accept=accept, idle_seconds=idle_seconds)
        first_version = self.version
        opened_at = math.inf
        try:
            async with contextlib.aclosing(events):  # type: ignore[type-var]
                async for event in events:
                    if event["type"] == "OPENED":
                        self.set_error(None)
                        opened_at = clock.now()
                        if self._interrupted:
                            self.resumed.emit()
                    else:
                        self._take(event)
        finally:
            lasted = clock.now() - opened_at
            self._interrupted = lasted < seconds - 1
            worked = lasted > _SHORT_SECONDS or self.version != first_version
            if worked:
                self._backoff.reset()
        return worked

    def _take(self, event: Object) -> None:
        obj = event["object"]
        if event["type"] == "ERROR":
            raise ApiError(obj.get("code", 500), orjson.dumps(obj))
        self.version = obj["metadata"]["resourceVersion"]
        if event["type"] != "BOOKMARK":
            self._handler.changed(obj, gone=event["type"] == "DELETED")
