"""Fingerprints that the server has confirmed, cached on disk to spare a restart its dry runs."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from reconciler.runtime.files import write_atomically


class Confirmations:
    """A fingerprint covers UID, manifest and values, so a stale or damaged line can never match wrongly."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unused: set[str] = set()
        self._files: dict[str, tuple[Path, int]] = {}  # By repository, with a hash of what it holds.

    def load(self, repo: str, file_name: str) -> None:
        path, lines = self._folder / file_name, frozenset[str]()
        with contextlib.suppress(OSError):
            lines = frozenset(path.read_text(errors="replace").split())
        self._unused |= lines
        self._files[repo] = path, hash(lines)

    def take(self, fingerprint: str) -> bool:
        known = fingerprint in self._unused
        self._unused.discard(fingerprint)
        return known

    def save(self, repo: str, fingerprints: Iterable[str]) -> None:
        lines, (path, saved) = frozenset(fingerprints), self._files[repo]
        if lines and hash(lines) != saved:
            with contextlib.suppress(OSError):  # A full disk costs only those dry runs.
                write_atomically(path, "\n".join(lines).encode())
                self._files[repo] = path, hash(lines)
