"""Quantities, field paths and empty tables."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.interpret import quantities
from reconciler.interpret.expressions import field_path
from reconciler.interpret.results import restore_empties

quick = settings(derandomize=True, max_examples=100, deadline=None)
amounts = st.builds(
    "{}{}".format,
    st.decimals(-(10**6), 10**6, places=3),
    st.sampled_from(["", "n", "m", "k", "G", "E", "Ki", "Gi", "Ei", "e3", "E-2"]),
)
keys = st.sampled_from("abc")
values = st.recursive(st.integers(0, 2), lambda inner: st.dictionaries(keys, inner, max_size=3), max_leaves=8)


@pytest.mark.parametrize(
    ("terms", "total"),
    [
        (["1Gi", "256Mi"], "1280Mi"),
        (["750m", "250m"], "1"),
        ([], "0"),
        (["0", "1.5Gi"], "1536Mi"),
        (["1G", "1Ki"], "1000001024"),
        (["0.1Ki"], "102400m"),
        (["12e2", "800"], "2e3"),
        (["0.1n"], "1n"),
    ],
)
def test_sums_are_canonical(terms, total):
    assert quantities.add(terms) == total


@pytest.mark.parametrize("text", ["", "Mi", "1 Gi", "1gi", "1e", "1e99999", "--1", "nan", True, None])
def test_a_malformed_quantity_is_refused(text):
    with pytest.raises(ValueError, match="malformed"):
        quantities.parse(text)


@quick
@given(amounts, amounts)
def test_sums_are_exact(left, right):
    total = quantities.parse(quantities.add([left, right]))
    assert total.value == quantities.parse(left).value + quantities.parse(right).value


@pytest.mark.parametrize(
    ("path", "found"),
    [
        ("a.b[*].v", [1, 2]),
        ("self.a.b[1].v", [2]),
        ("a.b[name=x].v", [1]),
        ("a.b[name='y'].v", [2]),
        ("a['c.d/e']", [0]),
        ("[*].b[9]", None),
        ("a[*][0].name", ["x"]),
        ("a.b.v", []),
        ("a.b + 1", None),
        ("size(a)", None),
    ],
)
def test_paths(path, found):
    root = {"a": {"b": [{"name": "x", "v": 1}, {"name": "y", "v": 2}, {"v": None}], "c.d/e": 0}}
    parsed = field_path(path)
    assert (parsed and parsed.find(root)) == found


@quick
@given(st.lists(keys, min_size=1, max_size=4), values)
def test_what_is_put_is_found(steps, value):
    path, root = field_path(".".join(steps)), {}
    path.put(root, value)
    assert path.find(root) == [value]


@quick
@given(values)
def test_an_object_is_its_own_reference(value):
    assert restore_empties(value, value) == value


def test_an_empty_table_takes_the_form_of_a_reference_or_goes():
    result = {"volumes": [{"emptyDir": {}, "items": {}, "new": {}}], "parent": {"gone": {}}}
    references = {"volumes": [{"name": "a"}, {"emptyDir": {}}]}, {"volumes": [{"items": [], "emptyDir": []}]}
    assert restore_empties(result, *references) == {"volumes": [{"emptyDir": {}, "items": []}], "parent": {}}
