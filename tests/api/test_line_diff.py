"""A diff of long texts is true, and as short as the change."""

import difflib
import random

import pytest

from reconciler.api.line_diff import unified_lines


def edited(seed, length, kinds):
    chance = random.Random(seed)
    old = [str(chance.randrange(kinds)) for _ in range(length)]
    new = list(old)
    for _ in range(chance.randrange(12)):
        at = chance.randrange(len(new) + 1)
        new[at : at + chance.randrange(5)] = [
            str(chance.randrange(kinds)) for _ in range(chance.randrange(5))
        ]
    return old, new


@pytest.mark.parametrize("kinds", [2, 40, 10**6])
def test_both_texts_can_be_read_from_a_diff(kinds):
    for seed in range(10):
        old, new = edited(seed, 1500, kinds)
        lines = list(unified_lines(old, new, context=10**6))[1:] or [" " + line for line in old]
        assert [line[1:] for line in lines if line[0] != "+"] == old
        assert [line[1:] for line in lines if line[0] != "-"] == new


def test_short_texts_get_the_diff_of_the_standard_library():
    for seed in range(100):
        old, new = edited(seed, seed, 20)
        assert list(unified_lines(old, new)) == list(difflib.unified_diff(old, new, lineterm=""))[2:]


def test_a_schema_whose_every_description_changes_shows_just_those():
    old, new = (
        [line for n in range(10_000) for line in (f"field{n}:", f"description: {word} {n}", "type: string")]
        for word in ("old", "new")
    )
    assert sum(line[0] in "+-" for line in unified_lines(old, new)) == 20_000
