"""Matches version ranges as Helm and Flux write them: `^1.2`, `~1.2.3`, `1.x`, `>=1 <3 || 4.0.0 - 4.2`."""

import contextlib
import re
from collections.abc import Iterable

from reconciler.api.errors import ReconcilerError

_LONGEST_RANGE = 512
_HYPHEN = re.compile(r"([^\s,|]+)\s+-\s+([^\s,|]+)")
_ANYTHING = re.compile(r"(?<![^\s,|])(?:>=|=|\^|~>?)?\s*v?[xX*](?:\.[xX*])*(?![^\s,|-])")
_BOUND_WITH_WILDCARD = re.compile(r"((?:[<>^~]|[<>]=)\s*v?\d+(?:\.\d+)?)(?:\.[xX*])+")


def is_range(text: str) -> bool:
    """Tells whether `text` has an operator or a wildcard, and so is more than the name of one version."""
    return bool(re.search(r"[\s<>=^~*|,]|^v?(\d+\.)*[xX](\.[xX])*$", text.strip()))


def newest(versions: Iterable[str], constraint: str) -> str | None:
    """Returns the highest version in the range, as it was spelt. Other names are passed over.

    A pre-release counts only where the range names one. The empty range is `*`.
    """
    from gotpl.funcs.sprig.semver import semver, semver_compare

    plain = _simplify(constraint[: _LONGEST_RANGE + 1].strip() or "*")
    try:
        if len(constraint) > _LONGEST_RANGE:
            raise ValueError
        for alternative in plain.split("||"):
            semver_compare(alternative, "0.0.0")
        parsed = []
        for text in versions:
            with contextlib.suppress(ValueError):
                # Of `v2` and `v2.0.0`, the first is usually a tag that moves.
                parsed.append((semver(text), text.count("."), text))
        return next((text for *_, text in sorted(parsed, reverse=True) if semver_compare(plain, text)), None)
    except ValueError:
        raise ReconcilerError(
            f"{constraint[:80]!r} is not a version range; write one like 1.2.x, ^1.2.0 or '>=1.2.0 <2.0.0'"
        ) from None


def _simplify(constraint: str) -> str:
    """Respells what gotpl refuses (`^1.x`) or misreads (it lets pre-releases into `1.0 - 2.0`)."""
    constraint = _HYPHEN.sub(r">=\1 <=\2", constraint)
    constraint = _ANYTHING.sub(" >=0.0.0", constraint)
    return _BOUND_WITH_WILDCARD.sub(r"\1", constraint)
