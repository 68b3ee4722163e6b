"""What the steps of converging need to know of the repository and cluster they work for."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Protocol

from reconciler.api.data import Object
from reconciler.api.errors import ReconcilerError
from reconciler.api.kinds import Key
from reconciler.api.ledger import Desired, Entry, Identity, Ledger, Provenance, Tombstone
from reconciler.converge.confirmations import Confirmations
from reconciler.converge.index import Index
from reconciler.converge.item import Item, Request
from reconciler.converge.link import Link
from reconciler.converge.observer import Observer
from reconciler.interpret.interpreters import Interpreters
from reconciler.runtime.tasks import Tasks


class Blocked(ReconcilerError):
    """Something cannot be done yet."""

    def __init__(
        self,
        message: str,
        *,
        hopeful: bool = False,
        until: float | None = None,
        request: Request | None = None,
    ) -> None:
        super().__init__(message)
        self.hopeful, self.until, self.request = hopeful, until, request


class Refused(Blocked):
    """Only a change in Git can help."""


class ClusterScope(Protocol):
    name: str
    link: Link
    observer: Observer
    interpreters: Interpreters
    confirmations: Confirmations
    tasks: Tasks

    def wanted(self, key: Key) -> "list[tuple[RepoScope, Item]]":
        """Every repository of this process that declares the object."""

    def repos(self) -> "Iterable[RepoScope]":
        """Every repository of this process on the cluster."""

    def wake_on_any_ledger(self, repo: "RepoScope", bundle: str) -> None:
        """Wakes the bundle once, when any ledger on the cluster next changes or any bundle reports anew."""

    def wanted_keys(self) -> Iterable[Key]: ...

    def crd_for(self, key: Key) -> Item | None:
        """The declared CRD of an object's kind."""

    def on_change(self, key: Key, callback: Callable[[Object | None], None], *, slot: object) -> None:
        """Calls back once, when a watch or an answer next shows the object. A slot holds one callback."""

    def observe(self, item: Item, live: Object | None) -> bool:
        """Updates the item's view and health, and says whether either changed."""

    def activity(self, change: int) -> None:
        """Counts work under way."""

    def record_drift(self, item: Item, manager: str, fields: tuple[str, ...]) -> None: ...


class RepoScope(Hashable, Protocol):
    identity: Identity
    index: Index
    ledger: Ledger
    approved: set[tuple[Key, str]]  # Takeovers and deleting Patches, each for one UID.
    landing: set[str]  # Bundles that have had no step since their release changed.

    @property
    def cluster(self) -> ClusterScope: ...

    @property
    def desired(self) -> Desired | None:
        """None until an offer, and again after another process has written the ledger."""

    @property
    def changing(self) -> bool:
        """Whether the index may lag behind a commit, or behind the kinds that the cluster serves."""

    async def amend(self, bundle: str, change: Callable[[Entry], Entry]) -> None: ...

    async def note(self, bundle: str, entry: Entry, notes: Mapping[str, str]) -> None:
        """Records what has been done for `entry`."""

    async def record_provenance(self, bundle: str, keys: Mapping[Key, Provenance]) -> None:
        """Records that the bundle's release did not create these objects, if a rollback would delete them."""

    async def reconsider(self) -> None:
        """Advances the ledger to the last offer again."""

    async def check_ledger(self) -> None:
        """Raises Superseded, having reloaded, if another process has written it."""

    def yields(self, bundle: str, key: Key) -> bool:
        """Whether the bundle only still declares the object because its rollout is held back."""

    def tombstone(self, key: Key) -> Tombstone | None:
        """`key` is as the cluster identifies the object."""

    def siblings(self) -> "list[RepoScope]":
        """The cluster's other repositories that follow the same commits."""

    def wake(self, bundle: str) -> None: ...
