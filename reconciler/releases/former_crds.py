"""Gives `helm.crds` its effect on a release that an earlier version rendered, and a ledger has kept.

Such a release is reused for as long as its input is the same. Rendering it again could change more than its CRDs,
since the cluster may now answer the chart differently.
"""

import asyncio
import contextlib
import re
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from reconciler.api.errors import InputError
from reconciler.api.release import Release
from reconciler.render.chart_crds import brought_up_to_date, has_former_annotations
from reconciler.render.objects import objects_in
from reconciler.runtime.single_flight import SingleFlight

if TYPE_CHECKING:
    from reconciler.render.helm.chart import Chart

_IN_CRDS_FOLDER = re.compile(r"(charts/[^/]+/)*crds/")

_SUCCESSORS: WeakKeyDictionary[Release, Release | None] = WeakKeyDictionary()  # None if nothing changes.
_CONVERTING = SingleFlight[Release](0)


async def with_current_crds(release: Release, chart: "Chart | None") -> Release:
    if chart is None or not any(map(has_former_annotations, release.manifests)):
        return release
    if release not in _SUCCESSORS:
        successor = await _CONVERTING.get(release, lambda: asyncio.to_thread(_converted, release, chart))
        _SUCCESSORS[release] = None if successor is release else successor
    return _SUCCESSORS[release] or release


def _converted(release: Release, chart: "Chart") -> Release:
    shipped: set[tuple[str, str]] = set()
    for path, data in chart.files().items():
        if _IN_CRDS_FOLDER.match(path):
            with contextlib.suppress(InputError):  # It is no manifest, or its subchart is turned off.
                objects = objects_in(chart.crd_files.read(data, path))
                shipped.update((each.value["kind"], each.value["metadata"]["name"]) for each in objects)
    return brought_up_to_date(release, shipped)
