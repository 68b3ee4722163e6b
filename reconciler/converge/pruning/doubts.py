"""Whether an object that has left one bundle may yet turn up in another."""

from reconciler.api.kinds import Key
from reconciler.api.ledger import Desired
from reconciler.converge.scope import RepoScope


class Doubts:
    """For one pass. One commit can also move an object between two GitRepos with different paths."""

    def __init__(self, repo: RepoScope, offer: Desired | None = None) -> None:
        """`offer` takes the place of the last one that the ledger has recorded."""
        self._offer = offer or repo.desired
        self._siblings = repo.siblings()
        offers = filter(None, (self._offer, *(sibling.desired for sibling in self._siblings)))
        self._unknown = [pair for offer in offers for pair in offer.unknown.items()]
        self.delay = self._why_incomplete()  # A change is weighed as a whole, so nothing goes before that.

    def known_move(self, key: Key) -> str | None:
        for name, bundle in self._unknown:
            if bundle.withheld and bundle.may_contain(key.name):
                return f"it moves to bundle {name}, whose rollout has not reached this cluster"
        return None

    def possible_move(self, key: Key) -> str | None:
        for name, bundle in self._unknown:
            if bundle.error and bundle.may_contain(key.name):
                return f"it may have moved to bundle {name}, which fails to render"
        return None

    def _why_incomplete(self) -> str | None:
        if self._offer is None:
            return "the repository has not been read yet"
        for name, bundle in self._unknown:
            if not (bundle.withheld or bundle.error):
                return f"bundle {name} is still being rendered"
        for sibling in self._siblings:
            if sibling.desired is None or sibling.desired.commit != self._offer.commit:
                return f"repository {sibling.identity.name}, to which it may have moved, is not at this commit yet"
        return None
