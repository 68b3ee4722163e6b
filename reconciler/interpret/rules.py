"""A rule answers one operation for the kinds of its target."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import BeforeValidator, Field

from reconciler.api.data import Json, Object
from reconciler.api.schema import Spec, matching
from reconciler.api.yaml_reader import Document, Path

_EXACT = 1 << 16

one_or_more = BeforeValidator(lambda given: given if isinstance(given, list) else [given])


class Target(Spec):
    """The kinds that a rule is for. `*` stands for any part of a group, version or kind."""

    closed = True

    api_version: Annotated[
        str, Field(min_length=1), matching(r"([-a-z0-9.*]+/)?(v[a-z0-9*]+|\*)", "a group and version")
    ]
    kind: Annotated[list[Annotated[str, matching(r"[-\w*]+", "a kind")]], one_or_more, Field(min_length=1)]

    def closeness(self, api_version: str, kind: str) -> int:
        """Scores a match, with 0 for none. Of two patterns that match, the one with more plain characters wins."""
        same_form = ("/" in api_version) == ("/" in self.api_version)  # `*` alone covers only the core group.
        if not (same_form and fnmatchcase(api_version, self.api_version)):
            return 0
        patterns = [self.api_version + each for each in self.kind if fnmatchcase(kind, each)]
        scores = (1 + len(each.replace("*", "")) if "*" in each else _EXACT for each in patterns)
        return max(scores, default=0)


@dataclass(frozen=True, slots=True)
class Rule:
    run: Callable[..., Json]
    blocks: bool = False  # Whether `run` waits for a worker process.
    # For retention: whether it changes anything for this manifest that server-side apply would not.
    matters: Callable[[Object], bool] = lambda _: True


@dataclass(frozen=True, slots=True)
class DeclaredRule:
    """A rule as a document declares it: for which kinds and operation, and at which key."""

    target: Target
    operation: str
    rule: Rule
    document: Document
    at: Path
