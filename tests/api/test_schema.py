import pytest

from reconciler.api.config import Cluster, Secret
from reconciler.api.errors import InputErrors
from reconciler.api.fleet import FleetFile
from reconciler.api.schema import Seconds, Spec, parse
from reconciler.api.yaml_reader import read_one


class Example(Spec):
    count: int = 0
    interval: Seconds = 0


def read(text, model=FleetFile, warnings=None, encoding="utf-8"):
    return parse(model, read_one(text.encode(encoding), "f.yaml"), [] if warnings is None else warnings)


def mistakes(text, model=FleetFile):
    with pytest.raises(InputErrors) as caught:
        read(text, model)
    return str(caught.value).splitlines()


def test_keys_match_in_any_case_but_helm_values_keep_theirs():
    spec = read("DefaultNamespace: shop\nHELM: {releasename: a, values: {MixedCase: null}}")
    assert (spec.default_namespace, spec.helm.release_name) == ("shop", "a")
    assert spec.helm.values == {"MixedCase": None}


def test_an_empty_file_or_key_gives_the_defaults():
    assert read("") == read("helm:\ntargets:\n") == FleetFile()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_that_looks_like_a_number_or_boolean_stays_as_typed(encoding):
    spec = read("helm:\r\n  version: 1.10\r\nlabels: {country: no, zip: 0123}\r\n", encoding=encoding)
    assert (spec.helm.version, spec.labels) == ("1.10", {"country": "no", "zip": "0123"})


def test_every_mistake_is_reported_with_its_line():
    assert mistakes("defaultNamspace: a\nhelm: text\nyaml:\n  overlays: one\n") == [
        "f.yaml:1: unknown key 'defaultNamspace'; rename it to 'defaultNamespace'",
        "f.yaml:4: yaml.overlays should be a list; start each item with '- '",
        "f.yaml:2: helm should be a map of keys; check its indentation",
    ]


def test_an_unknown_key_warns_but_inside_a_target_it_is_an_error():
    warnings = []
    read("zebra: 1", warnings=warnings)
    assert warnings == ["f.yaml:1: unknown key 'zebra' has no effect; remove it"]
    (error,) = mistakes("targets:\n- clusterName: a\n  helm: {zebra: 1}")
    assert error.startswith("f.yaml:3: unknown key 'zebra'; use one of")


def test_a_key_in_two_spellings_is_an_error():
    assert "namespace is set twice" in mistakes("namespace: a\nNamespace: b")[0]


def test_values_are_not_coerced():
    assert read("interval: 1m30s", Example).interval == 90
    count, interval = mistakes("count: '3'\ninterval: 30", Example)
    assert "count should be a valid integer" in count
    assert "interval should be a duration with a unit" in interval


def test_a_missing_key_is_named():
    assert mistakes("metadata:\n  labels: {}", Cluster) == ["f.yaml:1: metadata.name is missing; add it"]


@pytest.mark.parametrize(
    "slip",
    [
        "data: {password: hunter2!}",
        "stringData: hunter2",
        "stringData: {password: [hunter2]}",
        "stringData: {password:hunter2}",
        "stringData: {password=hunter2}",
    ],
)
def test_a_mistake_in_a_secret_does_not_quote_it(slip):
    (error,) = mistakes(f"metadata: {{name: a}}\n{slip}", Secret)
    assert error.startswith("f.yaml:2: ")
    assert "hunter2" not in error
