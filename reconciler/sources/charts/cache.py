"""Chart archives on disk, by content, and the names that are known to mean them."""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from pathlib import Path

_KEEP_SECONDS = 30 * 24 * 3600
_COLLECT_SECONDS = 24 * 3600


class ArchiveCache:
    """Every call blocks. A file's time is that of its last use. A full or damaged disk costs a download."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._collected = 0.0

    def _archive(self, sha256: str) -> bytes | None:
        data = self._read(f"{sha256}.archive") if sha256.isalnum() else None
        return data if data and hashlib.sha256(data).hexdigest() == sha256 else None

    def named(self, key: str) -> bytes | None:
        return self._archive((self._read(f"{key}.name") or b"").decode(errors="replace"))

    def keep(self, key: str, data: bytes) -> None:
        sha256 = hashlib.sha256(data).hexdigest()
        with contextlib.suppress(OSError):
            if self._archive(sha256) is None:
                self._write(f"{sha256}.archive", data)
            self._write(f"{key}.name", sha256.encode())

    def folder(self, key: str) -> Path:
        """A place for a clone, which is collected like an archive."""
        folder = self._root / f"{key}.git"
        with contextlib.suppress(OSError):
            self._create()
            folder.mkdir(mode=0o700, exist_ok=True)
            os.utime(folder)
        return folder

    def collect(self) -> None:
        now = time.time()
        if now - self._collected > _COLLECT_SECONDS:
            self._collected = now
            for path in self._root.glob("*"):
                with contextlib.suppress(OSError):
                    if now - path.stat().st_mtime > _KEEP_SECONDS:
                        shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _read(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError):
            os.utime(self._root / name)
            return (self._root / name).read_bytes()
        return None

    def _create(self) -> None:
        self._root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._root.mkdir(mode=0o700, exist_ok=True)

    def _write(self, name: str, data: bytes) -> None:
        self._create()
        with tempfile.NamedTemporaryFile(dir=self._root, delete=False) as draft:
            draft.write(data)
        Path(draft.name).replace(self._root / name)
