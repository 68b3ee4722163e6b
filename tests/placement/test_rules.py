from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.config import Cluster, Configuration, Deployer, GitRepo
from reconciler.api.errors import InputErrors, ReconcilerError
from reconciler.api.placement import PlacementRuleSpec
from reconciler.placement.advisors import by_capacity, by_expression
from reconciler.placement.bindings import Assignment, Binding, Candidate, succeeding
from reconciler.placement.capacity import Capacity, Node
from reconciler.placement.deployers import inventory
from reconciler.placement.rules import decide, eligible, offered, unfit
from tests.support.documents import by_ref, cases, document, parsed, resource


def binding(name):
    return Binding(("default", name))


def bindings(names):
    return frozenset(map(binding, names))


def candidates(**labels):
    return [Candidate(binding(name), name, "default", own) for name, own in labels.items()]


def rule(**spec):
    return parsed(PlacementRuleSpec, spec)


def names(found):
    return sorted(each.deployer.partition("/")[2] or each.cluster[1] for each in found)


@cases("placement.yaml", "placementRule")
def test_the_hybrid_models_cases(case):
    given = case["input"]
    external = given.get("external", {})
    http = {"use": "http", "rules": {"url": "https://advisor.example"}}
    advisors = [
        each | http if each["name"] in external else each for each in given["spec"].get("advisors", ())
    ]
    spec = rule(**given["spec"] | {"advisors": advisors})
    clusters = [resource(Cluster, name, labels=labels) for name, labels in given["clusters"].items()]
    upstream = {"apiVersion": "core.hybridapp.io/v1alpha1"}
    deployers = [
        parsed(Deployer, document("Deployer", d["name"], d["namespace"], type=d["type"]) | upstream)
        for d in given.get("deployers", ())
    ]
    clusters += [resource(Cluster, name) for name in {deployer.workspace for deployer in deployers}]
    config = Configuration(clusters=by_ref(*clusters), deployers=by_ref(*deployers))
    advice = {
        a: {binding(n): 100 if s is None else s for n, s in scores.items()} for a, scores in external.items()
    }
    incumbents, repo = bindings(given.get("previous", ())), resource(GitRepo, "repo", repo="/repo")

    found, _ = offered(spec, map(Binding, config.clusters), config, inventory(config), repo, trusted=True)
    fit, reasons = eligible(spec, found, config, incumbents, lambda *_: False)
    result = decide(spec, fit, incumbents, advice)

    assert names(result.decisions) == case["expect"]["decisions"]
    assert names(result.eliminators) == case["expect"]["eliminators"]
    assert {*result.decisions, *result.reasons, *reasons} == {candidate.binding for candidate in found}


@pytest.mark.parametrize("type", ["priority", "predicate"])
def test_spread_takes_turns_among_the_values_of_a_label(type):
    fleet = candidates(
        a={"zone": "x"}, b={"zone": "x"}, c={"zone": "x"}, d={"zone": "y"}, e={"zone": "z"}, f={}
    )
    spec = rule(replicas=3, advisors=[{"name": "spread", "type": type, "rules": {"label": "zone"}}])
    assert names(decide(spec, fleet, set(), {}).decisions) == ["a", "d", "e"]
    assert names(decide(spec, fleet, bindings("c"), {}).decisions) == ["c", "d", "e"]


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from("abcdefg"), st.sampled_from("xyz")), st.integers(0, 8), st.randoms())
def test_a_decision_ignores_order_and_is_stable(zones, replicas, random):
    spec = rule(
        replicas=replicas, advisors=[{"name": "alphabet"}, {"name": "spread", "rules": {"label": "zone"}}]
    )
    fleet = candidates(**{name: {"zone": zone} for name, zone in zones.items()})
    result = decide(spec, fleet, set(), {})
    first = set(result.decisions)
    random.shuffle(fleet)
    assert (len(first), result.shortfall) == (min(replicas, len(fleet)), max(0, replicas - len(fleet)))
    assert (
        set(decide(spec, fleet, set(), {}).decisions)
        == first
        == set(decide(spec, fleet, first, {}).decisions)
    )


def test_cel_filters_or_scores_and_a_failure_is_no_refusal():
    fleet = candidates(a={"cost": "30"}, b={"cost": "80"})

    def ask(expression):
        return by_expression(
            rule(advisors=[{"name": "cel", "rules": {"expression": expression}}]).advisors[0], fleet
        )

    assert ask("self.metadata.name == 'b'") == {binding("b"): 100}
    assert ask("100 - int(self.metadata.labels.cost)") == {binding("a"): 70, binding("b"): 20}
    for broken in ("self.metadata.labels.absent == 'x'", "101", "'text'"):
        with pytest.raises(ReconcilerError, match="on a"):
            ask(broken)


def test_capacity_spares_incumbents_and_counts_room_node_by_node():
    def capacity(*cores, taints=()):
        return Capacity([Node({}, list(taints), {"cpu": Fraction(n), "pods": Fraction(9)}) for n in cores])

    [advisor] = rule(advisors=[{"name": "capacity", "rules": {"minimum": {"cpu": 2}}}]).advisors
    known = {binding(name).cluster: capacity(n) for name, n in {"a": 8, "b": 2, "c": 1, "d": 0}.items()}
    fleet = candidates(**{name: {} for name in "abcdef"})
    assert by_capacity(advisor, fleet, bindings("de"), known) == {
        binding("a"): 100,
        binding("b"): 25,
        binding("d"): 0,
        binding("e"): 100,
    }

    needs, gpu = {"resourceRequest": {"cpu": "2"}}, [{"key": "gpu", "effect": "NoSchedule"}]
    assert capacity(3, 3).room(needs) == 2
    assert capacity(3).room(None) == 9
    assert capacity(4, taints=gpu).room(needs) == 0
    assert capacity(4, taints=gpu).room(needs | {"nodeClaim": {"tolerations": [{"operator": "Exists"}]}}) == 2
    assert capacity(4).room(needs | {"nodeClaim": {"nodeSelector": {"disk": "ssd"}}}) == 0


@pytest.mark.parametrize(
    "spec",
    [
        {"replicas": -1},
        {"targetLabel": {}},
        {"advisors": [{"name": "Alphabet"}]},
        {"advisors": [{"name": "veto"}]},
        {"advisors": [{"name": "veto", "rules": {"resources": [{"nam": "a"}]}}]},
        {"advisors": [{"name": "alphabet", "type": "filter"}]},
        {"advisors": [{"name": "alphabet"}, {"name": "alphabet"}]},
        {"advisors": [{"name": "capacity", "rules": {"label": "zone"}}]},
        {"tolerations": [{}]},
    ],
)
def test_a_rule_that_would_stall_or_allow_too_much_is_refused(spec):
    with pytest.raises(InputErrors):
        rule(**spec)


@pytest.mark.parametrize(
    ("chosen", "leaving", "now", "offline", "replaced", "expected"),
    [
        ("a", "", "b", "", False, "a"),
        ("ab", "", "a", "", False, ""),
        ("ab", "", "a", "b", False, "b"),
        ("b", "a", "b", "", False, "a"),
        ("b", "a", "b", "", True, ""),
        ("b", "a", "b", "a", True, "a"),
        ("b", "a", "c", "", True, "ab"),
        ("b", "a", "a", "", False, "b"),
    ],
)
def test_an_old_copy_outlasts_its_successors_arrival(chosen, leaving, now, offline, replaced, expected):
    last = Assignment(chosen=bindings(chosen), leaving=bindings(leaving))
    gone = {each.cluster for each in bindings(offline)}
    new = succeeding(last, Assignment(chosen=bindings(now)), offline=gone, replaced=replaced)
    assert new.leaving == bindings(expected)
    assert Assignment.restored(new.stored()) == new


def test_a_cluster_may_be_named_with_its_own_name_as_namespace_as_upstream_does():
    named = [{"name": "a", "namespace": "a"}, {"namespace": "b"}, {"name": "c", "namespace": "a"}]
    pool = candidates(a={}, b={}, c={})

    vetoing = rule(advisors=[{"name": "veto", "rules": {"resources": named}}])
    assert names(decide(vetoing, pool, set(), {}).decisions) == ["c"]
    assert [each.name for each in pool if not unfit(rule(targets=named), each)] == ["a", "b"]
