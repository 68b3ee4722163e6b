"""Every field in which kustomize takes a path or a URL."""

from collections.abc import Callable, Mapping
from typing import Literal, Union

from reconciler.api.data import Json
from reconciler.api.yaml_reader import Document, Path

Role = Literal[
    "resource",  # A file of objects, or a folder with a kustomization.
    "plugin",  # The settings of a generator or transformer: inline, a file, or a folder.
    "patch",  # Inline, or a file.
    "yaml",
    "text",
    "data",  # `[key=]path`, taken byte for byte.
]
Fields = Mapping[str, Union[Role, "Fields"]]

_GENERATOR: Fields = {"files": "data", "envs": "text", "env": "text"}
_PATH: Fields = {"path": "yaml"}

KUSTOMIZATION: Fields = {
    "resources": "resource",
    "bases": "resource",
    "components": "resource",
    "generators": "plugin",
    "transformers": "plugin",
    "validators": "plugin",
    "crds": "yaml",
    "configurations": "yaml",
    "openapi": _PATH,
    "patches": _PATH,
    "patchesjson6902": _PATH,
    "patchesstrategicmerge": "patch",
    "replacements": _PATH,
    "configmapgenerator": _GENERATOR,
    "secretgenerator": _GENERATOR,
}
OBJECT_LISTS = ("resources", "bases", "components", "generators", "configmapgenerator", "secretgenerator")
PLUGIN: Fields = {**_GENERATOR, **_PATH, "paths": "patch", "replacements": _PATH, "targetfilepath": "text"}

_REFUSED = {
    **dict.fromkeys(
        ("helmcharts", "helmchartinflationgenerator"),
        "name the chart under `helm` in fleet.yaml, whose output then goes through this kustomization",
    ),
    **dict.fromkeys(("<<", "items"), "remove it"),  # Either could bring in fields unseen.
}


def rewrite(document: Document, fields: Fields, change: Callable[[Role, str, Path], str]) -> Json:
    """The document's value with each reference changed. Keys match as in Go, without regard to case."""

    def visit(value: Json, shape: Role | Fields | None, at: Path) -> Json:
        if isinstance(value, list) and shape:
            return [visit(item, shape, (*at, index)) for index, item in enumerate(value)]
        if isinstance(shape, str):
            return change(shape, value, at) if value and isinstance(value, str) else value
        if not (shape and isinstance(value, dict)):
            return value
        for key in value:
            if value[key] and (remedy := _REFUSED.get(key.casefold())):
                raise document.error((*at, key), f"{key} is not supported", remedy=remedy)
        return {key: visit(item, shape.get(key.casefold()), (*at, key)) for key, item in value.items()}

    return visit(document.value, fields, ())


def is_inline(reference: str) -> bool:
    return "\n" in reference or reference.startswith("{")
