"""A chart and its subcharts, unpacked in memory and described."""

import contextlib
import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from reconciler.api import limits
from reconciler.api.data import Json
from reconciler.api.errors import InputError
from reconciler.api.placeholders import refuse_placeholder
from reconciler.api.schema import S, Spec, matching, parse
from reconciler.api.yaml_reader import read_one
from reconciler.sources.charts.files import Folder, unpack_chart

# What helm itself reads. Any other file is data, which only `.Files` can reach.
SOURCE = re.compile(r"(templates|crds)/.*|(Chart|values|requirements)\.yaml|values\.schema\.json", re.DOTALL)
_MOST_CHARTS = 1000
_MOST_DEPTH = 20

_Name = Annotated[str, matching(r"\w[\w.+@ -]{0,199}", "a name without slashes"), Field(min_length=1)]


class Dependency(Spec):
    name: _Name
    version: str = ""
    repository: str = Field(default="", repr=False)
    alias: Annotated[str, matching(r"[\w-]{1,200}", "letters, digits, '-' and '_'")] = ""
    condition: str = ""
    tags: list[str] = []


class _Metadata(Spec):
    name: _Name
    version: str = ""


class _Requirements(Spec):
    dependencies: list[Dependency] = []


@dataclass(slots=True, kw_only=True)
class Package:
    name: str
    version: str
    path: str  # What messages call its folder.
    files: dict[str, bytes]  # Without those of subcharts.
    dependencies: list[Dependency]
    locked: list[Dependency]
    subcharts: list["Package"]
    home: Folder | None  # Where `file://` starts from; None in an archive.

    def walk(self, folder: str = "") -> Iterator[tuple[str, "Package"]]:
        """Itself and every subchart, each with the folder in which helm is given it."""
        yield folder, self
        for index, subchart in enumerate(self.subcharts):
            yield from subchart.walk(f"{folder}charts/{index:04}/")

    def uses(self, name: str, *, always: bool = True) -> Iterator[tuple[str, "Package", bool]]:
        """Each name that helm's output may give a chart, and whether no values can turn that chart off."""
        yield name, self, always
        for subchart in self.subcharts:
            entries = [entry for entry in self.dependencies if entry.name == subchart.name]
            for entry in entries:
                certain = always and not entry.condition and not entry.tags
                yield from subchart.uses(f"{name}/charts/{entry.alias or entry.name}", always=certain)
            if all(entry.alias for entry in entries):  # It keeps its own name if no version fits.
                yield from subchart.uses(f"{name}/charts/{subchart.name}", always=always and not entries)


class Allowance:
    """Bounds a chart as a whole, since archives and dependencies can nest and repeat."""

    def __init__(self) -> None:
        self._charts = self._files = self._bytes = 0

    def spend(self, files: Mapping[str, bytes], path: str, depth: int) -> None:
        self._charts += 1
        self._files += len(files)
        self._bytes += sum(map(len, files.values()))
        if depth > _MOST_DEPTH or self._charts > _MOST_CHARTS:
            problem = f"subcharts nest more than {_MOST_DEPTH} deep or number more than {_MOST_CHARTS:,}"
            raise InputError(path, None, problem, remedy="check whether a chart depends on itself")
        if self._files > limits.BUNDLE_FILES or self._bytes > limits.BUNDLE_BYTES:
            problem = f"the chart passes {limits.BUNDLE_FILES:,} files or {limits.BUNDLE_BYTES >> 20} MiB"
            raise InputError(path, None, problem, remedy="split it")


def read_package(
    files: Mapping[str, bytes], path: str, home: Folder | None, allowance: Allowance, depth: int = 0
) -> Package:
    own, below = _divide(files)
    allowance.spend(own, path, depth)
    if "Chart.yaml" not in own:
        raise InputError(path or ".", None, "there is no Chart.yaml", remedy="name the folder that holds it")
    metadata = _read(_Metadata, own, path, "Chart.yaml")
    listing = "requirements.yaml" if "requirements.yaml" in own else "Chart.yaml"
    subcharts = []
    for name, content in sorted(below.items()):
        inner = posixpath.join(path, "charts", name)
        if "" in content:
            refuse_placeholder(content[""], inner)
            subcharts.append(
                read_package(unpack_chart(content[""], inner), inner, None, allowance, depth + 1)
            )
        else:
            inner_home = Folder(home.tree, posixpath.join(home.path, "charts", name)) if home else None
            subcharts.append(read_package(content, inner, inner_home, allowance, depth + 1))
    return Package(
        name=metadata.name,
        version=metadata.version,
        path=path,
        files=own,
        dependencies=_read(_Requirements, own, path, listing).dependencies,
        locked=_read(_Requirements, own, path, listing.replace(".yaml", ".lock")).dependencies,
        subcharts=subcharts,
        home=home,
    )


def _divide(files: Mapping[str, bytes]) -> tuple[dict[str, bytes], dict[str, dict[str, bytes]]]:
    """A chart's own files, and those of each entry of `charts/`. An archive's one file is named ""."""
    own: dict[str, bytes] = {}
    below: dict[str, dict[str, bytes]] = {}
    for name, data in files.items():
        if not name.startswith("charts/"):
            if name != ".helmignore":  # It applies when a chart is packaged, not when it is installed.
                own[name] = _tidy(data) if SOURCE.fullmatch(name) else data
            continue
        entry, _, rest = name.removeprefix("charts/").partition("/")
        if not entry.startswith(("_", ".")) and (rest or entry.endswith(".tgz")):
            below.setdefault(entry, {})[rest] = data
    return own, below


def _tidy(data: bytes) -> bytes:
    with contextlib.suppress(UnicodeError):  # helm passes other bytes through, as in a Latin-1 comment.
        data = data.decode(json.detect_encoding(data)).encode()
    return data.replace(b"\r\n", b"\n")


def _read(model: type[S], files: Mapping[str, bytes], path: str, name: str) -> S:
    document = read_one(files.get(name, b""), posixpath.join(path, name))
    # The keys that only helm needs are for helm to judge.
    value = _only(model, document.value)
    if isinstance(value, dict) and isinstance(value.get("dependencies"), list):
        value["dependencies"] = [_only(Dependency, entry) for entry in value["dependencies"]]
    return parse(model, replace(document, value=value), [])


def _only(model: type[Spec], value: Json) -> Json:
    return {k: v for k, v in value.items() if k in model.model_fields} if isinstance(value, dict) else value
