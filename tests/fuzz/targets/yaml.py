"""The YAML and JSON reader, and the step that finds manifests in what it read."""

import contextlib

from reconciler.api.data import encode
from reconciler.api.errors import InputError
from reconciler.api.yaml_reader import read_documents
from reconciler.api.yaml_writer import write_documents
from reconciler.render.objects import objects_in

TOKENS = [
    b"\n---\n", b"\n...\n", b"<<: ", b"&a ", b"*a", b"? ", b"|+\n", b">-\n", b"!!binary ", b"!!float ", b"!!int ",
    b"!!merge ", b"!!str ", b"%TAG ! x\n", b"\\'", b"\\ud800", b"\\U0010ffff", b"1e38", b".inf", b"0x", b"null",
    b"apiVersion: ", b"kind: ", b"metadata: ", b"items: ", b"\xc2\x85", b"\xe2\x80\xa8", b"\xef\xbb\xbf",
]  # fmt: skip
_MANIFEST = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: a\ndata:\n  text: |\n    one\n"


def seeds():
    yield f"{_MANIFEST}---\n{_MANIFEST}".encode()
    yield (_MANIFEST * 2).encode("utf-16")
    yield b"apiVersion: v1\nkind: ConfigMapList\nitems:\n- metadata: {name: a}\n"
    yield b"apiVersion: v1\nkind: Pod\nmetadata: {generateName: a, annotations: {helm.sh/hook: pre-install}}\n"
    yield b'{"apiVersion": "v1", "kind": "List", "items": [{"a": [1.5e3, null, "\\u00e9"], "a": 1}]} {}'
    yield b'a: &a {b: [1, 0x1f, 017, .5, 1_0, y, ~]}\nc: {<<: [*a], 1.5: !!binary aGk=, true: "it\\\'s"}\n'


def run(data):
    try:
        documents = read_documents(data, "input.yaml")
    except InputError:
        return
    values = [document.value for document in documents]
    for document in documents:
        assert document.locate(("metadata", "name"))[0] >= 1
    # Kustomizations and Helm's output are written out again, which must not change them.
    written = write_documents([{"values": values}]).encode()
    with contextlib.suppress(InputError):
        objects_in(documents)
    if len(written) < 10_000:  # A longer one may be at the limit on nesting, which the wrapper would pass.
        assert encode(read_documents(written, "written.yaml")[0].value["values"]) == encode(values)
