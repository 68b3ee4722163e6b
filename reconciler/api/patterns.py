"""Regular expressions that users write, in Go's syntax.

RE2 matches in time linear in the text. Python's `re` backtracks, and can take years over a name of fifty
characters while it holds the interpreter's lock, so it never gets a pattern from a repository or configuration.
"""

from functools import lru_cache
from typing import Any

from reconciler.api import limits


class Pattern:
    def __init__(self, text: str) -> None:
        import re2  # Most repositories have no patterns.

        if len(text) > limits.PATTERN_LENGTH:
            raise ValueError(f"is longer than the limit of {limits.PATTERN_LENGTH:,} characters")
        options = re2.Options()
        options.log_errors = False
        options.never_capture = True
        options.max_mem = limits.PATTERN_MEMORY_BYTES
        try:
            self._compiled: Any = re2.compile(_utf8(text), options)
        except re2.error as error:
            reason = error.args[0].decode(errors="replace").partition(": ")[0]
            advice = "should be a regular expression in Go's syntax, without lookaround or backreferences"
            raise ValueError(f"{advice} ({reason})") from None

    def found_in(self, text: str) -> bool:
        return self._compiled.search(_utf8(text)) is not None

    def matches_start_of(self, text: str) -> bool:
        return self._compiled.match(_utf8(text)) is not None


@lru_cache(maxsize=limits.BUNDLE_PATTERNS)
def compile_pattern(text: str) -> Pattern:
    """Raises ValueError, whose message continues a sentence that starts with the field's name."""
    return Pattern(text)


def check_pattern(text: str) -> str:
    """For a field of a model."""
    compile_pattern(text)
    return text


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")
