"""Lets clusters that differ only in the release's namespace share one run of helm, where that is exact."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import orjson

from reconciler.api.data import Object
from reconciler.api.yaml_reader import Document
from reconciler.render.job import Rendered

STAND_IN = "namespace-7c1e0b5a9d3f"

_PRINTED = re.compile(
    rb"""^[ -]*namespace: ["']?\{\{ *\$?\.Release\.Namespace *(\| *quote *)?\}\}["']? *\r?$""", re.MULTILINE
)
_MAY_READ_NAMESPACE = re.compile(rb"\bRelease\b(?!\.(Name|Service|IsInstall|IsUpgrade|Revision)\b)")
# Through these, a template's output becomes a string that can be hashed or encoded.
_INCLUDES_A_FILE = re.compile(rb"\bTemplate\b|templates/")
_DEFINES = re.compile(rb"\{\{-?\s*(define|block)\b")


def is_portable(files: Mapping[str, bytes]) -> bool:
    """Whether a chart does nothing with its namespace but print it after `namespace:`."""
    texts = {n: data for n, data in files.items() if b"{{" in data and not n.endswith("templates/NOTES.txt")}
    included = any(map(_INCLUDES_A_FILE.search, texts.values()))
    for name, text in texts.items():
        direct = "templates" in name.split("/") and not (included or _DEFINES.search(text))
        if _MAY_READ_NAMESPACE.search(_PRINTED.sub(b"", text) if direct else text):
            return False
    return True


def are_portable(values: Object) -> bool:
    """A chart may run its values as templates."""
    return b"{{" not in orjson.dumps(values)


def placed(rendered: Rendered, namespace: str) -> Rendered:
    """A copy of what was rendered for `STAND_IN`."""

    def copies(documents: Sequence[Document]) -> list[Document]:
        texts = (orjson.dumps(d.value).replace(STAND_IN.encode(), namespace.encode()) for d in documents)
        return [replace(d, value=orjson.loads(text)) for d, text in zip(documents, texts, strict=True)]

    return replace(rendered, objects=copies(rendered.objects), chart_crds=copies(rendered.chart_crds))
