"""Reads interpreters from files and folders, passing over whatever else is there."""

import re
from collections.abc import Sequence
from pathlib import Path

from reconciler.api.data import dig
from reconciler.api.errors import InputError
from reconciler.api.yaml_reader import Document, read_documents
from reconciler.interpret.interpreters import Interpreters
from reconciler.interpret.users import DOCUMENT_KINDS

_OURS = re.compile(rf"kind\W+({'|'.join(DOCUMENT_KINDS)})\b".encode())


def load_interpreters(paths: Sequence[Path]) -> Interpreters:
    documents: list[Document] = []
    scripts: dict[str, bytes] = {}
    for file in {_identity(file): file for path in paths for file in _files(path)}.values():
        if file.name == "health.lua":
            scripts[file.absolute().as_posix()] = read_file(file)
        elif file.suffix in (".yaml", ".yml", ".json") or file in paths:
            documents += _interpreter_documents(file)
    return Interpreters(documents, scripts)


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(str(path), None, str(error.strerror).lower(), remedy="check the path") from None


def _identity(file: Path) -> tuple[Path, tuple[str, ...]]:
    """Paths may overlap, and a ConfigMap volume shows each file twice. Kinds may link to one script."""
    return file.resolve(), file.absolute().parts[-3:] if file.name == "health.lua" else ()


def _files(path: Path) -> list[Path]:
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def _interpreter_documents(file: Path) -> list[Document]:
    data = read_file(file)
    if not _OURS.search(data.replace(b"\0", b"")):  # Then it need not even be valid YAML.
        return []
    return [each for each in read_documents(data, str(file)) if dig(each.value, "kind") in DOCUMENT_KINDS]
