"""Asks before an action that cannot be undone. Only `--yes`, or a yes typed at a terminal, lets it go on."""

import signal
import sys
from argparse import Namespace
from typing import TextIO

from reconciler.api.errors import ReconcilerError, UsageError


def stream_for_details(args: Namespace) -> TextIO:
    """Returns the stream on which to list what a question is about, so that whoever answers sees it."""
    will_ask = not args.yes and sys.stdin.isatty()
    if args.output == "json" or (will_ask and not sys.stdout.isatty()):
        return sys.stderr
    return sys.stdout


def confirm(question: str, args: Namespace) -> None:
    """Asks the question, and raises unless the answer is yes."""
    if args.yes:
        return
    if not sys.stdin.isatty():
        raise UsageError("nothing was changed, because there is no terminal to ask on; pass --yes to go on")
    if _answer(question).strip().lower() not in (b"y", b"yes"):
        raise ReconcilerError("nothing was changed")


def _answer(question: str) -> bytes:
    """Returns the line that is typed, which is empty at the end of input."""
    # An event loop only notes Ctrl-C for its next turn, which would leave the question waiting.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        sys.stdout.flush()
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.buffer.readline()
    finally:
        signal.signal(signal.SIGINT, handler)
