import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.config import Cluster
from reconciler.api.errors import UsageError
from reconciler.sharding.options import ReplicaOptions


def shard_of(name, shards, **labels):
    options = ReplicaOptions(home="home", shards=shards, shard="0", shard_label="shard")
    return options.shard_of(Cluster.model_validate({"metadata": {"name": name, "labels": labels}}))


@settings(derandomize=True)
@given(st.from_regex(r"[a-z]{1,20}", fullmatch=True), st.integers(1, 40))
def test_a_further_shard_only_takes(name, shards):
    assert shard_of(name, shards + 1) in (shard_of(name, shards), shards)


def test_shares_are_even_and_a_label_pins_or_groups():
    counts = Counter(shard_of(f"cluster-{n}", 4) for n in range(2000))
    assert all(430 < counts[shard] < 570 for shard in range(4))
    assert {shard_of(f"cluster-{n}", 4, shard="2") for n in range(20)} == {2}
    for value in ("europe", "7"):
        assert len({shard_of(f"cluster-{n}", 4, shard=value) for n in range(20)}) == 1


def test_a_pod_takes_its_ordinal_modulo_the_shards():
    assert [ReplicaOptions(home="home", shards=3, shard=f"my-2-pod-{n}").index for n in range(5)] == [
        0,
        1,
        2,
        0,
        1,
    ]
    assert ReplicaOptions(home="home", shard="web-6d4b75cb6d-x2x7k").index == 0


@settings(derandomize=True)
@given(
    st.sets(st.tuples(st.text("aA.-_é", min_size=1), st.text("aA.-_é", min_size=1, max_size=300)), min_size=2)
)
def test_every_cluster_has_a_valid_name_of_its_own(clusters):
    names = {ReplicaOptions().name("summary", cluster) for cluster in clusters}
    label = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
    assert len(names) == len(clusters)
    assert all(re.fullmatch(rf"{label}(\.{label})*", name) and len(name) <= 253 for name in names)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"shards": 2, "shard": "0"}, "pass --home"),
        ({"home": "home", "shards": 2}, "needs --shard"),
        ({"home": "home", "shards": 2, "shard": "2"}, "count from 0"),
        ({"home": "home", "shards": 0}, "at least 1"),
        ({"home": "home", "shards": 2, "shard": "0", "pull": "edge"}, "leave out --shards"),
        ({"home": "../other"}, "--home should be"),
        ({"home": "home", "instance": "a,b"}, "--instance should be"),
    ],
)
def test_bad_options_are_refused(options, remedy):
    with pytest.raises(UsageError, match=remedy):
        ReplicaOptions(**options)
