"""Chooses among a chart's published versions, as helm does."""

import asyncio
from collections.abc import Collection

from reconciler.api.errors import ReconcilerError
from reconciler.sources.charts.reference import Reference
from reconciler.sources.semver import newest


async def choose(versions: Collection[str], reference: Reference) -> str | None:
    if reference.version in versions:
        return reference.version
    try:
        return await asyncio.to_thread(newest, versions, reference.version)
    except ReconcilerError:
        problem = f"{reference.version!r} is neither a published version nor a range"
        raise reference.error(problem, remedy="write one such as 1.2.3 or ^1.2") from None
