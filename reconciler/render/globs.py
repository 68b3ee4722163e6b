"""Go's glob patterns, which Fleet uses for `paths` and `.fleetignore`. fnmatch lacks `\\` and `[^`."""

import fnmatch
import re
from collections.abc import Callable

_SPECIAL = re.compile(r"\\(.)|\[\^|\[!", re.DOTALL)


def is_pattern(text: str) -> bool:
    return any(character in text for character in "*?[\\")


def matcher(pattern: str) -> Callable[[str], object]:
    """Tests one element of a path."""
    return re.compile(fnmatch.translate(_SPECIAL.sub(_respell, pattern))).match


def _respell(found: re.Match[str]) -> str:
    if escaped := found[1]:
        return f"[{escaped}]" if escaped in "*?[" else escaped
    return "[!" if found[0] == "[^" else "[/!"  # No name has a slash; it only makes the `!` a member.
