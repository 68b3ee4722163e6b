"""Logs on standard error, as text or JSON."""

import json
import logging
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from datetime import UTC, datetime

from reconciler.runtime import logs


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, "%H:%M:%S")
        line = f"{time} {record.levelname.lower():7} {printable(_message(record))}"
        return f"{line}\n{_traceback(record)}".rstrip()


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": _message(record),
        }
        if traceback := _traceback(record):
            line["traceback"] = traceback
        return json.dumps(line)


def _message(record: logging.LogRecord) -> str:
    if record.name == "asyncio":  # It goes on to quote a callback's arguments, or a task's result.
        return re.split(r"[\n(<]", record.getMessage(), maxsplit=1)[0]
    return record.getMessage()


def _traceback(record: logging.LogRecord) -> str:
    error = record.exc_info[1] if record.exc_info else None
    return logs.format_traceback(error) if error else ""


def printable(text: str, indent: str = "    ") -> str:
    """Text from a repository or cluster can neither steer the terminal nor pass for a line of ours."""
    escaped = (c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
    return "".join(escaped).replace("\n", "\n" + indent)


def configure(style: str, level: str) -> None:
    logs.install_hooks()
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if style == "json" else _Text())
    logger = logging.getLogger("reconciler")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level.upper())
    logging.getLogger("asyncio").handlers = [handler]
    # Libraries log URLs, headers and plugin output, any of which may hold a credential.
    logging.getLogger().handlers = [logging.NullHandler()]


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
