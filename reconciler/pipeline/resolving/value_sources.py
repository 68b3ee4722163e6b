"""Watches the ConfigMaps and Secrets that `valuesFrom` reads, so that a change redeploys."""

from collections.abc import AsyncIterator, Callable
from urllib.parse import unquote

from reconciler.api.data import Object
from reconciler.converge.site import Site
from reconciler.kube.watch import Watch


class _Follower:
    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed

    async def listed(self, pages: AsyncIterator[Object]) -> None:
        async for _ in pages:
            pass
        self._changed()  # It may have changed between the read and this list.

    def changed(self, obj: Object, *, gone: bool) -> None:
        self._changed()


class ValueSources:
    def __init__(self, site: Site, changed: Callable[[], None]) -> None:
        self._site, self._follower = site, _Follower(changed)
        self._paths: set[str] = set()

    def follow(self, path: str) -> None:
        if path not in self._paths:
            self._paths.add(path)
            collection, _, name = path.rpartition("/")
            query = {"fieldSelector": f"metadata.name={unquote(name)}"}
            watch = Watch(self._site.link.client, collection, query, self._follower, metadata_only=True)
            self._site.tasks.start(watch.run(), f"watch {path}")
