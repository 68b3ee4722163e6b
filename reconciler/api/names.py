"""Fleet's names for bundles and releases. Charts build immutable selectors from them, so they must agree."""

import hashlib
import re

_LONGEST = 53


def release_name(text: str) -> str:
    """A DNS label of at most 53 characters. A hash keeps apart texts that would otherwise collide."""
    name = text.replace("/", "-")
    if re.search(r"[^-a-z0-9]", name):
        name += "-" + _md5(name)[:8]
    name = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")
    if len(name) > _LONGEST:
        return f"{name[:47].removesuffix('-')}-{_md5(name)[:5]}"
    return name or _md5(text)[:24]


def _md5(text: str) -> str:
    return hashlib.md5(text.encode(errors="surrogateescape"), usedforsecurity=False).hexdigest()
