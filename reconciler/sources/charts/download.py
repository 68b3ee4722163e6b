"""Gets a chart's archive from an HTTP repository, an OCI registry or its own URL."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable

from yarl import URL

from reconciler.api.errors import TransientError
from reconciler.runtime.single_flight import Shared
from reconciler.sources.charts.index import Index, Release, read_index
from reconciler.sources.charts.logins import Keyring, Login
from reconciler.sources.charts.oci import Registry
from reconciler.sources.charts.reference import Reference, parse_oci, shown
from reconciler.sources.charts.versions import choose
from reconciler.sources.charts.web import Web, follow, same_server


class Downloader:
    def __init__(self) -> None:
        self._web = Web()
        self._indexes: Shared[Index] = Shared()

    async def close(self) -> None:
        await self._indexes.close()
        await self._web.close()

    async def download(
        self, reference: Reference, login: Login, keyring: Keyring, known: bytes | None
    ) -> bytes:
        """`known` is what the reference meant last time, which saves a download if it still does."""
        if reference.kind == "oci":
            registry = Registry(self._web, reference, login, keyring)
            layer = await registry.find_layer()
            return await _verified(layer, known, lambda: registry.download(layer))
        if reference.kind == "archive":
            return await _verified(reference.sha256, known, lambda: self._archive(reference.url, login))
        release = await self._release(reference, login)
        if release.url.startswith("oci://"):  # Bitnami's index does this.
            moved = parse_oci(release.url, "", reference.path)
            return await self.download(moved, keyring.login(moved.url), keyring, known)
        url = follow(reference.url, release.url, downgrade=bool(release.sha256))
        if not same_server(url, reference.url):
            login = keyring.login(url)
        elif "://" not in release.url and not url.query_string:
            url = url.with_query(reference.url.query)  # As helm does, for repositories behind a signed URL.
        return await _verified(release.sha256, known, lambda: self._archive(url, login))

    async def _archive(self, url: URL, login: Login) -> bytes:
        return (await self._web.get(url, login, login.basic, archive=True)).content(login)

    async def _release(self, reference: Reference, login: Login) -> Release:
        key = (reference.url, login)
        remembered = self._indexes.remembers(key)
        index = await self._indexes.get(key, lambda: self._index(reference.url, login))
        versions = index.get(reference.name, {})
        if (version := await choose(versions, reference) if versions else None) is not None:
            return versions[version]
        if remembered:  # It may have been published a moment ago.
            self._indexes.forget(key)
            return await self._release(reference, login)
        problem = f"no version matches {reference.version or '*'}" if versions else "there is no such chart"
        raise TransientError(f"{problem}; publish it, or correct the name and version")

    async def _index(self, repository: URL, login: Login) -> Index:
        url = (repository / "index.yaml").with_query(repository.query)
        data = (await self._web.get(url, login, login.basic)).content(login)
        index = await asyncio.to_thread(read_index, data)
        if index is None:
            raise TransientError(f"{shown(url)} is not a chart repository's index")
        return index


async def _verified(sha256: str, known: bytes | None, download: Callable[[], Awaitable[bytes]]) -> bytes:
    if known and hashlib.sha256(known).hexdigest() == sha256:
        return known
    data = await download()
    if sha256 and hashlib.sha256(data).hexdigest() != sha256:
        raise TransientError("the archive does not match its published digest")
    return data
