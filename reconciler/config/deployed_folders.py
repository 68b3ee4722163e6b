"""Remembers, in the state directory, which folders were deployed as they are on disk.

Such a folder is a repository of its own, even if it is a clone. A preview that contacts no cluster has no other
way to know that.
"""

import contextlib
from pathlib import Path

from reconciler.api.data import digest
from reconciler.config.inputs import Inputs
from reconciler.runtime.files import write_atomically
from reconciler.sources import urls


def remember(inputs: Inputs) -> None:
    if inputs.source and not (inputs.name or urls.is_url(inputs.source)):
        with contextlib.suppress(OSError):
            write_atomically(_marker(inputs.state_dir, inputs.source), b"")


def forget(state_dir: Path, address: str) -> None:
    """Takes a repository's normalised address, which need not be a folder's."""
    if address.startswith("/"):
        with contextlib.suppress(OSError):
            _marker(state_dir, address).unlink()


def was_deployed(state_dir: Path, folder: str) -> bool:
    return _marker(state_dir, folder).exists()


def _marker(state_dir: Path, folder: str) -> Path:
    return state_dir / "folders" / digest(ascii(urls.normalise(urls.absolute(folder))))
