"""Leave to take a release. A grant spends budget until the cluster's summary shows it taken or declined."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from reconciler.api.config import Ref
from reconciler.api.data import digest
from reconciler.plan.board import ABSENT, Standing
from reconciler.sharding.summary import Summary

MOST_PUBLISHED = 10_000  # So that they fit in one object. The rest follow as those are taken.


class Grant(NamedTuple):
    at: float
    repo: str
    bundle: str
    release: str
    cluster: Ref

    @property
    def id(self) -> str:
        return digest(*self)[:12]

    def is_open(self, summary: Summary | None) -> bool:
        """Silence settles nothing: a shard that is lost may have used it."""
        if summary is None or self.repo not in summary.parts:
            return summary is None or self.id not in summary.declined
        standing = summary.parts[self.repo].standings.get(self.bundle)
        return (standing.released if standing else ABSENT) != self.release and self.id not in summary.declined

    def is_useless(self, summary: Summary) -> bool:
        """For the cluster's own process to judge."""
        part = summary.parts.get(self.repo)
        if summary.rows.offline or part is None or self.bundle not in part.staged:
            return True
        standing = part.standings[self.bundle]
        rendering = standing.staged is None and not standing.failing
        return standing.frozen or not (rendering or standing.staged == self.release)

    def spent_on(self, standing: Standing) -> Standing:
        return standing._replace(released=self.release, available=False, proven=False, released_at=self.at)


Grants = dict[Ref, dict[tuple[str, str], Grant]]  # By cluster, then by repository and bundle.
_FORM = TypeAdapter(list[Grant])


def by_cluster(grants: Iterable[Grant]) -> Grants:
    found: Grants = defaultdict(dict)
    for grant in grants:
        found[grant.cluster][grant.repo, grant.bundle] = grant
    return dict(found)


def write(grants: Iterable[Grant]) -> bytes:
    return _FORM.dump_json(sorted(grants)[:MOST_PUBLISHED])


def read(content: bytes) -> Grants:
    try:
        return by_cluster(_FORM.validate_json(content))
    except ValidationError:
        return {}
