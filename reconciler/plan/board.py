"""Where one bundle stands on each of its clusters, kept as sets so that a pass is set arithmetic."""

from typing import NamedTuple

from reconciler.api.config import Ref

ABSENT = ""  # In place of a release's id: the bundle is not there, or is to go.


class Standing(NamedTuple):
    """Plain values only, because shards exchange them."""

    staged: str | None = None  # The release that Git asks for, if known.
    released: str | None = None  # The one that the cluster was given, if known.
    available: bool = False  # That one is applied and healthy.
    offline: bool = False
    frozen: bool = False  # Paused, outside its window or rolled back.
    failing: bool = False  # Waiting for it will not help.
    proven: bool = False  # The released one has been healthy at some time.
    undoable: bool = False  # There is an earlier healthy release to go back to.
    input: str = ""  # A digest of what the staged one was made from; approvals and rollbacks name it.
    released_at: float = 0
    commit: str = ""  # That brought the released one.

    @property
    def current(self) -> bool:
        return self.staged is not None and self.staged == self.released


class Board:
    def __init__(self) -> None:
        self.standings: dict[Ref, Standing] = {}
        self.behind: set[Ref] = set()  # Not healthy on the staged release.
        self.down: set[Ref] = set()  # Uses up budget.
        self.in_flight: set[Ref] = set()  # Down, on the staged release.
        self.pending: set[Ref] = set()  # Has yet to be given the staged release.
        self.releasable: set[Ref] = set()  # Pending, and could take it now.
        self.new: set[Ref] = set()
        self.promising: set[Ref] = set()  # Should become known or healthy by itself.

    def put(self, cluster: Ref, standing: Standing) -> None:
        before, self.standings[cluster] = self.standings.get(cluster), standing
        self._move(cluster, _memberships(before), _memberships(standing))

    def remove(self, cluster: Ref) -> None:
        self._move(cluster, _memberships(self.standings.pop(cluster, None)), _memberships(None))

    def _move(self, cluster: Ref, before: tuple[bool, ...], after: tuple[bool, ...]) -> None:
        if before != after:
            sets = (
                self.behind,
                self.down,
                self.in_flight,
                self.pending,
                self.releasable,
                self.new,
                self.promising,
            )
            for members, was, belongs in zip(sets, before, after, strict=True):
                if was != belongs:
                    (members.add if belongs else members.discard)(cluster)


def _memberships(standing: Standing | None) -> tuple[bool, ...]:
    """Of each of the board's sets, in order."""
    if standing is None:
        return (False,) * 7
    staged, released, available, offline, frozen, failing = standing[:6]
    current, unknown = standing.current, staged is None or released is None
    # An offline cluster keeps a slot only if it took the release, which may be what cut it off.
    down = not available and (released != ABSENT or staged == ABSENT) and (current or not offline)
    pending = staged is not None and not current
    return (
        not (current and available),
        down,
        down and (current or unknown),
        pending,
        pending and released is not None and not (frozen or offline),
        released == ABSENT,
        (unknown or (down and current)) and not (failing or offline),
    )
