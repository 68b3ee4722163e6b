"""Turns what `helm template` prints into objects."""

import re
from dataclasses import replace

from reconciler.api.data import dig
from reconciler.api.errors import InputError, ReconcilerError
from reconciler.api.yaml_reader import Document, read_documents
from reconciler.render.helm.sealed import Chart
from reconciler.render.objects import objects_in

_HEADER = re.compile(rb"^---\n# Source: (.*)\n", re.MULTILINE)
_TESTS = {"test", "test-success"}


def read_output(stdout: bytes, chart: Chart, output: str) -> tuple[list[Document], list[Document]]:
    """The objects, and those from `crds/`. `output` is the name that was given to `--output-dir`."""
    notice = re.compile(rb"^wrote %b/(.*)\n" % re.escape(output.encode()), re.MULTILINE)
    if not {name.decode(errors="replace") for name in notice.findall(stdout)} <= chart.templates:
        raise ReconcilerError(f"{chart.path or '.'}: helm wrote objects for a template that the chart lacks")
    objects: list[Document] = []
    crds: list[Document] = []
    pieces = _HEADER.split(notice.sub(b"", stdout))
    path, into = chart.path, objects
    for source, text in zip(pieces[1::2], pieces[2::2], strict=True):
        # A template may hold such a header itself, if it was made from another chart's output.
        if (name := source.decode(errors="replace")) in chart.templates:
            path, inner = chart.locate(name)
            into = crds if inner.startswith("crds/") else objects
        into += read_documents(text, path) if into is crds else _read_rendered(text, path)
    return [document for document in objects_in(objects) if not _is_test(document)], objects_in(crds)


def _read_rendered(text: bytes, path: str) -> list[Document]:
    """A line of a template's output is no line of the template, so none is given."""
    try:
        documents = read_documents(text, path)
    except InputError as error:
        error.args = (str(error).replace(f"{path}:{error.line}:", f"{path}:", 1),)
        error.line = None
        raise
    return [replace(document, line=0, text="") for document in documents]


def _is_test(document: Document) -> bool:
    events = dig(document.value, "metadata", "annotations", "helm.sh/hook")
    return isinstance(events, str) and {event.strip().lower() for event in events.split(",")} <= _TESTS
