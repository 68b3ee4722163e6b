"""Parses the files of a chart's `crds/`, which are no templates and may hold megabytes of YAML."""

import zlib

import orjson

from reconciler.api import quota
from reconciler.api.data import digest_bytes, encode
from reconciler.api.yaml_reader import Document, decode, read_documents

_LEAST_BYTES = 32 * 1024  # A smaller file is parsed again.


class CrdFiles:
    """Reads one chart's CRDs. It keeps each large file as compressed JSON, which loads ten times as fast."""

    def __init__(self) -> None:
        self._parsed: dict[str, bytes] = {}

    def read(self, data: bytes, path: str) -> list[Document]:
        if len(data) < _LEAST_BYTES:
            return read_documents(data, path)
        key = digest_bytes(data.rstrip(b"\n"))  # helm prints a file with one more line end.
        if key not in self._parsed:
            documents = read_documents(data, path)
            self._parsed[key] = zlib.compress(encode([(each.value, each.line) for each in documents]), 1)
            return documents
        encoded = zlib.decompress(self._parsed[key])
        quota.charge("text", len(data), path)
        quota.charge("values", quota.count_values(encoded), path)
        text = decode(data, path)
        return [Document(value, path, line, text) for value, line in orjson.loads(encoded)]
