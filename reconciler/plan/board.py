"""Where one bundle stands on each of its clusters, kept as sets so that a pass is set arithmetic."""

from collections.abc import Iterator
from typing import NamedTuple

from reconciler.model.config import Ref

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
        self.standings[cluster] = s = standing
        unwell = not s.available and (s.released != ABSENT or s.staged == ABSENT)
        # An offline cluster keeps a slot only if it took the release, which may be what cut it off.
        down = unwell and (s.current or not s.offline)
        pending = s.staged is not None and not s.current
        memberships = (
            not (s.current and s.available),
            down,
            down and (s.current or s.released is None or s.staged is None),
            pending,
            pending and s.released is not None and not (s.frozen or s.offline),
            s.released == ABSENT,
            (s.staged is None or s.released is None or (down and s.current)) and not (s.failing or s.offline),
        )
        for members, belongs in zip(self._sets(), memberships, strict=True):
            (members.add if belongs else members.discard)(cluster)

    def remove(self, cluster: Ref) -> None:
        self.standings.pop(cluster, None)
        for members in self._sets():
            members.discard(cluster)

    def _sets(self) -> Iterator[set[Ref]]:
        yield from (
            self.behind,
            self.down,
            self.in_flight,
            self.pending,
            self.releasable,
            self.new,
            self.promising,
        )
