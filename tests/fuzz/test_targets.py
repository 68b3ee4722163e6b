"""Keeps the fuzzing targets working without atheris, on their seeds and on random edits of them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz import targets


@pytest.mark.parametrize("target", [targets.load(name) for name in targets.NAMES], ids=targets.NAMES)
@settings(derandomize=True, max_examples=200, deadline=None)
@given(data=st.data())
def test_a_target_accepts_its_seeds_and_survives_edits_of_them(target, data):
    seed = data.draw(st.sampled_from(list(target.seeds())))
    target.run(seed)
    start = data.draw(st.integers(0, len(seed)))
    end = data.draw(st.integers(start, start + 4))
    target.run(seed[:start] + data.draw(st.binary(max_size=4)) + seed[end:])
