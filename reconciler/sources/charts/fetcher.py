"""Turns a reference into a chart's files, using the network as little as it can."""

import asyncio
import base64
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from reconciler.model.config import GitRepo, GitRepoSpec
from reconciler.model.data import digest
from reconciler.model.errors import InputError, ReconcilerError, TransientError
from reconciler.model.tree import Snapshot
from reconciler.sources.charts.archive import unpack, unpack_chart
from reconciler.sources.charts.cache import ArchiveCache
from reconciler.sources.charts.folder import Folder, files_in
from reconciler.sources.charts.logins import Keyring, Login
from reconciler.sources.charts.reference import Reference
from reconciler.sources.charts.shared import Shared

if TYPE_CHECKING:
    from reconciler.sources.charts.download import Downloader


class Fetched(NamedTuple):
    files: dict[str, bytes]
    home: Folder | None  # Set for a chart from Git.


class ChartFetcher:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._cache = ArchiveCache(root)
        self._archives: Shared[bytes] = Shared()
        self._snapshots: Shared[Snapshot] = Shared()
        self._downloader: Downloader | None = None

    async def close(self) -> None:
        await self._archives.close()
        await self._snapshots.close()
        if self._downloader:
            await self._downloader.close()

    async def fetch(self, reference: Reference, keyring: Keyring) -> Fetched:
        login = keyring.login(reference.url)
        key = (replace(reference, subdir=""), login, keyring.identity)
        try:
            if reference.kind == "git":
                snapshot = await self._snapshots.get(key, lambda: self._clone(reference, login, keyring))
                folder = Folder(snapshot.tree, reference.subdir)
                return Fetched(await asyncio.to_thread(files_in, folder), folder)
            data = await self._archives.get(key, lambda: self._archive(reference, login, keyring))
            return Fetched(
                await asyncio.to_thread(unpack_chart, data, reference.path, reference.subdir), None
            )
        except InputError:
            raise
        except ReconcilerError as error:
            kind = TransientError if isinstance(error, TransientError) else ReconcilerError
            raise kind(f"{reference.path}: chart {reference}: {error}") from None

    async def _archive(self, reference: Reference, login: Login, keyring: Keyring) -> bytes:
        # Without the identity, a repository with no credentials could name a private chart and get our copy.
        parts = (str(reference.url), reference.name, reference.version, reference.sha256)
        name = digest(*parts, keyring.identity, login.insecure, login.plain_http)
        known = await asyncio.to_thread(self._cache.named, name)
        if known is None or not reference.pinned:
            if self._downloader is None:
                from reconciler.sources.charts.download import Downloader  # Imports aiohttp.

                self._downloader = Downloader()
            known = await self._downloader.download(reference, login, keyring, known)
            # A login page served in the archive's place must not be remembered as the chart.
            await asyncio.to_thread(unpack, known, reference.path)
            await asyncio.to_thread(self._cache.keep, name, known)
        await asyncio.to_thread(self._cache.collect)
        return known

    async def _clone(self, reference: Reference, login: Login, keyring: Keyring) -> Snapshot:
        from reconciler.sources.source import fetch_once

        # A GitRepo of its own, so that the bundle's Git credentials cannot reach the chart's host.
        url = str(reference.url)
        secret = {
            "username": login.username.encode(),
            "password": login.password.encode(),
            "ssh-privatekey": login.ssh_key,
            "known_hosts": login.known_hosts,
        }
        spec = GitRepoSpec(
            repo=url,
            client_secret_name="chart",
            ca_bundle=base64.b64encode(login.ca).decode(),
            insecureSkipTLSVerify=login.insecure,
            proxy=keyring.repo.spec.proxy,
        )
        return await fetch_once(
            url,
            reference.version,
            repo=GitRepo(metadata=keyring.repo.metadata, spec=spec),
            secrets={"chart": {key: value for key, value in secret.items() if value}},
            cache_dir=self._root / "git" / digest(keyring.identity),
        )
