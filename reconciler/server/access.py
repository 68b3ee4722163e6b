"""The API tokens, and the file through which commands find the daemon."""

import contextlib
import json
import logging
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from reconciler.api.errors import UsageError
from reconciler.runtime.files import write_atomically

log = logging.getLogger(__name__)

TOKEN_FILE = "token"
READ_TOKEN_FILE = "read-token"
SERVER_FILE = "server.json"


class Tokens:
    """Owns the two API tokens. Each is read from its given file, or else the state directory, or else generated."""

    def __init__(self, state_dir: Path, given: Path | None, read_given: Path | None, host: str) -> None:
        self.host = host  # The address that the daemon listens on.
        files = {TOKEN_FILE: given, READ_TOKEN_FILE: read_given}
        self._given = {name: path for name, path in files.items() if path}
        # By the name of their file in the state directory.
        self.generated = {name: _load(state_dir / name, given=False) for name in files.keys() - self._given}
        self._values = self.generated
        self._take(self._given)
        self._refusal = ""

    @property
    def full(self) -> str:
        return self._values[TOKEN_FILE]

    @property
    def read(self) -> str:
        """The token that allows only GET and HEAD."""
        return self._values[READ_TOKEN_FILE]

    def refresh(self) -> set[bytes]:
        """Reads the given files again, so that a rotated token takes effect. Returns both tokens."""
        # A pipe can be read only once, and a file may have been removed to keep it from other readers.
        # Unlike pathlib's, this check does not raise for a folder that cannot be entered.
        files = {name: path for name, path in self._given.items() if os.path.isfile(path)}  # noqa: PTH113
        try:
            self._take(files)
            self._refusal = ""
        except UsageError as error:
            if str(error) != self._refusal:
                log.error("the last good API tokens stay in force: %s", error)
            self._refusal = str(error)
        return {token.encode() for token in self._values.values()}

    def _take(self, files: Mapping[str, Path]) -> None:
        values = self._values | {name: _load(path, given=True) for name, path in files.items()}
        if values[TOKEN_FILE] == values[READ_TOKEN_FILE]:
            raise UsageError("the read-only token equals the full one; give it another value")
        self._values = values


def _load(path: Path, *, given: bool) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        if given:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        data = b""
    token = data.decode(json.detect_encoding(data), errors="replace").strip()
    if len(token) >= 16 and token.isascii() and token.isprintable():
        return token
    if given:
        raise UsageError(f"the token in {path} should be one line of at least 16 ASCII characters")
    return secrets.token_urlsafe(32)


def publish(state_dir: Path, url: str, tokens: Tokens) -> None:
    """Writes the daemon's URL and generated tokens to the state directory, unless they are there.

    Housekeeping repeats the call, so that a state directory that was emptied or full recovers.
    """
    for name, text in {**tokens.generated, SERVER_FILE: json.dumps({"url": url})}.items():
        path = state_dir / name
        with contextlib.suppress(OSError):
            if not (path.exists() and path.read_bytes() == text.encode()):
                write_atomically(path, text.encode())
