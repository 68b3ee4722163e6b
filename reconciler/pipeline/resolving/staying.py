"""The bundles that placement leaves as they are on a cluster: undecided, on their way out, or only diffed."""

from collections.abc import Container

from reconciler.api.config import Ref
from reconciler.api.ledger import Entry, Ledger, Unknown
from reconciler.pipeline.revision import Revision

_ONLY_DIFFED = "it is only diffed; set `discovery: completed` in its fleet.yaml to adopt its objects"
_IN_DOUBT = "it may have been renamed to a bundle whose placement is not decided"


def staying(revision: Revision, cluster: Ref, ledger: Ledger, placed: Container[str]) -> dict[str, Unknown]:
    if not revision.seatings:
        return {}
    present = {name: entry for name, entry in ledger.entries.items() if entry.release and name not in placed}
    unknown, in_doubt = {}, False
    for name, seating in revision.seatings.items():
        if seating.awaits and (
            name in present or any(cluster in refs for _, refs in revision.targeted[name])
        ):
            unknown[name] = Unknown(error=revision.troubles.get(seating.awaits))
        in_doubt |= name not in present and (name in unknown or cluster in seating.doubted)
        for seat, reason in seating.kept.items():
            if seat.cluster == cluster and (copy := seat.bundle_name(name)) in present:
                unknown.setdefault(copy, _kept(reason, present[copy]))
    for name in filter(revision.has_left, present) if in_doubt else ():  # Also a Deployer's own copy.
        unknown.setdefault(name, _kept(_IN_DOUBT, present[name]))
    return unknown


def only_diffed(entry: Entry) -> Unknown:
    return _kept(_ONLY_DIFFED, entry)


def _kept(reason: str, entry: Entry) -> Unknown:
    keys = frozenset(manifest.key for manifest in entry.release.manifests) if entry.release else frozenset()
    return Unknown(withheld=reason, staged=keys, may_contain={key.name for key in keys}.__contains__)
