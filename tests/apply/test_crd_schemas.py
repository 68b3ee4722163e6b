"""Comparing two versions of a CRD."""

from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.data import clone
from reconciler.apply.crd_schemas import differs_in_effect, dropped_stored_versions, has_same_spec, lacking
from tests.support import objects as o

quick = settings(derandomize=True, max_examples=150, deadline=None)

# A field may be named like one of the schema's own keywords.
names = st.sampled_from(["size", "description", "properties", "enum", "items", "required"])
paths = st.sets(st.lists(names, min_size=1, max_size=3).map(tuple), max_size=4)


def with_fields(fields):
    crd = o.crd()
    root = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"] = {"type": "object"}
    for path in fields:
        node = root
        for name in path:
            node = node.setdefault("properties", {}).setdefault(name, {"type": "object"})
    return crd


def closure(fields):
    return {path[:length] for path in fields for length in range(1, len(path) + 1)}


@quick
@given(paths, paths)
def test_a_crd_lacks_exactly_the_fields_that_it_does_not_have(wanted, present):
    one, other = with_fields(wanted), with_fields(present)
    assert bool(lacking(one, other)) == bool(closure(wanted) - closure(present))
    assert has_same_spec(one, other) == (closure(wanted) == closure(present))


@quick
@given(
    st.recursive(
        st.none() | st.integers(0, 1) | names,
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(st.sampled_from(["versions", "name", "served", "enum"]), inner)
        ),
    )
)
def test_a_malformed_spec_is_left_for_the_server_to_refuse(spec):
    wanted, live = {"spec": spec}, o.crd() | {"status": {"storedVersions": ["v1"]}}
    assert not has_same_spec(wanted, live)
    assert lacking(live, wanted)[0] == "version v1" and dropped_stored_versions(wanted, live) == ["v1"]


def test_what_the_server_drops_and_fills_in_is_no_difference():
    wanted = with_fields({("size",)})
    live = clone(wanted)
    wanted["spec"]["preserveUnknownFields"] = False
    live["spec"]["conversion"] = {"strategy": "None"}
    live["spec"]["names"] |= {"singular": "widget", "listKind": "WidgetList"}
    assert has_same_spec(wanted, live)


def test_descriptions_do_not_matter_but_limits_defaults_and_enum_values_do():
    def sized(**keywords):
        crd = with_fields({("size",)})
        crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["size"] |= keywords
        return crd

    assert not differs_in_effect(sized(description="new"), sized(description="old"))
    assert not has_same_spec(sized(description="new"), sized(description="old"))
    assert differs_in_effect(sized(default=False), sized()) and not lacking(sized(minimum=0), sized())
    assert lacking(sized(enum=["s", "m"]), sized(enum=["l", "s"])) == ["value m of size in v1"]
