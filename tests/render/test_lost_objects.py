"""Each way to render refuses input from which an object would silently drop out."""

import json

import pytest

from reconciler.api.errors import InputError
from reconciler.api.yaml_writer import write_documents
from tests.support import objects as o
from tests.support.chart_servers import chart_files

A = write_documents([o.config_map("a")])
B = write_documents([o.config_map("b")])
CRDS = write_documents([o.crd("Widget")]) + write_documents([o.crd("Gadget")])
LOOP = '{{- range list "a" "b" }}\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: {{ . }} }\n{{- end }}'
KUSTOMIZATION = {"kustomization.yaml": "resources: [a.yaml]"}
OVERLAY = {"fleet.yaml": "yaml: {overlays: [x]}", "a.yaml": f"{A}---\n{B}"}
JSON_STREAM = json.dumps(o.config_map("a")) + json.dumps(o.config_map("b"))

CASES = {
    "loop in a template": (chart_files({"templates/t.yaml": LOOP}), "templates/t.yaml: a second manifest"),
    "crds": (chart_files({"crds/all.yaml": CRDS}), r"crds/all.yaml:\d+: a second manifest"),
    "cut template": (chart_files({"templates/t.yaml": A + "---\ndata: {a: b}"}), "t.yaml: .* no apiVersion"),
    "patches": (OVERLAY | {"overlays/x/a_patch.yaml": "metadata: {name: a}\nmetadata: {name: b}"}, "second"),
    "end marker": (KUSTOMIZATION | {"a.yaml": f"{A}...\n{B}"}, r"a.yaml:\d+: invalid YAML"),
    "JSON stream": (KUSTOMIZATION | {"a.yaml": JSON_STREAM}, "only the first"),
    "old Mac newlines": (KUSTOMIZATION | {"a.yaml": f"{A}---\n{B}".replace("\n", "\r")}, "only the first"),
    "resources twice": ({"kustomization.yaml": "resources: [a]\nresources: [b]"}, ":2: .* set twice"),
    "in another case": ({"kustomization.yaml": "resources: [a]\nResources: [b]"}, ":2: .* set twice"),
    "encrypted": ({"a.yaml": A + B + "sops: {mac: 'ENC[AES256_GCM,data:x]'}"}, "a second manifest"),
}


@pytest.mark.parametrize("name", CASES)
def test_input_that_would_lose_an_object_fails_its_bundle(shop, tools, name):
    files, message = CASES[name]
    shop.configure({"keys": {"key.agekey": b"unused"}}, decryption={"secretName": "keys"})
    with pytest.raises(InputError, match=message):
        shop.render(files)


def test_a_chart_may_repeat_other_keys(shop, tools):
    template = A + "kind: ConfigMap\ndata: {key: one, key: two}\n"
    assert shop.objects(chart_files({"templates/t.yaml": template}))["a"]["data"] == {"key": "two"}
