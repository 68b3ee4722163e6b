from hypothesis import given
from hypothesis import strategies as st

from reconciler.api.data import changed_keys

MAPS = st.dictionaries(st.sampled_from("abcd"), st.sampled_from([None, True, "x"]))


@given(MAPS, MAPS)
def test_changed_keys_are_those_that_were_added_replaced_or_removed(old, new):
    expected = {key for key, _ in old.items() ^ new.items()}
    assert sorted(changed_keys(old, new)) == sorted(expected)
