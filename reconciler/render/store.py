"""A cache of rendered output on disk."""

import contextlib
import logging
import time
from collections.abc import Collection
from pathlib import Path

from reconciler.api.data import digest_bytes
from reconciler.runtime.files import write_atomically

log = logging.getLogger(__name__)


class Store:
    """Holds blobs named by their digest, and references that name a blob by what it was made from.

    No method fails: a blob that is missing, damaged or cannot be written is simply made again. Processes may
    share a store.
    """

    def __init__(self, root: Path) -> None:
        self._blobs = root / "blobs"
        self._references = root / "references"
        self._failing = False

    def get(self, reference: str) -> bytes | None:
        name = self._target(self._references / reference)
        with contextlib.suppress(OSError):
            if name and digest_bytes(data := (self._blobs / name).read_bytes()) == name:
                return data
        return None

    def put(self, reference: str, data: bytes) -> None:
        name = digest_bytes(data)
        try:
            write_atomically(self._blobs / name, data)
            write_atomically(self._references / reference, name.encode())
        except OSError as error:
            if not self._failing:
                log.warning("cannot write to %s (%s); carrying on from memory", self._blobs, error.strerror)
            self._failing = True
        else:
            self._failing = False

    def collect(self, in_use: Collection[str], *, grace_seconds: float) -> None:
        """Removes what the references `in_use` do not lead to, but spares what another process has just made."""
        horizon = time.time() - grace_seconds
        self._sweep(self._references, in_use, horizon)
        self._sweep(self._blobs, {self._target(path) for path in self._references.glob("*")}, horizon)

    def _target(self, reference: Path) -> str | None:
        with contextlib.suppress(OSError, UnicodeError):
            if (name := reference.read_text()).isalnum():
                return name
        return None

    def _sweep(self, folder: Path, keep: Collection[str | None], horizon: float) -> None:
        for path in folder.glob("*"):
            with contextlib.suppress(OSError):
                if path.name not in keep and path.stat().st_mtime <= horizon:
                    path.unlink()
