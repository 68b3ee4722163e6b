"""The oldest version of each rendering program that works, and how to ask a program for its own."""

import re
from typing import NamedTuple


class Requirement(NamedTuple):
    oldest: tuple[int, int, int]
    question: tuple[str, ...]  # These arguments make any version of the program print its version, offline.
    # An older program refuses this flag, where it would otherwise succeed with a wrong result.
    guard_flag: str = ""


REQUIREMENTS = {
    # `helm template` 3.x gives a chart its built-in `.Capabilities` even with `--dry-run=server`.
    "helm": Requirement((4, 0, 0), ("version", "--short"), guard_flag="--color=never"),
    "kustomize": Requirement((5, 0, 0), ("version",)),
    # Older ones ignore SOPS_AGE_KEY. `--version` would ask GitHub for the newest release.
    "sops": Requirement((3, 7, 2), ("--help",)),
}


def version_in(output: bytes) -> tuple[int, ...] | None:
    """Returns the first version in a program's output. A build from source may have two numbers, or none."""
    found = re.search(rb"(?<![\w.])v?(\d{1,6}(?:\.\d{1,6}){1,2})", output)
    return tuple(map(int, found[1].split(b"."))) if found else None
