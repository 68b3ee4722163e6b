"""How both kinds of source name and identify what they hold."""

import hashlib

from reconciler.api import limits
from reconciler.api.errors import ReconcilerError


def object_id(kind: str, data: bytes) -> str:
    """The id that Git gives a `blob`, `tree`, `commit` or `tag`."""
    digest = hashlib.sha1(b"%s %d\0" % (kind.encode(), len(data)))
    digest.update(data)
    return digest.hexdigest()


def safe_name(raw: bytes) -> str | None:
    """The name to list, or None for one that could lead elsewhere once it is written to disk."""
    if raw.lower() in (b"", b".", b"..", b".git") or b"/" in raw:
        return None
    return raw.decode(errors="backslashreplace")


def too_large(what: str) -> ReconcilerError:
    return ReconcilerError(
        f"{what} is larger than {limits.BUNDLE_BYTES // limits.MIB} MiB; "
        "move it out of the bundle, or list it in .fleetignore"
    )
