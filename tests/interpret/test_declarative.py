"""Users' Interpreter documents."""

import re
from pathlib import Path

import pytest

from reconciler.api.errors import InputErrors
from reconciler.interpret.interpreters import Interpreters
from reconciler.interpret.operations import InterpreterError
from tests.interpret.documents import condition, customization, having, interpreter, kiln, load, thing

HEAD = """\
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: kiln}
spec:
  target: {apiVersion: pottery.example/v1, kind: Kiln}
"""


def test_the_example_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "interpreters.md").read_text()
    rules = Interpreters(load(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1]))
    spec = {"burners": 4, "recipe": {"name": "raku"}, "shelf": "top"}
    assert rules.health(kiln(spec)).status == "Progressing"
    assert rules.health(kiln(spec, {"degrees": 20})) == ("Progressing", "at 20 degrees")
    assert rules.health(kiln(spec, {"degrees": 950})).status == "Healthy"
    assert (
        rules.health(kiln(spec, {"degrees": 950, "observedGeneration": 1}, generation=2)).status
        == "Progressing"
    )
    assert rules.health(kiln(spec, having(condition("Cracked", message="the lid")))) == (
        "Degraded",
        "the lid",
    )
    assert rules.replicas(rules.revise(kiln(spec), 7)).replicas == 7
    assert rules.retains(kiln(spec))
    assert rules.retain(kiln(spec), kiln({"shelf": "low", "burners": 1}))["spec"] == spec | {"shelf": "low"}
    assert [each["name"] for each in rules.dependencies(kiln(spec))] == ["raku"]
    status = rules.status(kiln(spec, {"replicas": 2, "readyReplicas": 1, "noise": 1}))
    assert status == {"replicas": 2, "readyReplicas": 1}
    assert rules.summarise(kiln(spec), [{"status": status}] * 2) == "2/4 ready"
    assert not rules.blocks("pottery.example/v1", "Kiln")


def test_a_users_rule_replaces_one_operation_and_its_failure_does_not_fall_through(using):
    rules = using(
        interpreter("Deployment", "apps/v1", health=[{"status": "Healthy", "when": "self.spec.size > 1"}])
    )
    assert rules.health(thing("apps/v1", "Deployment", {"size": 2})).status == "Healthy"
    assert rules.replicas(thing("apps/v1", "Deployment", {"replicas": 4})).replicas == 4
    failed = rules.health(thing("apps/v1", "Deployment", {"size": "large"}))
    assert failed.status == "Unknown"
    assert "overload" in failed.message


def test_the_closest_target_wins_and_dependencies_unite(using):
    def rule(kind, api_version, word):
        secret = {"references": [{"kind": "Secret", "name": f"'{word}'"}]}
        return interpreter(
            kind, api_version, health=[{"status": "Healthy", "message": word}], dependencies=secret
        )

    rules = using(rule("*", "*.example/*", "any"), rule("Kiln", "pottery.example/v1", "exact"))
    assert rules.health(kiln()).message == "exact"
    assert rules.health(thing("pottery.example/v2", "Kiln")).message == "any"
    assert not rules.has("v1", "Kiln", "health")
    assert [each["name"] for each in rules.dependencies(kiln())] == ["any", "exact"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "  health:\n  - status: Healthy\n    when: self.a ==",
            r":8: spec.health.0.when should be CEL \(Syntax",
        ),
        ("  health:\n  - status: Fine", r":7: spec.health.0.status should be 'Healthy'"),
        ("  health:\n  - {status: Healthy, condtion: Ready}", r":7: .* rename it to 'condition'"),
        ("  health:\n  - {status: Healthy, message: '{a b}'}", r":7: .* only field paths"),
        ("  revise: spec.groups[*]", r":6: spec.revise should end in the name of a field"),
        ("  retain: [{path: spec..a}]", r":6: .* should be a field path"),
        ("  status:\n    fields:\n      ready: total", r":8: .* one of sum, "),
        ("  colour: blue", r":6: unknown key 'colour'"),
    ],
)
def test_a_mistake_is_reported_with_its_line(body, message):
    with pytest.raises(InputErrors, match=f"^interpreters.yaml{message}"):
        Interpreters(load(HEAD + body))


def test_two_rules_for_one_operation_are_refused(using):
    script = customization(healthInterpretation="function InterpretHealth() return true end")
    with pytest.raises(
        InputErrors, match=r"Kiln already has a health rule, at interpreters.yaml:\d+; keep one"
    ):
        using(interpreter(health=[]), script)


def test_messages_never_quote_a_secret(using):
    leaks = "function Retain(desired) error(desired.data.key) end"
    health = [{"status": "Degraded", "message": "{data.key}"}]
    rules = using(customization("Secret", "v1", retention=leaks), interpreter("Secret", "v1", health=health))
    secret = thing("v1", "Secret") | {"data": {"key": "aHVudGVyMg=="}}
    with pytest.raises(InterpreterError, match="withheld") as failure:
        rules.retain(secret, secret)
    assert failure.value.__context__ is None
    assert "aHVudGVyMg" not in str(failure.value) + rules.health(secret).message
