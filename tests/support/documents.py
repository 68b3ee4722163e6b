"""Configuration documents, and the cases that tables of tests are read from."""

from pathlib import Path

import pytest
import yaml

from reconciler.api.schema import parse
from reconciler.api.yaml_reader import Document


def document(kind, name, workspace=None, *, labels=None, annotations=None, **spec):
    metadata = {"name": name, "namespace": workspace, "labels": labels, "annotations": annotations}
    metadata = {key: value for key, value in metadata.items() if value}
    return {"apiVersion": "reconciler.gitops/v1", "kind": kind, "metadata": metadata} | (
        {"spec": spec} if spec else {}
    )


def parsed(model, value):
    return parse(model, Document(value, "test.yaml", 1), [])


def resource(model, *arguments, **spec):
    return parsed(model, document(model.__name__, *arguments, **spec))


def by_ref(*resources):
    return {each.ref: each for each in resources}


def cases(file, section):
    listed = yaml.safe_load((Path(__file__).parent.parent / "cases" / file).read_text())[section]
    return pytest.mark.parametrize("case", listed, ids=lambda case: case.get("name") or case["id"])
