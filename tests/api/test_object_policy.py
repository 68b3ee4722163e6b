"""Annotations, overrides and masked diffs."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.annotations import (
    PREFIX,
    AnnotationError,
    asks_to_be_kept,
    assign,
    parse_overrides,
    read_policy,
)
from reconciler.api.diff import unified
from tests.support import objects as o
from tests.support.slips import all_hidden

quick = settings(derandomize=True, max_examples=150, deadline=None)


def policy(annotations):
    return read_policy({"annotations": annotations})


def test_ours_wins_over_enos_and_others_except_that_keeping_always_wins():
    groups = {"argocd.argoproj.io/sync-wave": "1", "eno.azure.io/readiness-group": "2"}
    assert policy(groups).readiness_group == 2
    assert policy({PREFIX + "readiness-group": "3"} | groups).readiness_group == 3
    assert policy({"helm.sh/resource-policy": "Keep", PREFIX + "deletion-strategy": "foreground"}).keep


def test_argos_replace_option_does_not_strip_other_peoples_fields():
    assert not policy({"argocd.argoproj.io/sync-options": "Replace=true"}).replace


def test_an_override_may_not_set_an_annotation_that_would_have_no_effect():
    entry = {"path": "self.metadata.annotations['eno.azure.io/replace']", "value": "true"}
    with pytest.raises(AnnotationError, match="may not set"):
        policy({PREFIX + "overrides": json.dumps([entry])})


@quick
@given(
    st.sampled_from(["reconcile-interval", "readiness-group", "overrides", "replace", "fail-open", "other"]),
    st.text('0123456789-+.shm[]{}":, tfnaN²', max_size=12),
)
def test_any_text_is_read_or_refused_and_what_is_refused_is_kept(name, text):
    metadata, read = {"annotations": {PREFIX + name: text}}, None
    with contextlib.suppress(AnnotationError):
        read = read_policy(metadata)
    assert asks_to_be_kept(metadata) == (read is None)


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("self.list[name='b'].n", 1, {"list": [{"name": "a"}, {"name": "b", "n": 1}]}),
        ("self.list[*].name", None, {"list": [{}, {}]}),
        ("self.list[7].n", 1, {}),
        ("self.map['a.b/c'].d", 1, {"map": {"a.b/c": {"d": 1}}}),
        ("self.map.absent", None, {}),
    ],
)
def test_override_paths(path, value, expected):
    original = {"list": [{"name": "a"}, {"name": "b"}]}
    obj = json.loads(json.dumps(original))
    assign(obj, parse_overrides(json.dumps([{"path": path}]))[0].path, value)
    assert obj == original | expected


secrets = st.recursive(
    st.integers(0, 3).map("marker-{}".format),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


@quick
@given(secrets, secrets)
def test_a_masked_diff_shows_every_change_and_no_value(old, new):
    before, after = (o.manifest("v1", "Secret", "s", data=data) for data in (old, new))
    lines = unified(before, after, all_hidden())
    assert bool(lines) == (old != new)
    assert "marker" not in "".join(lines)
