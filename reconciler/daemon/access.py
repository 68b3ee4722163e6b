"""The API token, and the file through which commands find the daemon."""

import contextlib
import json
import secrets
from pathlib import Path

from reconciler.model.errors import UsageError
from reconciler.store.files import write_atomically

TOKEN_FILE, SERVER_FILE = "token", "server.json"


def load_token(state_dir: Path, given: Path | None) -> str:
    """Generated into the state directory unless given."""
    path = given or state_dir / TOKEN_FILE
    try:
        token = path.read_text(errors="replace").strip()
    except OSError as error:
        if given:
            raise UsageError(f"cannot read {given}: {error.strerror}") from None
        token = ""
    if len(token) >= 16 and token.isascii() and token.isprintable():
        return token
    if given:
        raise UsageError(f"the token in {given} should be one line of at least 16 ASCII characters")
    return secrets.token_urlsafe(32)


def publish(state_dir: Path, url: str, token: str | None) -> None:
    """Called again now and then, so that a state directory that was emptied or full recovers."""
    files = {TOKEN_FILE: token, SERVER_FILE: json.dumps({"url": url})}
    for name, text in files.items():
        path = state_dir / name
        with contextlib.suppress(OSError):
            if text and not (path.exists() and path.read_bytes() == text.encode()):
                write_atomically(path, text.encode())
