"""Builders for the objects and interpreters of these tests."""

import json

from reconciler.api.yaml_reader import read_documents
from reconciler.interpret.interpreters import Interpreters

API = "pottery.example/v1"


def load(text):
    return read_documents(text.encode(), "interpreters.yaml")


def thing(api_version, kind, spec=None, status=None, **metadata):
    obj = {"apiVersion": api_version, "kind": kind, "metadata": {"name": "a", "namespace": "shop"} | metadata}
    return obj | {name: part for name, part in (("spec", spec), ("status", status)) if part is not None}


def kiln(spec=None, status=None, **metadata):
    return thing(API, "Kiln", spec, status, **metadata)


def condition(text, **fields):
    name, _, status = text.partition("=")
    return {"type": name, "status": status or "True"} | fields


def having(*conditions, **status):
    return {
        "conditions": [condition(each) if isinstance(each, str) else each for each in conditions]
    } | status


def interpreter(kind="Kiln", api_version=API, **operations):
    spec = {"target": {"apiVersion": api_version, "kind": kind}} | operations
    return {
        "apiVersion": "reconciler.gitops/v1",
        "kind": "Interpreter",
        "metadata": {"name": "a"},
        "spec": spec,
    }


def customization(kind="Kiln", api_version=API, **scripts):
    customizations = {key: {"luaScript": script} for key, script in scripts.items()}
    return interpreter(kind, api_version, customizations=customizations) | {
        "apiVersion": "config.karmada.io/v1alpha1",
        "kind": "ResourceInterpreterCustomization",
    }


def using(*documents, argo=None):
    scripts = {path: source.encode() for path, source in (argo or {}).items()}
    return Interpreters(load("\n".join(json.dumps(each, indent=1) for each in documents)), scripts)
