"""A credential that many callers share, and that is renewed once for all of them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, Protocol, TypeVar

from reconciler.api.errors import ReconcilerError

EXPIRY_MARGIN_SECONDS = 10


class Expiring(Protocol):
    @property
    def expires(self) -> float: ...


T = TypeVar("T", bound=Expiring)


class Renewable(Generic[T]):
    def __init__(self) -> None:
        self.current: T | None = None
        self._renewing = asyncio.Lock()
        self._failure: ReconcilerError | None = None

    async def get(self, renew: Callable[[], Awaitable[T]], rejected: T | None = None) -> T:
        """The current value, unless it has expired or is the one that a server has `rejected`."""
        if self.current and self.current is not rejected and time.time() < self.current.expires:
            return self.current
        stale = self.current
        earlier_failure = self._failure
        async with self._renewing:
            if self.current and self.current is not stale:
                return self.current
            if self._failure and self._failure is not earlier_failure:
                raise self._failure  # Those who waited for a plugin that hung do not each run it again.
            try:
                self.current = await renew()
            except ReconcilerError as error:
                self._failure = error
                raise
            return self.current


def renewal_time(expiry: float) -> float:
    """When to replace a credential that has just been issued: a little early, but never at once."""
    return max(expiry - EXPIRY_MARGIN_SECONDS, time.time() + 1)
