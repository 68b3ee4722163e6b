"""Lets the daemon start from its mirror of the configuration while the configuration's remote is down."""

import contextlib
from pathlib import Path

from reconciler.api.tree import Snapshot
from reconciler.runtime.files import write_atomically
from reconciler.sources.source import Outage, Source


class Fallback:
    """Owns a file that names the commit of the configuration that the daemon last accepted.

    Other commands and branches share the mirror, so its last commit is used only if the file names it.
    """

    def __init__(self, file: Path) -> None:
        self.outage: Outage | None = None  # It is set while the snapshot comes from the mirror.
        self._file = file
        self._commit = ""

    async def poll(self, source: Source) -> Snapshot:
        """Polls the source. Only the first poll falls back, since later a configuration is already in force."""
        try:
            snapshot = await source.poll()
            self.outage = None
        except Outage as outage:
            if self._commit or (cached := await self._cached(source)) is None:
                raise
            snapshot = cached
            self.outage = outage
        self._commit = snapshot.commit
        return snapshot

    def accept(self) -> None:
        """Records the commit of the last poll as the one to start from."""
        if self._recorded() != self._commit:
            with contextlib.suppress(OSError):  # The next start then needs the remote.
                write_atomically(self._file, self._commit.encode())

    def _recorded(self) -> str:
        try:
            return self._file.read_text(errors="replace")
        except OSError:
            return ""

    async def _cached(self, source: Source) -> Snapshot | None:
        # A daemon that reads only folders does not need it.
        from reconciler.sources.git.source import GitSource

        snapshot = await source.last_fetched() if isinstance(source, GitSource) else None
        return snapshot if snapshot and snapshot.commit == self._recorded() else None
