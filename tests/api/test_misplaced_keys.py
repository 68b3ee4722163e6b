"""Keys of `fleet.yaml` that would leave a chart with its defaults if they were passed over."""

import pytest

from reconciler.api.errors import InputErrors
from reconciler.api.fleet import FleetFile
from reconciler.api.schema import parse
from reconciler.api.yaml_reader import read_one


def read(text):
    warnings = []
    parse(FleetFile, read_one(text.encode(), "fleet.yaml"), warnings)
    return warnings


@pytest.mark.parametrize(
    ("text", "line", "remedy"),
    [
        (
            "helm:\n  valuesFrom:\n  - {kind: ConfigMap, name: a, valuesKey: b}",
            3,
            "configMapKeyRef: {name: NAME",
        ),
        ("helm:\n  valuesFrom:\n  - {}", 3, "configMapKeyRef or a secretKeyRef"),
        ("helm:\n  valuesFrom:\n  - secretKeyRef:", 3, "configMapKeyRef or a secretKeyRef"),
        ("helm:\n  valuesFrom:\n  - secretKeyRef:\n    name: a", 4, "write the entry as"),
        ("helm:\n  valuesFrom:\n  - secretKeyRef: {name: ''}", 3, "at least 1 character"),
        ("helm:\n  valuesFrom:\n  - secretKeyRef: {name: a, valuesKey: b}", 3, "use one of key,"),
        (
            "helm:\n  valuesFrom:\n  - secretKeyRef: {name: a}\n    targetPath: b",
            4,
            "put the value at that path",
        ),
        ("helm:\n  valuesObject: {a: b}", 2, "helm.values"),
        ("helm:\n  parameters: [{name: a, value: b}]", 2, "helm.values"),
        ("helm:\n  targetRevision: 1.2.3", 2, "'version'"),
        ("helm:\n  skipCrds: true", 2, "helm.crds"),
        ("helm:\n  crds: CreateReplace", 2, "'Update', 'Create' or 'Skip'"),
        ("helm:\n  chart: a\nvalues: {a: b}", 3, "under `helm:`"),
        ("helm:\n  values:\n  replicas: 3", 3, "indent it"),
        ("targetCustomizations:\n- clusterName: a\n  valuesFiles: [a.yaml]", 3, "under `helm:`"),
    ],
)
def test_it_is_one_error_with_line_and_remedy(text, line, remedy):
    with pytest.raises(InputErrors) as raised:
        read(text)
    [error] = map(str, raised.value.errors)
    assert error.startswith(f"fleet.yaml:{line}: ") and remedy in error


def test_keys_that_change_no_value_stay_warnings():
    text = "helm:\n  wait: true\n  parameters: []\n  valuesFrom:\n  - secretKeyRef: {name: a, optional: true}"
    assert [warning.split(":")[1] for warning in read(text)] == ["2", "5"]
