"""Which of a repository's bundles holds an object that several of them declare."""

from reconciler.api.kinds import NAMESPACE, Key
from reconciler.converge.scope import RepoScope


def settle(repo: RepoScope, key: Key, holder: str | None) -> None:
    """`holder` is the bundle that the live object names, which shows who came first."""
    if holder is None or holder == repo.index.items[key].bundle or holder not in repo.index.claims[key]:
        return
    if key.type != NAMESPACE and (key, "") not in repo.approved and not repo.yields(holder, key):
        award(repo, key, holder, fresh=False)


def award(repo: RepoScope, key: Key, bundle: str, *, fresh: bool = True) -> None:
    repo.index.award(key, bundle, fresh=fresh)
    for claimant in repo.index.claims[key]:
        repo.wake(claimant)


def hand_over_early(repo: RepoScope) -> None:
    """An object that leaves a held-back bundle goes to its new one without waiting."""
    for name, unknown in repo.desired.unknown.items() if repo.desired else ():
        entry = repo.ledger.entries.get(name)
        if not (unknown.withheld and entry and entry.release):
            continue
        for manifest in entry.release.manifests:
            key = repo.cluster.link.catalog.identify(manifest.key)
            heirs = repo.index.claims.get(key, {}).keys() - {name}
            if heirs and not manifest.is_patch and repo.yields(name, manifest.key):
                award(repo, key, min(heirs))
