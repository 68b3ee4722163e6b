"""The means by which a store tells controllers that it has changed."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVarTuple

Args = TypeVarTuple("Args")


class Signal(Generic[*Args]):
    """Calls its handlers at once, in the order in which they subscribed.

    A handler enqueues keys or updates an index. It never waits, so no task sees a change half announced.
    """

    __slots__ = ("_handlers",)

    def __init__(self) -> None:
        self._handlers: tuple[Callable[[*Args], None], ...] = ()

    def subscribe(self, handler: Callable[[*Args], None]) -> Callable[[], None]:
        """Returns a function that ends the subscription."""

        def unsubscribe() -> None:
            self._handlers = tuple(other for other in self._handlers if other is not handler)

        self._handlers += (handler,)
        return unsubscribe

    def emit(self, *args: *Args) -> None:
        for handler in self._handlers:
            handler(*args)

    async def until(self, condition: Callable[[], bool]) -> None:
        """Returns once the condition holds. It is tested now, and after each emission."""
        emitted = asyncio.Event()
        unsubscribe = self.subscribe(lambda *_: emitted.set())
        try:
            while not condition():
                emitted.clear()
                await emitted.wait()
        finally:
            unsubscribe()
