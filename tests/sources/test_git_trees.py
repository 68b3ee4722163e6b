"""A tree that is parsed in blocks gives what dulwich gives for the whole."""

from dulwich.objects import parse_tree
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.sources.git.store import children

EDITS = st.lists(st.tuples(st.integers(0, 400), st.none() | st.binary(min_size=20, max_size=20)), max_size=5)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(EDITS)
def test_each_version_of_a_wide_tree_has_its_own_entries(edits):
    entries = {number: number.to_bytes(20) for number in range(300)}
    for number, id in edits:
        entries[number] = id
        data = b"".join(b"40000 app-%03d\0%b" % pair for pair in sorted(entries.items()) if pair[1])
        assert children("tree", data) == [id.decode() for _, _, id in parse_tree(data, 20)]
