"""One remote and its cache: turns a branch or revision into a commit that can be read."""

import threading
from collections.abc import Iterator
from pathlib import Path

from reconciler.api import limits
from reconciler.api.data import digest
from reconciler.sources import urls
from reconciler.sources.git.cache import Cache
from reconciler.sources.git.call import Call, within
from reconciler.sources.git.credentials import Credentials
from reconciler.sources.git.objects import Commit, children, read_commit, walk
from reconciler.sources.git.remote import connect, explained
from reconciler.sources.git.revisions import Refs, Wanted

LIST_SECONDS = 30.0
FETCH_SECONDS = 300.0
_LIST_BYTES = 128 * limits.MIB
_FETCH_BYTES = 4096 * limits.MIB


class Mirror:
    def __init__(self, address: urls.Address, cache_dir: Path, owner: str) -> None:
        """Caches of different `owner`s are apart, so none holds what only another's credentials can read."""
        self._address = address
        self._folder = cache_dir / digest(owner, str(address))
        self._cache: Cache | None = None
        self._writing = threading.Lock()  # A call that ran out of time may still be on its way out.
        self._last: tuple[str, Commit] | None = None
        self.branch = ""  # The one that the last fetch followed, if it followed one.

    async def fetch(self, wanted: Wanted, credentials: Credentials) -> Commit:
        def resolve(call: Call) -> str:
            remote = connect(self._address, credentials, call, self._folder)
            refs = remote.refs(wanted.refs) if wanted.refs else Refs({})
            tip = wanted.choose(refs.ids)
            self.branch = wanted.branch_in(refs)
            return tip

        with explained(self._address, credentials):
            tip = wanted.commit or await within(LIST_SECONDS, _LIST_BYTES, resolve)
            if self._last is None or self._last[0] != tip or self._last[1].cache.damaged:
                commit = await within(FETCH_SECONDS, _FETCH_BYTES, lambda c: self._get(tip, credentials, c))
                self._last = tip, commit
            return self._last[1]

    def close(self) -> None:
        if self._writing.acquire(blocking=False):  # If not, the file is let go with its last reference.
            if self._cache is not None:
                self._cache.release()
            self._cache = None
            self._writing.release()

    def _get(self, tip: str, credentials: Credentials, call: Call) -> Commit:
        with self._writing:
            call.check()
            cache = self._usable_cache(call)
            if tip in cache.tips:
                return read_commit(cache, tip)
            with cache.fetching(tip):
                connect(self._address, credentials, call, self._folder).download(tip, cache)
                return read_commit(cache, tip)

    def _usable_cache(self, call: Call) -> Cache:
        if self._cache is None:
            self._cache = Cache(self._folder)
        old = self._cache
        if old.damaged or old.worn:
            old.discard()
            self._cache = None
            self._cache = Cache(self._folder)
            if not old.damaged and old.tips:
                _carry_over(old.tips[-1], old, self._cache, call)
        return self._cache


def _carry_over(tip: str, old: Cache, new: Cache, call: Call) -> None:
    """Copies one commit, so that the next fetch is still incremental."""

    def visit(id: str) -> Iterator[str]:
        call.check()
        if id in old and id not in new:
            new.copy(id, old)
            yield from children(*old.read(id))

    with new.fetching(tip):
        walk(tip, visit)
