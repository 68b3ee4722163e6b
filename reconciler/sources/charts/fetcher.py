"""Turns a reference into a chart's files, using the network as little as it can."""

import asyncio
import base64
import contextlib
import hashlib
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from reconciler.api.config import GitRepo, GitRepoSpec
from reconciler.api.data import digest
from reconciler.api.errors import InputError, ReconcilerError
from reconciler.api.tree import Snapshot
from reconciler.runtime.files import private_folder, write_atomically
from reconciler.runtime.single_flight import SingleFlight
from reconciler.sources.charts.files import Folder, files_in, unpack, unpack_chart
from reconciler.sources.charts.logins import Keyring, Login
from reconciler.sources.charts.reference import Reference
from reconciler.sources.git.credentials import DEFAULT_SECRET
from reconciler.sources.source import Secrets, fetch_once, prefixed

if TYPE_CHECKING:
    from reconciler.sources.charts.download import Downloader
_KEEP_SECONDS = 30 * 24 * 3600
_COLLECT_SECONDS = 24 * 3600


class Fetched(NamedTuple):
    files: dict[str, bytes]
    home: Folder | None  # Set for a chart from Git.


class ChartFetcher:
    """Owns the chart cache. Callers that want the same chart with the same credentials share one fetch."""

    def __init__(self, root: Path) -> None:
        self._cache = _ArchiveCache(root)
        self._archives: SingleFlight[bytes] = SingleFlight()
        self._snapshots: SingleFlight[Snapshot] = SingleFlight()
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
                snapshot = await self._snapshots.get(
                    (key, keyring.repo.ref), lambda: self._clone(reference, login, keyring)
                )
                folder = Folder(snapshot.tree, reference.subdir)
                return Fetched(await asyncio.to_thread(files_in, folder), folder)
            data = await self._archives.get(key, lambda: self._archive(reference, login, keyring))
            files = await asyncio.to_thread(unpack_chart, data, reference.path, reference.subdir)
            return Fetched(files, None)
        except InputError:
            raise
        except ReconcilerError as error:
            raise prefixed(f"{reference.path}: chart {reference}", error) from None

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
        url = str(reference.url)
        repo = keyring.repo
        secrets = keyring.secrets
        over_ssh = reference.url.scheme == "ssh"
        has_login = login.ssh_key if over_ssh else (login.basic or login.ca or login.insecure)
        # Failing a Helm Secret, the bundle's own Git credentials apply, and those keep to their own host.
        if has_login:
            repo, secrets = _as_git_repo(url, login, repo)
        key = digest(url, reference.version, keyring.repo.ref, keyring.identity)
        folder = await asyncio.to_thread(self._cache.folder, key)
        await asyncio.to_thread(self._cache.collect)
        return await fetch_once(url, reference.version, repo=repo, secrets=secrets, cache_dir=folder)


def _as_git_repo(url: str, login: Login, parent: GitRepo) -> tuple[GitRepo, Secrets]:
    secret = {
        "username": login.username.encode(),
        "password": login.password.encode(),
        "ssh-privatekey": login.ssh_key,
        "known_hosts": login.known_hosts,
    }
    spec = GitRepoSpec(
        repo=url,
        ca_bundle=base64.b64encode(login.ca).decode(),
        insecureSkipTLSVerify=login.insecure,
        proxy=parent.spec.proxy,
    )
    secrets = {DEFAULT_SECRET: {key: value for key, value in secret.items() if value}}
    return GitRepo(metadata=parent.metadata, spec=spec), secrets


class _ArchiveCache:
    """Keeps chart archives on disk by content, with the names that are known to mean them.

    Every call blocks. A file's time is that of its last use. A full or damaged disk only costs a download.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._collected = 0.0

    def _archive(self, sha256: str) -> bytes | None:
        data = self._read(f"{sha256}.archive") if sha256.isalnum() else None
        return data if data and hashlib.sha256(data).hexdigest() == sha256 else None

    def named(self, key: str) -> bytes | None:
        return self._archive((self._read(f"{key}.name") or b"").decode(errors="replace"))

    def keep(self, key: str, data: bytes) -> None:
        sha256 = hashlib.sha256(data).hexdigest()
        with contextlib.suppress(OSError):
            if self._archive(sha256) is None:
                write_atomically(self._root / f"{sha256}.archive", data)
            write_atomically(self._root / f"{key}.name", sha256.encode())

    def folder(self, key: str) -> Path:
        """Returns a folder for a Git clone, which expires like an archive."""
        folder = self._root / f"{key}.git"
        with contextlib.suppress(OSError):
            os.utime(private_folder(folder))
        return folder

    def collect(self) -> None:
        now = time.time()
        if now - self._collected <= _COLLECT_SECONDS:
            return
        self._collected = now
        for path in self._root.glob("*"):
            with contextlib.suppress(OSError):
                if now - path.stat().st_mtime > _KEEP_SECONDS:
                    remove = shutil.rmtree if path.is_dir() else os.unlink
                    remove(path)

    def _read(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError):
            os.utime(self._root / name)
            return (self._root / name).read_bytes()
        return None
