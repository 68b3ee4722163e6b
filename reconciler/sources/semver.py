"""Matches version ranges as Helm and Flux write them: `^1.2`, `~1.2.3`, `1.x`, `>=1 <3 || 4.0.0 - 4.2`.

The rules are those of Masterminds/semver, which both use. gotpl's copy of that library reads wildcards, hyphens and
pre-releases differently, and so would choose other versions than helm does.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from reconciler.api.errors import ReconcilerError

MOST_VERSIONS = 100_000
_LONGEST_VERSION = 256
_LONGEST_RANGE = 512
_WORDS = r"[0-9A-Za-z-]++(?:\.[0-9A-Za-z-]++)*+"
_SUFFIXES = rf"(?:-(?P<pre>{_WORDS}))?(?:\+{_WORDS})?"
_VERSION = re.compile(rf"v?(?P<numbers>[0-9]+(?:\.[0-9]+){{0,2}}){_SUFFIXES}")
_STEP = r"(?:[0-9]++|[xX*])"
_COMPARISON = re.compile(
    rf"\s*(?P<operator>[<>!]?=|=[<>]|~>|[<>~^]|)\s*v?(?P<numbers>{_STEP}(?:\.{_STEP}){{0,2}}){_SUFFIXES}"
    r"(?:\s*,(?=\s*\S)|\s+|$)"
)
_HYPHEN = re.compile(r"(?<![^\s,])([^\s,]+)\s+-\s+([^\s,]+)")


class NotARange(ReconcilerError):
    pass


class Version(NamedTuple):
    """A version, which compares by the rules of Semantic Versioning. Build metadata has no part in that."""

    numbers: tuple[int, ...]
    is_release: bool
    pre_release: tuple[tuple[float, str], ...]


def parse(text: str) -> Version | None:
    """Reads a version as leniently as helm reads an index: `v1.2` is 1.2.0. Returns None for any other name."""
    found = _VERSION.fullmatch(text) if len(text) <= _LONGEST_VERSION else None
    return _version(found["numbers"].split("."), found["pre"]) if found else None


def _version(numbers: list[str], pre_release: str | None) -> Version | None:
    words = pre_release.split(".") if pre_release else []
    if any(word.isdigit() and word != str(int(word)) for word in words):
        return None
    # A number comes before any word.
    ranks = tuple((int(word), "") if word.isdigit() else (float("inf"), word) for word in words)
    return Version((*map(int, numbers), 0, 0, 0)[:3], not words, ranks)


def count_numbers(text: str) -> int:
    """Returns how many of its three numbers a version spells out, or 0 if `text` is no version."""
    found = _VERSION.fullmatch(text)
    return found["numbers"].count(".") + 1 if found else 0


def is_strict(text: str) -> bool:
    """Tells whether a version has all three numbers, with no `v` and no leading zero."""
    return bool(re.match(r"((0|[1-9][0-9]*)\.){2}(0|[1-9][0-9]*)($|[-+])", text))


def is_range(text: str) -> bool:
    """Tells whether `text` has an operator or a wildcard, and so is more than the name of one version."""
    return bool(re.search(r"[\s<>=^~*|,]|^v?(\d+\.)*[xX](\.[xX])*(-0)?$", text.strip()))


def newest(versions: Iterable[str], constraint: str) -> str | None:
    """Returns the highest version in the range, as it was spelt. Of equal ones, it is the first."""
    return next(in_range(versions, constraint), None)


def in_range(versions: Iterable[str], constraint: str) -> Iterator[str]:
    """Returns the versions in the range, highest first. Other names are passed over.

    A pre-release counts only in an alternative that names one. The empty range is `*`.
    """
    alternatives = _parse_range(constraint)
    parsed = {}
    for text in versions:
        if version := parse(text):
            parsed[text] = version
        if len(parsed) > MOST_VERSIONS:
            raise ReconcilerError(f"there are more than {MOST_VERSIONS:,} versions; name one exactly")
    ordered = sorted(parsed, key=parsed.__getitem__, reverse=True)
    return (text for text in ordered if any(_admits(each, parsed[text]) for each in alternatives))


class _Comparison(NamedTuple):
    operator: str
    bound: Version  # Zeros stand for its wildcards and missing numbers.
    given: int  # How many numbers come before the first of those.

    def holds_for(self, version: Version) -> bool:
        bound = self.bound
        is_partial = self.given in (1, 2)
        match self.operator:
            case "<":
                return version < bound
            case ">=" | "=>":
                return version >= bound
            case ">" if is_partial:
                return version.numbers[: self.given] > bound.numbers[: self.given]
            case ">":
                return version > bound
            case "<=" | "=<" if self.given < 3:
                return version.numbers[: self.given or 2] <= bound.numbers[: self.given or 2]
            case "<=" | "=<":
                return version <= bound
            case "!=" if is_partial:
                other_pre_release = self.given == 2 and version.pre_release != bound.pre_release
                return other_pre_release or version.numbers[: self.given] != bound.numbers[: self.given]
            case "!=":
                return version != bound
            case "" | "=" if self.given == 3:
                return version == bound
        fixed = self._fixed_numbers()
        return version >= bound and version.numbers[:fixed] == bound.numbers[:fixed]

    def _fixed_numbers(self) -> int:
        """Returns how many numbers `^`, `~` or a wildcard keeps from rising."""
        major, minor, _ = self.bound.numbers
        if self.operator == "^":
            if major or self.given == 1:
                return 1
            return 2 if minor or self.given == 2 else 3
        if self.given == 3 and not any(self.bound.numbers):
            return 0  # For helm, `~0.0.0` is any version.
        return min(self.given, 2)


def _admits(comparisons: list[_Comparison], version: Version) -> bool:
    if not version.is_release and all(each.bound.is_release for each in comparisons):
        return False
    return all(each.holds_for(version) for each in comparisons)


def _parse_range(constraint: str) -> list[list[_Comparison]]:
    """Returns the alternatives, each with the comparisons that must all hold."""
    if len(constraint) <= _LONGEST_RANGE:
        alternatives = [_parse_alternative(text) for text in (constraint.strip() or "*").split("||")]
        if all(alternatives):
            return alternatives
    raise NotARange(
        f"{constraint[:80]!r} is not a version range; write one like 1.2.x, ^1.2.0 or '>=1.2.0 <2.0.0'"
    )


def _parse_alternative(text: str) -> list[_Comparison]:
    """Returns no comparisons if the text is malformed."""
    rest = _HYPHEN.sub(r">=\1 <=\2", text.strip())
    comparisons = []
    while found := _COMPARISON.match(rest):
        numbers = re.findall("[0-9]+", re.split("[xX*]", found["numbers"])[0])
        bound = _version(numbers, found["pre"])
        if bound is None:
            return []
        comparisons.append(_Comparison(found["operator"], bound, len(numbers)))
        rest = rest[found.end() :]
    return [] if rest else comparisons
