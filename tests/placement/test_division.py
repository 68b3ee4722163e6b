from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.placement import WeightPreference
from reconciler.placement.division import Unschedulable, divide, needs_room, static_weight, webster
from tests.support.documents import cases, parsed

COUNTS = st.dictionaries(st.sampled_from("abcdef"), st.integers(0, 40), min_size=1)


@cases("replicas.yaml", "cases")
def test_karmadas_cases(case):
    listed = [
        {"targetCluster": {"clusterNames": w["clusters"]}, "weight": w["weight"]}
        for w in case.get("weights", ())
    ]
    rules = parsed(WeightPreference, {"staticWeightList": listed}).static_weight_list
    static = case["strategy"] == "StaticWeight"
    weights = {n: static_weight(rules, n, {}) if static else case["available"][n] for n in case["clusters"]}

    def run():
        options = {"fresh": case.get("fresh", False), "uid": case.get("uid", "")}
        return divide(case["strategy"], case["replicas"], weights, case.get("previous", {}), **options)

    if "error" in case:
        with pytest.raises(Unschedulable):
            run()
    else:
        assert run() == case["expect"]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(0, 200), COUNTS.filter(lambda weights: any(weights.values())))
def test_the_head_start_gives_the_same_as_one_at_a_time(amount, weights):
    given = Counter()
    for _ in range(amount):
        given[min(weights, key=lambda name: (-weights[name] / (2 * given[name] + 1), given[name], name))] += 1
    assert webster(amount, weights) == given


def test_a_huge_count_is_divided_at_once():
    assert webster(3 * 10**12, {"a": 1, "b": 2}) == {"a": 10**12, "b": 2 * 10**12}


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(["DynamicWeight", "Aggregated"]), st.integers(1, 100), COUNTS, COUNTS)
def test_a_division_is_whole_fits_and_is_stable(strategy, total, room, previous):
    try:
        counts = divide(strategy, total, room, previous)
    except Unschedulable:
        assert total > sum(room[name] + previous.get(name, 0) for name in room)
        return
    assert sum(counts.values()) == total
    assert all(count <= room[name] + previous.get(name, 0) for name, count in counts.items())
    assert not needs_room(strategy, total, room, counts)
    assert divide(strategy, total, dict.fromkeys(room, 0), counts) == counts
