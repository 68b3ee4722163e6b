"""Private folders and atomic writes."""

import os
import tempfile
from pathlib import Path


def private_folder(path: Path) -> Path:
    """Creates missing parents as private too, which `mkdir(parents=True)` does not."""
    if not path.is_dir():
        private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    return path


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old content or the new. Only the user can read it."""
    descriptor, temporary = tempfile.mkstemp(dir=private_folder(path.parent), prefix=".")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        Path(temporary).replace(path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise
