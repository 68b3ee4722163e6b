"""Lays a loaded chart out for helm, so that helm loads exactly those files."""

import gzip
import io
import re
import tarfile

from reconciler.render.helm.chart import Chart
from reconciler.sources.charts.ignore import HELMIGNORE

CHART = "chart"

# In an archive, helm takes a backslash for a slash, and refuses a name that looks like a parent or a drive.
_UNFIT_FOR_ARCHIVES = re.compile(r"[\\\0]|\A(\.\.|[A-Za-z]:/)")


def staged_files(chart: Chart, revision: int) -> dict[str, bytes]:
    """Returns the files to write for one run of helm, which finds the chart at `CHART`.

    That is an archive if the names allow it. In a folder helm would apply `.helmignore` a second time, and to the
    dependencies that were added, so there the file must be kept from `.Files`.
    """
    files = chart.files()
    if revision > 1:
        files |= _revision_template(chart, revision)
    if any(map(_UNFIT_FOR_ARCHIVES.search, files)):
        return {f"{CHART}/{name}": data for name, data in files.items() if name != HELMIGNORE}
    return {CHART: _archive(files)}


def _revision_template(chart: Chart, revision: int) -> dict[str, bytes]:
    """Returns a template that sets `.Release.Revision`, for which `helm template` has no option.

    All templates share one `.Release`, and helm runs the one with the deepest path first.
    """
    depth = max((name.count("/") for name in chart.templates), default=0)
    return {f"templates/{'r/' * depth}revision.yaml": b'{{- $_ := set .Release "Revision" %d -}}' % revision}


def _archive(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in sorted(files, key=lambda name: name.split("/")):  # helm walks a folder in this order.
            member = tarfile.TarInfo(f"{CHART}/{name}")
            member.size = len(files[name])
            archive.addfile(member, io.BytesIO(files[name]))
    return gzip.compress(buffer.getvalue(), compresslevel=0)
