"""Creates folders and files that only the user can read."""

import os
import tempfile
from pathlib import Path


def private_folder(path: Path) -> Path:
    """Creates a private folder. Missing parents are private too, unlike with `mkdir(parents=True)`."""
    if not path.is_dir():
        private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    return path


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces a private file, so that readers see either the old content or the new."""
    descriptor, temporary = tempfile.mkstemp(dir=private_folder(path.parent), prefix=".")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        Path(temporary).replace(path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise
