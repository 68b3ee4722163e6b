import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.errors import InputError
from reconciler.api.yaml_reader import read_documents
from reconciler.api.yaml_writer import write_documents
from reconciler.render.objects import read_objects
from tests.support import objects as o

MAP = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: a\ndata:\n  key: hunter2\n"
SERVICE = "apiVersion: v1\nkind: Service\nmetadata:\n  name: a\nspec:\n  type: NodePort\n"
LIST = "apiVersion: v1\nkind: List\nitems:\n"


def indented(text, spaces=2):
    return "".join(" " * spaces + line for line in text.splitlines(keepends=True))


def item(text):
    return "- " + indented(text)[2:]


def names(text):
    return [document.value["metadata"]["name"] for document in read_objects(text.encode(), "a.yaml")]


LOSSES = {
    "another kind": (MAP + SERVICE, 7, "overwrites"),
    "another name": (MAP + MAP.replace("name: a", "name: b"), 7, "overwrites"),
    "another namespace": (MAP + MAP.replace("name: a", "name: a\n  namespace: b"), 7, "overwrites"),
    "the first of three": (SERVICE + MAP + MAP, 7, "overwrites"),
    "only the metadata": (MAP + "metadata: {name: b}\n", 7, "overwrites"),
    "cut after its kind": (MAP + "apiVersion: v1\nkind: Secret\n", 7, "overwrites"),
    "cut after its group": (MAP + "apiVersion: apps/v1\n", 7, "overwrites"),
    "cut after its separator": (MAP + "---\napiVersion:", 8, "no apiVersion or kind"),
    "separator in a comment": (MAP + "# ---\n" + SERVICE, 8, "overwrites"),
    "separator without its newline": (MAP + "---" + SERVICE, 8, "overwrites"),
    "separator in a block": (MAP + "  text: |\n    a\n    ---\n" + SERVICE, 10, "overwrites"),
    "indented separator": (MAP + "    ---\n" + SERVICE, 8, "overwrites"),
    "short separator": (MAP + "--\n" + SERVICE, 8, "write the separator"),
    "long separator": (MAP + "----\n" + SERVICE, 8, "write the separator"),
    "dash from a word processor": (MAP + "\u2014\n" + SERVICE, 8, "write the separator"),
    "stray separator": (MAP.replace("data:\n  key", "---\ndata:\n  key"), 6, "remove the '---'"),
    "separator that ends a block": (MAP + "  text: |\n--- \n    a: b\n", 9, "remove the '---'"),
    "indented manifest": (SERVICE + indented(MAP), 7, "indented"),
    "deeply indented manifest": (SERVICE + "  ports:\n  - port: 1\n" + indented(MAP, 4), 9, "indented"),
    "two Lists": (LIST + item(MAP) + LIST + item(SERVICE), 10, "overwrites"),
    "a List and a manifest": (LIST + item(MAP) + SERVICE, 10, "overwrites"),
    "item without its dash": (LIST + item(MAP) + indented(SERVICE), 10, "start each item"),
    "JSON": (json.dumps(o.config_map("a"))[:-1] + "," + json.dumps(o.service("b"))[1:], 1, "close the first"),
    "conflict in a string": (MAP + '  b: "\n<<<<<<< HEAD\n1\n=======\n2\n>>>>>>> x\n"', 8, "merge conflict"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_input_that_would_lose_an_object_is_an_error_with_its_line(name):
    text, line, words = LOSSES[name]
    with pytest.raises(InputError, match=words) as caught:
        names(text)
    assert caught.value.line == line and "hunter2" not in str(caught.value)


HARMLESS = {
    "a label": MAP.replace("name: a", "name: a\n  labels: {app: a, app: b}"),
    "a name within the metadata": MAP.replace("name: a", "name: b\n  name: a"),
    "data": MAP + "data: {other: b}\n",
    "the same kind": MAP + "kind: ConfigMap\n",
    "another version": "apiVersion: v1beta1\n" + MAP,
    "metadata of the same object": MAP + "metadata: {name: a, labels: {a: b}}\n",
    "metadata without a name": "metadata: {labels: {a: b}}\n" + MAP,
    "an override of a merge": "<<: {kind: Secret, metadata: {name: b}}\n" + MAP,
    "a reference": SERVICE + "  ref: {kind: A, kind: B, metadata: {name: a}, metadata: {name: b}}\n",
    "manifests in a string": MAP + "  text: |\n" + indented(f"{MAP}---\n{SERVICE}", 4),
    "an embedded manifest": SERVICE + "  templates:\n" + indented(item(MAP)),
    "an empty document": MAP + "---\n{}\n---\n[]\n---\n",
}


@pytest.mark.parametrize("name", HARMLESS)
def test_repeated_keys_that_lose_no_object_stay_legal(name):
    assert names(HARMLESS[name]) == ["a"]


def test_values_may_repeat_a_key_called_kind():
    [document] = read_documents(b"kind: Deployment\nkind: DaemonSet\n", "values.yaml")
    assert document.value == {"kind": "DaemonSet"}


BUILDERS = [o.config_map, o.secret, o.service, o.deployment, o.namespace, o.job, o.ingress, o.pvc]
SEPARATORS = ["---\n", "", "\n", "--\n", "----\n", " ---\n", "    ---\n", "#---\n", "...\n", "---", "- - -\n"]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(st.tuples(*map(st.sampled_from, (BUILDERS, SEPARATORS, [0, 0, 2]))), min_size=2, max_size=4))
def test_however_manifests_are_joined_none_goes_missing_without_an_error(parts):
    text = ""
    for number, (build, separator, spaces) in enumerate(parts):
        text += indented(write_documents([build(f"n{number}")]), spaces if number else 0) + separator
    with contextlib.suppress(InputError):
        assert len(names(text)) == len(parts)
