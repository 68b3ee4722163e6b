"""One label-selected list and watch per kind, which remembers marks and versions but no bodies."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Set
from dataclasses import dataclass, replace

from reconciler.api.annotations import BUNDLE_MARK, INTENT_MARK, RELEASE_NAME_MARK, REPO_LABEL
from reconciler.api.data import Object
from reconciler.api.errors import ReconcilerError
from reconciler.api.kinds import Key
from reconciler.converge import fields
from reconciler.kube.client import Client
from reconciler.kube.discovery import Resource
from reconciler.kube.errors import ApiError
from reconciler.kube.watch import Watch
from reconciler.runtime.tasks import Tasks

# Called with the object, or with None once it is gone or has lost our label.
Listener = Callable[[Key, Resource, Object | None], None]


class Unlistable(ReconcilerError):
    """The daemon has no right to list a kind."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Seen:
    uid: str
    version: int
    repo: str
    bundle: str
    intent: str
    release_name: str
    terminating: bool
    genuine: bool  # Applied by us. Controllers copy labels onto objects of their own.

    @classmethod
    def of(cls, obj: Object) -> "Seen":
        metadata = obj["metadata"]
        annotations = metadata.get("annotations") or {}
        repo = (metadata.get("labels") or {}).get(REPO_LABEL, "")
        manager = fields.OUR_MANAGERS + repo
        return cls(
            uid=metadata.get("uid", ""),
            version=_version(obj),
            repo=repo,
            bundle=annotations.get(BUNDLE_MARK, ""),
            intent=annotations.get(INTENT_MARK, ""),
            release_name=annotations.get(RELEASE_NAME_MARK, ""),
            terminating="deletionTimestamp" in metadata,
            genuine=any(entry.get("manager") == manager for entry in fields.entries(obj)),
        )


def _version(obj: Object) -> int:
    """Versions of one resource are ordered. An aggregated API that breaks this gives 0, which is never stale."""
    version = obj["metadata"].get("resourceVersion", "")
    return int(version) if version.isdecimal() else 0


class Feed:
    def __init__(self, client: Client, resource: Resource, namespace: str, listener: Listener) -> None:
        self.resource, self._listener = resource, listener
        self.objects: dict[Key, Seen] = {}
        self._by_bundle: dict[tuple[str, str], set[Key]] | None = None
        self.watch = Watch(client, resource.path(namespace), {"labelSelector": REPO_LABEL}, self)
        self._gone_at: dict[Key, int] = {}  # So that a late answer to a write cannot revive an object.
        self._news: set[Key] | None = None  # What answers have told us since a list began.

    def changed(self, obj: Object, *, gone: bool = False) -> None:
        """Takes events and answers alike, in any order."""
        key, version = self._key(obj), _version(obj)
        last = seen.version if (seen := self.objects.get(key)) else self._gone_at.get(key, 0)
        if version and (version < last or (version == last and not gone)):
            return
        self._record(key, None if gone else obj, version)

    def answered(self, key: Key, obj: Object | None) -> bool:
        """Takes what a request has just shown, unless something newer is known, and says whether it did."""
        seen = self.objects.get(key)
        last = seen.version if seen else self._gone_at.get(key, 0)
        version = last if obj is None else _version(obj)
        if is_latest := not 0 < version < last:
            self._record(key, obj, version)
        return is_latest

    def marked_for(self, repo: str, bundle: str) -> dict[Key, Seen]:
        """The objects that carry a bundle's marks. The index is kept only once someone has asked."""
        if self._by_bundle is None:
            self._by_bundle = {}
            for key, seen in self.objects.items():
                self._by_bundle.setdefault((seen.repo, seen.bundle), set()).add(key)
        return {key: self.objects[key] for key in self._by_bundle.get((repo, bundle), ())}

    def abandon(self) -> None:
        for key in list(self.objects):
            self._record(key, None, 0)

    async def listed(self, pages: AsyncIterator[Object]) -> None:
        self._news = news = set[Key]()
        present = set()
        try:
            async for page in pages:
                for obj in page["items"]:
                    present.add(key := self._key(obj))
                    seen = self.objects.get(key)
                    if key not in news and not (seen and 0 < seen.version == _version(obj)):
                        self._record(key, obj, _version(obj))
        finally:
            self._news = None
        for key in self.objects.keys() - present - news:
            self._record(key, None, 0)
        self._gone_at = {key: version for key, version in self._gone_at.items() if key in news}

    def _key(self, obj: Object) -> Key:
        metadata = obj["metadata"]
        return Key(self.resource.group, self.resource.kind, metadata.get("namespace", ""), metadata["name"])

    def _record(self, key: Key, obj: Object | None, version: int) -> None:
        if self._news is not None:
            self._news.add(key)
        if self._by_bundle is not None and (before := self.objects.get(key)):
            self._by_bundle[before.repo, before.bundle].discard(key)
        if obj is None or not (seen := Seen.of(obj)).repo:
            self.objects.pop(key, None)
            self._gone_at[key] = version
        else:
            self.objects[key] = seen
            self._gone_at.pop(key, None)
            if self._by_bundle is not None:
                self._by_bundle.setdefault((seen.repo, seen.bundle), set()).add(key)
        if obj is not None:
            obj["apiVersion"], obj["kind"] = self.resource.api_version, self.resource.kind  # Lists omit them.
        self._listener(key, self.resource, obj)


class Observer:
    def __init__(
        self, client: Client, namespace: str, listener: Listener, tasks: Tasks, idle_seconds: float
    ) -> None:
        self._client, self._namespace, self._listener, self._tasks = client, namespace, listener, tasks
        self._idle_seconds = idle_seconds
        self.feeds: dict[Resource, Feed] = {}
        self._starting: dict[Resource, asyncio.Task[Feed | ReconcilerError]] = {}
        self._watches: dict[Resource, asyncio.Task[None]] = {}
        self._watching = False

    async def feed(self, resource: Resource) -> Feed:
        if feed := self.feeds.get(resource):
            return feed
        if resource not in self._starting:
            self._starting[resource] = self._tasks.start(self._start(resource), f"list {resource.plural}")
        result = await asyncio.shield(self._starting[resource])
        if isinstance(result, ReconcilerError):
            raise result
        return result

    def start_watching(self) -> None:
        """A single pass that waits for nothing only lists."""
        if not self._watching:
            self._watching = True
            for feed in self.feeds.values():
                self._watch(feed)

    async def relist(self, kinds_in_use: Collection[tuple[str, str]]) -> None:
        """Also replaces each watch, in case it has gone silent, and drops those no longer needed."""
        for resource, feed in list(self.feeds.items()):
            if self.feeds.get(resource) is not feed:
                continue  # Its kind went while another was listed.
            if watch := self._watches.pop(resource, None):
                watch.cancel()
            if (resource.api_version, resource.kind) not in kinds_in_use:
                del self.feeds[resource]
                continue
            try:
                await feed.watch.list()
            except ReconcilerError as error:
                feed.watch.error = error
            self._watch(feed)

    def distrust(self, keys: Set[Key]) -> None:
        """Makes the next list pass these objects on, changed or not."""
        for feed in self.feeds.values():
            for key in keys & feed.objects.keys():
                feed.objects[key] = replace(feed.objects[key], version=0)

    def errors(self) -> Iterator[ReconcilerError]:
        return (feed.watch.error for feed in self.feeds.values() if feed.watch.error)

    async def _start(self, resource: Resource) -> Feed | ReconcilerError:
        feed = Feed(self._client, resource, self._namespace, self._listener)
        try:
            await feed.watch.list()
        except ReconcilerError as error:
            if not (isinstance(error, ApiError) and error.status == 403):
                return error
            too_wide = resource.namespaced and not self._namespace
            return Unlistable(f"{error}; grant it{', or confine the cluster with --namespace' * too_wide}")
        finally:
            del self._starting[resource]
        self.feeds[resource] = feed
        self._watch(feed)
        return feed

    def _watch(self, feed: Feed) -> None:
        if self._watching and feed.resource not in self._watches:
            name = f"watch {feed.resource.plural}"
            self._watches[feed.resource] = self._tasks.start(self._follow(feed), name)

    async def _follow(self, feed: Feed) -> None:
        await feed.watch.run(self._idle_seconds)
        # Its CRD has gone, or no longer has this version. That concerns only those who still want the kind.
        del self.feeds[feed.resource], self._watches[feed.resource]
        feed.abandon()
