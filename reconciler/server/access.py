"""The API tokens, and the file through which commands find the daemon."""

import contextlib
import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from reconciler.api.errors import UsageError
from reconciler.runtime.files import write_atomically

TOKEN_FILE = "token"
READ_TOKEN_FILE = "read-token"
SERVER_FILE = "server.json"


@dataclass(frozen=True, slots=True, repr=False)
class Tokens:
    full: str
    read: str  # This token allows only GET and HEAD.
    generated: Mapping[str, str]  # By the name of their file in the state directory.
    host: str  # The address that the daemon listens on.


def load_tokens(state_dir: Path, given: Path | None, read_given: Path | None, host: str) -> Tokens:
    """Reads each token from its given file, or else from the state directory, or else generates it."""
    sources = {TOKEN_FILE: given, READ_TOKEN_FILE: read_given}
    tokens = {name: _load(path or state_dir / name, given=bool(path)) for name, path in sources.items()}
    if tokens[TOKEN_FILE] == tokens[READ_TOKEN_FILE]:
        raise UsageError("the read-only token equals the full one; give it another value")
    generated = {name: token for name, token in tokens.items() if not sources[name]}
    return Tokens(tokens[TOKEN_FILE], tokens[READ_TOKEN_FILE], generated, host)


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
