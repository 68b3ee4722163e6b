"""Makes a unified diff of two texts, in time that grows with their length rather than with its square."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import Match, SequenceMatcher
from itertools import pairwise

_PIECE_LINES = 400  # difflib is quadratic, so it is given no more than this at once.


def unified_lines(old: Sequence[str], new: Sequence[str], context: int = 3) -> Iterator[str]:
    """Yields the hunks as `difflib.unified_diff` does, without its two lines of file names."""
    for hunk in _Matcher(old, new).get_grouped_opcodes(context):
        yield f"@@ -{_range(hunk[0][1], hunk[-1][2])} +{_range(hunk[0][3], hunk[-1][4])} @@"
        for tag, old_start, old_end, new_start, new_end in hunk:
            sign = " " if tag == "equal" else "-"
            yield from (sign + line for line in old[old_start:old_end])
            if tag != "equal":
                yield from ("+" + line for line in new[new_start:new_end])


def _range(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"


class _Matcher(SequenceMatcher[str]):
    """Matches long texts piece by piece, and leaves the grouping into hunks to difflib."""

    def __init__(self, old: Sequence[str], new: Sequence[str]) -> None:
        super().__init__(None, old, new)
        self._old = old
        self._new = new

    def get_matching_blocks(self) -> list[Match]:
        blocks: list[Match] = []
        for block in _matches(self._old, self._new, 0, 0, depth=4):
            last = blocks[-1] if blocks else None
            if last and (last.a + last.size, last.b + last.size) == (block.a, block.b):
                blocks[-1] = last._replace(size=last.size + block.size)
            elif block.size:
                blocks.append(block)
        return [*blocks, Match(len(self._old), len(self._new), 0)]


def _matches(old: Sequence[str], new: Sequence[str], a: int, b: int, *, depth: int) -> Iterator[Match]:
    """Yields what two stretches have in common. They start at the lines `a` and `b` of their texts."""
    if not (old and new):
        return
    if old == new:
        yield Match(a, b, len(old))
    elif max(len(old), len(new)) <= _PIECE_LINES:
        for block in SequenceMatcher(None, old, new).get_matching_blocks():
            yield Match(a + block.a, b + block.b, block.size)
    else:
        cuts = [(0, 0), *(_anchors(old, new) if depth > 0 else ()), (len(old), len(new))]
        if not any(any(cut) for cut in cuts[1:-1]):
            count = max(len(old), len(new)) // _PIECE_LINES + 1
            cuts = [(len(old) * piece // count, len(new) * piece // count) for piece in range(count + 1)]
        for (i, j), (old_end, new_end) in pairwise(cuts):
            yield from _matches(old[i:old_end], new[j:new_end], a + i, b + j, depth=depth - 1)


def _anchors(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int]]:
    """Returns the longest run of lines that both texts have equally often and in one order, as patience diff does.

    The first occurrence of such a line is paired with the first, and so on.
    """
    counts = Counter(old)
    places: dict[str, list[int]] = {line: [] for line, count in Counter(new).items() if counts[line] == count}
    for j in reversed(range(len(new))):
        if new[j] in places:
            places[new[j]].append(j)
    pairs = [(i, places[line].pop()) for i, line in enumerate(old) if line in places]
    tails: list[int] = []  # For each length, this has the index of the pair with which the best run ends.
    before: list[int] = []
    for index, (_, j) in enumerate(pairs):
        length = bisect_left(tails, j, key=lambda tail: pairs[tail][1])
        before.append(tails[length - 1] if length else -1)
        tails[length : length + 1] = [index]
    run = []
    index = tails[-1] if tails else -1
    while index >= 0:
        run.append(pairs[index])
        index = before[index]
    return run[::-1]
