"""Tracebacks without the exceptions' messages. Those quote what the failing code was given, such as a secret."""

import sys
import threading
import traceback
from collections.abc import Iterator


def format_traceback(error: BaseException) -> str:
    """The frames and type of an exception, and of those that led to it."""
    return "".join(_lines(error, set())).rstrip()


def install_hooks() -> None:
    """Covers the exceptions that nothing catches."""

    def report(error: BaseException | None) -> None:
        if error and not isinstance(error, SystemExit):
            print(format_traceback(error), file=sys.stderr)

    sys.excepthook = lambda _type, error, _frames: report(error)
    threading.excepthook = lambda failure: report(failure.exc_value)


def _lines(error: BaseException, seen: set[int]) -> Iterator[str]:
    seen.add(id(error))
    causes = [error.__cause__ if error.__suppress_context__ else error.__context__]
    if isinstance(error, BaseExceptionGroup):
        causes += error.exceptions
    for cause in causes:
        if cause is not None and id(cause) not in seen:
            yield from _lines(cause, seen)
            yield "\nThat led to:\n\n"
    yield "Traceback (most recent call last):\n"
    yield from traceback.format_tb(error.__traceback__)
    yield f"{type(error).__qualname__} (its message is withheld, as it may quote a secret)\n"
