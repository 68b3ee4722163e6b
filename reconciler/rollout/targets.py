"""How one bundle stands on each of its clusters, kept as sets so that a pass of its rollout is set arithmetic."""

from functools import lru_cache
from typing import NamedTuple

from reconciler.api.config import Ref
from reconciler.api.data import Object, digest

ABSENT = ""  # In place of a release's id: the bundle is not there, or is to go.


class TargetStatus(NamedTuple):
    """What a rollout needs to know of one BundleDeployment. Shards exchange it, as a list in this order."""

    staged: str | None = None  # The release that Git asks for, if that is known.
    released: str | None = None  # The release that the cluster was given, if that is known.
    available: bool = False  # The released one is applied and healthy.
    offline: bool = False
    frozen: bool = False  # It is paused, outside its window, or rolled back.
    failing: bool = False  # Waiting for it will not help.
    proven: bool = False  # The released one has been healthy at some time.
    undoable: bool = False  # There is an earlier healthy release to go back to.
    input: str = ""  # A digest of what the staged one was made from. Approvals and rollbacks name it.
    released_at: float = 0
    commit: str = ""  # The commit that brought the released one.

    @property
    def current(self) -> bool:
        return self.staged is not None and self.staged == self.released


class SyncReport(NamedTuple):
    """The targets of one repository on one cluster, as another process reports them."""

    token: str  # Names the revision that the process has judged.
    targets: dict[str, TargetStatus]
    staged: tuple[str, ...]  # The bundles whose rollout is staged.
    departing: dict[str, Object]  # The last strategy of each bundle that has left Git.


class Grant(NamedTuple):
    """Leave for one cluster to take a release. It uses up budget until the cluster has taken or declined it."""

    at: float
    repo: str
    bundle: str
    release: str
    cluster: Ref

    @property
    def id(self) -> str:
        return digest(*self)[:12]

    def spent_on(self, target: TargetStatus) -> TargetStatus:
        return target._replace(released=self.release, available=False, proven=False, released_at=self.at)

    def is_useless_to(self, target: TargetStatus) -> bool:
        rendering = target.staged is None and not target.failing
        return target.frozen or not (rendering or target.staged == self.release)


Grants = dict[Ref, dict[tuple[str, str], Grant]]  # By cluster, then by repository and bundle.


class _Memberships(NamedTuple):
    """Each field says whether a target belongs to the RolloutStatus set of that name."""

    behind: bool = False
    down: bool = False
    in_flight: bool = False
    pending: bool = False
    releasable: bool = False
    new: bool = False
    promising: bool = False


class RolloutStatus:
    """Owns the status of each target of one bundle, and keeps the sets below in step with them."""

    def __init__(self) -> None:
        self.targets: dict[Ref, TargetStatus] = {}
        self.behind: set[Ref] = set()  # These are not healthy on the staged release.
        self.down: set[Ref] = set()  # These use up budget.
        self.in_flight: set[Ref] = set()  # These are down, on the staged release.
        self.pending: set[Ref] = set()  # These have yet to be given the staged release.
        self.releasable: set[Ref] = set()  # These are pending, and could take it now.
        self.new: set[Ref] = set()  # These do not have the bundle.
        self.promising: set[Ref] = set()  # These should become known or healthy by themselves.
        self._sets: list[set[Ref]] = [getattr(self, name) for name in _Memberships._fields]

    def put(self, cluster: Ref, target: TargetStatus) -> None:
        before = self.targets.get(cluster)
        self.targets[cluster] = target
        self._move(cluster, _memberships(before), _memberships(target))

    def remove(self, cluster: Ref) -> None:
        self._move(cluster, _memberships(self.targets.pop(cluster, None)), _memberships(None))

    def _move(self, cluster: Ref, before: _Memberships, after: _Memberships) -> None:
        if before == after:
            return
        for members, belongs in zip(self._sets, after, strict=True):
            if belongs:
                members.add(cluster)
            else:
                members.discard(cluster)


@lru_cache(maxsize=1024)
def _memberships(target: TargetStatus | None) -> _Memberships:
    if target is None:
        return _Memberships()
    current = target.current
    unknown = target.staged is None or target.released is None
    is_there = target.released != ABSENT or target.staged == ABSENT
    # An offline cluster keeps a slot only if it took the release, which may be what cut it off.
    down = not target.available and is_there and (current or not target.offline)
    pending = target.staged is not None and not current
    return _Memberships(
        behind=not (current and target.available),
        down=down,
        in_flight=down and (current or unknown),
        pending=pending,
        releasable=pending and target.released is not None and not (target.frozen or target.offline),
        new=target.released == ABSENT,
        promising=(unknown or (down and current)) and not (target.failing or target.offline),
    )
