"""Logs on standard error, as text or JSON."""

import json
import logging
from datetime import UTC, datetime


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, "%H:%M:%S")
        return f"{time} {record.levelname.lower():7} {printable(record.message)}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def printable(text: str, indent: str = "    ") -> str:
    """Text from a repository or cluster can neither steer the terminal nor pass for a line of ours."""
    escaped = (c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
    return "".join(escaped).replace("\n", "\n" + indent)


def configure(style: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if style == "json" else _Text())
    logger = logging.getLogger("reconciler")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level.upper())
    logging.getLogger("asyncio").handlers = [handler]
    # Libraries log URLs, headers and plugin output, any of which may hold a credential.
    logging.getLogger().handlers = [logging.NullHandler()]
