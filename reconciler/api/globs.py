"""Go's globs, in which `.fleetignore`, `.helmignore` and a GitRepo's `paths` are written."""

import fnmatch
import re
from collections.abc import Callable

from reconciler.api import limits
from reconciler.api.errors import InputError

_GO_GLOB_SYNTAX = re.compile(r"\\(.)|\[\^|\[!", re.DOTALL)


def glob_matcher(pattern: str, path: str, line: int | None = None) -> Callable[[str], object]:
    """Compiles a Go glob for one element of a path. `path` and `line` say where it was written.

    fnmatch lacks Go's backslash and `[^`. Its expressions do not backtrack, but making one takes time quadratic
    in the pattern.
    """
    if len(pattern) > limits.PATTERN_LENGTH:
        problem = f"a pattern is longer than the limit of {limits.PATTERN_LENGTH:,} characters"
        raise InputError(path, line, problem, remedy="shorten it")
    return re.compile(fnmatch.translate(_GO_GLOB_SYNTAX.sub(_as_fnmatch, pattern))).match


def _as_fnmatch(found: re.Match[str]) -> str:
    if escaped := found[1]:
        return f"[{escaped}]" if escaped in "*?[" else escaped
    return "[!" if found[0] == "[^" else "[/!"  # No name has a slash; it only makes the `!` a member.
