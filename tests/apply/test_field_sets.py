"""Field sets, pointers and JSON Patches."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.data import clone
from reconciler.api.kinds import Key
from reconciler.apply import body, ownership, patches
from reconciler.apply.body import make_applicable
from reconciler.apply.objects import Refused
from reconciler.kube import fields
from tests.support import objects as o

quick = settings(derandomize=True, max_examples=100, deadline=None)
names = st.sampled_from("abc")
field_sets = st.recursive(st.just({}), lambda below: st.dictionaries(names.map("f:{}".format), below))
values = st.recursive(
    st.integers(0, 3), lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner), max_leaves=8
)
objects = st.dictionaries(names, values).map(lambda content: content | {"metadata": {"name": "x"}})
paths = st.lists(st.sampled_from(["a", "b", "0", "7", "-", "metadata"]), min_size=1, max_size=3).map(
    lambda steps: "/" + "/".join(steps)
)


def owning(field_set, **content):
    return content | {
        "metadata": {"managedFields": [{"manager": "us", "operation": "Apply", "fieldsV1": field_set}]}
    }


@quick
@given(field_sets, field_sets)
def test_a_difference_has_nothing_left_to_take_and_adds_nothing(first, second):
    rest = fields.difference(first, second)
    assert fields.difference(rest, second) == rest
    assert fields.union([first, rest]) == first
    assert fields.difference(first, first) == {}


@quick
@given(field_sets, field_sets)
def test_taking_an_intersection_leaves_nothing_shared(first, second):
    shared = fields.intersection(first, second)
    assert shared == fields.intersection(second, first)
    assert fields.intersection(first, first) == first
    assert fields.intersection(fields.difference(first, shared), second) == {}


def test_owning_an_empty_map_shares_none_of_its_keys():
    theirs = {"f:data": {".": {}, "f:x": {}}}
    shared = fields.intersection(theirs, {"f:data": {}})
    assert fields.difference(theirs, shared) == {"f:data": {"f:x": {}}}


def test_a_manifest_has_a_list_item_whose_key_it_leaves_to_a_default():
    port = 'k:{"port":80,"protocol":"TCP"}'
    owned = {"f:ports": {port: {".": {}, "f:name": {}, "f:port": {}}}, "f:type": {}}
    unnamed = {"f:ports": {port: {".": {}, "f:port": {}}}}
    assert fields.present_in(owned, {"ports": [{"port": 80}]}) == unnamed
    named = {"ports": [{"port": 80, "name": "a"}]}
    assert fields.where_equal(owned, {"ports": [{"port": 80}]}, named) == unnamed | {"f:type": {}}


managed_fields = st.lists(
    st.fixed_dictionaries(
        {
            "manager": names,
            "operation": st.just("Update"),
            "apiVersion": st.sampled_from(["g/v1", "g/v2", "g/v3"]),
            "fieldsV1": field_sets,
        },
        optional={"subresource": st.just("status")},
    ),
    max_size=6,
)


@quick
@given(managed_fields)
def test_moving_entries_to_another_version_loses_no_field_and_repeats_no_entry(entries):
    def owned(found, manager):
        return fields.union(fields.of(entry) for entry in found if entry["manager"] == manager)

    moved = ownership.with_version(entries, {"g/v1"}, "g/v3")
    identities = [(entry["manager"], entry.get("subresource"), entry["apiVersion"]) for entry in moved]
    assert len(set(identities)) == len(identities)
    assert "g/v1" not in {entry["apiVersion"] for entry in moved}
    assert all(owned(moved, manager) == owned(entries, manager) for manager in "abc")


def test_owned_values_follow_our_values_and_order_but_not_other_peoples():
    ours = {"f:env": {f'k:{{"name":"{name}"}}': {".": {}, "f:value": {}} for name in "ab"}}
    a, b, theirs = ({"name": name, "value": "1"} for name in "abc")

    def seen(*env, **more):
        return fields.owned_values(owning(ours, env=list(env), **more), "us")

    assert seen(a, b) == seen(theirs, a | {"extra": 1}, b, other=1)
    assert seen(a, b) not in (seen(b, a), seen(a), seen(a | {"value": "2"}, b))


def test_regained_fields_are_named_with_or_without_their_list_keys():
    item = {".": {}, "f:name": {}}
    before = {"f:spec": {"f:env": {'k:{"name":"a"}': item}}}
    env = {'k:{"name":"a"}': item | {"f:value": {}}, 'k:{"name":"b"}': item}
    after = {"f:spec": {"f:env": env, "f:replicas": {}}}
    named = ["spec.env[name=a].value", "spec.env[name=b]", "spec.replicas"]
    assert list(fields.regained(after, before, with_keys=True)) == named
    assert next(fields.regained(after, before, with_keys=False)) == "spec.env[].value"


def test_drop_keeps_what_anyone_still_owns_a_part_of():
    obj = {"data": {"x": 1, "y": 2}, "list": [{"name": "a"}, {"name": "b"}], "unowned": 1}
    released = {"f:data": {"f:x": {}, "f:y": {}}, "f:list": {'k:{"name":"a"}': {}, 'k:{"name":"b"}': {}}}
    fields.drop(obj, released, {"f:data": {"f:x": {}}, "f:list": {'k:{"name":"b"}': {}}})
    assert obj == {"data": {"x": 1}, "list": [{"name": "b"}], "unowned": 1}


def test_drop_removes_a_list_item_of_which_others_own_only_a_field():
    obj = {"list": [{"name": "a", "policy": "Always"}]}
    item = 'k:{"name":"a"}'
    fields.drop(obj, {"f:list": {item: {".": {}, "f:name": {}}}}, {"f:list": {item: {"f:policy": {}}}})
    assert obj == {"list": []}


def test_finalizers_and_a_claims_binding_are_never_inherited():
    staying = {"f:metadata": {"f:finalizers": {'v:"x"': {}}}, "f:spec": {"f:volumeName": {}}}
    going = {"f:spec": {"f:accessModes": {}}}
    former = {"manager": "helm", "fieldsV1": fields.union([staying, going])}
    assert ownership.divide(former, o.pvc("data")) == (going, staying)


@quick
@given(objects, objects, paths)
def test_a_carried_over_pointer_never_adds_a_field_or_touches_the_live_object(desired, live, pointer):
    before, live_before = clone(desired), clone(live)
    body.carry_over(desired, live, [pointer])
    assert live == live_before
    assert body.value_at(before, pointer) is not None or desired == before
    assert body.value_at(body.without_pointers(live, [pointer]), pointer) in (None, {})


operations = st.fixed_dictionaries(
    {
        "op": st.sampled_from(["add", "remove", "replace", "move", "copy", "test"]),
        "path": paths,
        "from": paths,
        "value": values,
    }
)


@quick
@given(objects, st.lists(operations, max_size=4))
def test_any_patch_gives_an_object_and_changes_neither_argument(live, ops):
    before = clone([live, ops])
    assert isinstance(patches.patched(live, ops)["metadata"], dict)
    assert [live, ops] == before


def test_a_patch_that_doubles_its_target_again_and_again_is_refused():
    ops = [{"op": "copy", "from": "/data", "path": f"/data/{n}"} for n in range(60)]
    with pytest.raises(Refused):
        patches.patched(o.config_map("a", key="x" * 1000), ops)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ("A=1 B=2 A=3", "B=2 A=3"),
        ("A=1 A=2 B=$(A)", "A=2 B=$(A)"),
        ("A=1 A=$(A):2", "A=1 A=$(A):2"),
        ("A=1 B=$(A) A=2", "A=1 B=$(A) A=2"),
    ],
)
def test_a_repeated_variable_is_dropped_only_if_nothing_reads_it(env, expected):
    def deployment(text):
        pairs = [dict(zip(("name", "value"), pair.split("="), strict=True)) for pair in text.split()]
        return o.deployment("web", container={"env": pairs})

    body = deployment(env)
    make_applicable(Key.of(body), body)
    assert body == deployment(expected)
