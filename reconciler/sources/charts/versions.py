"""Chooses among a chart's published versions, as helm does."""

from collections.abc import Collection

from reconciler.sources.charts.reference import Reference
from reconciler.sources.semver import newest


def choose(versions: Collection[str], reference: Reference) -> str | None:
    if reference.version in versions:
        return reference.version
    try:
        return newest(list(versions), reference.version or "*")
    except ValueError:
        problem = f"{reference.version!r} is neither a published version nor a range"
        raise reference.error(problem, remedy="write one such as 1.2.3 or ^1.2") from None
