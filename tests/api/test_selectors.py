import itertools

import pytest
from pydantic import ValidationError

from reconciler.api.selectors import Criteria, Selector
from tests.support import objects

LABELS = {"none": {}, "dev": {"env": "dev"}, "prod": {"env": "prod", "eu": ""}, "blank": {"env": ""}}
EXPRESSIONS = {
    "env in (dev,prod)": {"key": "env", "operator": "In", "values": ["dev", "prod"]},
    "env notin (dev)": {"key": "env", "operator": "NotIn", "values": ["dev"]},
    "env=": {"key": "env", "operator": "In", "values": [""]},
    "eu": {"key": "eu", "operator": "Exists"},
    "!env": {"key": "env", "operator": "DoesNotExist"},
}


def selected(**fields):
    return {name for name, labels in LABELS.items() if Selector.model_validate(fields).matches(labels)}


def test_expressions_select_what_the_api_server_selects(server, namespace):
    for name, labels in LABELS.items():
        server.create(objects.config_map(name, namespace, labels=labels))
    for pair in itertools.combinations_with_replacement(EXPRESSIONS, 2):
        theirs = {c["metadata"]["name"] for c in server.list("ConfigMap", namespace, selector=",".join(pair))}
        assert selected(matchExpressions=[EXPRESSIONS[text] for text in pair]) == theirs, pair


def test_labels_and_expressions_must_all_hold():
    assert selected() == LABELS.keys()
    assert selected(matchLabels={"env": "dev"}) == {"dev"}
    assert selected(matchLabels={"env": "dev"}, matchExpressions=[EXPRESSIONS["eu"]]) == set()


@pytest.mark.parametrize(
    "expression",
    [
        {"key": "env", "operator": "NotIn"},
        {"key": "env", "operator": "Exists", "values": ["a"]},
        {"key": "env", "operator": "Equals", "values": ["a"]},
        {"key": "two words", "operator": "Exists"},
        {"key": "env", "operator": "In", "values": ["a,b"]},
    ],
)
def test_an_expression_that_kubernetes_refuses_is_refused(expression):
    with pytest.raises(ValidationError):
        selected(matchExpressions=[expression])


def test_an_empty_selector_is_a_criterion_and_a_name_is_not():
    assert Criteria(name="a").blank
    assert not Criteria(cluster_selector=Selector()).blank
