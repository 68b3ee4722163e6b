"""Downloads a chart's archive from an HTTP repository, an OCI registry or its own URL."""

import asyncio
import hashlib
import re
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import replace
from http import HTTPStatus
from typing import Any, NamedTuple

import orjson
import yaml
from yarl import URL

from reconciler.api import limits
from reconciler.api.data import Json, dig
from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.runtime.proxies import is_loopback
from reconciler.runtime.single_flight import SingleFlight
from reconciler.sources.charts.logins import Keyring, Login
from reconciler.sources.charts.reference import Reference, parse_oci, shown
from reconciler.sources.charts.web import NotTls, Reply, Web, follow, same_server
from reconciler.sources.semver import newest

_OPENING = (yaml.MappingStartEvent, yaml.SequenceStartEvent)
_CLOSING = (yaml.MappingEndEvent, yaml.SequenceEndEvent)
_MOST_DEPTH = 100
_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_LAYERS = ("application/vnd.cncf.helm.chart.content.v1.tar+gzip", "application/tar+gzip")
_MOST_PAGES = 200


class ChartVersion(NamedTuple):
    url: str
    sha256: str


Index = dict[str, dict[str, ChartVersion]]  # Chart name -> version -> its archive.


class Downloader:
    """Owns the connections and the recent indexes. It checks each archive against its published digest."""

    def __init__(self) -> None:
        self._web = Web()
        self._indexes: SingleFlight[Index] = SingleFlight()

    async def close(self) -> None:
        await self._indexes.close()
        await self._web.close()

    async def download(
        self, reference: Reference, login: Login, keyring: Keyring, known: bytes | None
    ) -> bytes:
        """Returns the archive. `known` is last time's, which saves a download if it is still right."""
        if reference.kind == "oci":
            registry = _Registry(self._web, reference, login, keyring)
            layer = await registry.find_layer()
            return await _verified(layer, known, lambda: registry.download(layer))
        if reference.kind == "archive":
            return await _verified(reference.sha256, known, lambda: self._archive(reference.url, login))
        version = await self._find_version(reference, login)
        if version.url.startswith("oci://"):  # Bitnami's index does this.
            moved = parse_oci(version.url, "", reference.path)
            return await self.download(moved, keyring.login(moved.url), keyring, known)
        url = follow(reference.url, version.url, downgrade=bool(version.sha256))
        if not same_server(url, reference.url):
            login = keyring.login(url)
        elif "://" not in version.url and not url.query_string:
            url = url.with_query(reference.url.query)  # As helm does, for repositories behind a signed URL.
        return await _verified(version.sha256, known, lambda: self._archive(url, login))

    async def _archive(self, url: URL, login: Login) -> bytes:
        return (await self._web.get(url, login, login.basic, archive=True)).content(login)

    async def _find_version(self, reference: Reference, login: Login) -> ChartVersion:
        key = (reference.url, login)
        remembered = self._indexes.remembers(key)
        index = await self._indexes.get(key, lambda: self._index(reference.url, login))
        versions = index.get(reference.name, {})
        version = await _choose_version(versions, reference) if versions else None
        if version is not None:
            return versions[version]
        if remembered:  # It may have been published a moment ago.
            self._indexes.forget(key)
            return await self._find_version(reference, login)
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


async def _choose_version(versions: Collection[str], reference: Reference) -> str | None:
    """Chooses among a chart's published versions, as helm does."""
    if reference.version in versions:
        return reference.version
    try:
        return await asyncio.to_thread(newest, versions, reference.version)
    except ReconcilerError:
        problem = f"{reference.version!r} is neither a published version nor a range"
        raise reference.error(problem, remedy="write one such as 1.2.3 or ^1.2") from None


def read_index(data: bytes) -> Index | None:
    """Parses an `index.yaml`. Returns None if it is none, as when a server answers with a login page."""
    reader = _IndexReader(yaml.CSafeLoader(data).get_event)
    try:
        return reader.index()
    except (yaml.YAMLError, ValueError):
        return None


class _IndexReader:
    """Builds only three fields of each version, since an index can hold tens of megabytes of descriptions.

    Each method is given a YAML node's first event, and consumes the rest of that node.
    """

    def __init__(self, next_event: Callable[[], Any]) -> None:
        self._next_event = next_event
        self._values = 0

    def _next(self) -> Any:
        event = self._next_event()
        if type(event) not in _CLOSING:
            self._values += 1
        if self._values > limits.INDEX_VALUES:
            problem = f"the chart repository's index passes the limit of {limits.INDEX_VALUES:,} values"
            raise ReconcilerError(f"{problem}; name the chart's archive by its URL")
        return event

    def index(self) -> Index | None:
        self._next()  # The stream starts.
        if type(self._next()) is not yaml.DocumentStartEvent:
            return None
        for key, event in self._pairs(self._next()):
            if key == "entries":
                return {name: self._versions(versions) for name, versions in self._pairs(event)}
            self._text(event)
        return None

    def _versions(self, event: Any) -> dict[str, ChartVersion]:
        versions: dict[str, ChartVersion] = {}
        for item in self._items(event):
            urls = []
            fields = {}
            for key, value in self._pairs(item):
                if key == "urls":
                    urls = [self._text(url) for url in self._items(value)]
                else:
                    fields[key] = self._text(value)
            if urls and fields.get("version") and fields.get("removed") != "true":
                sha256 = fields.get("digest", "").removeprefix("sha256:").lower()
                versions.setdefault(
                    fields["version"], ChartVersion(urls[0], sha256 if len(sha256) == 64 else "")
                )
        return versions

    def _pairs(self, event: Any) -> Iterator[tuple[str, Any]]:
        for key in self._items(event, yaml.MappingStartEvent):
            yield self._text(key), self._next()

    def _items(self, event: Any, kind: type = yaml.SequenceStartEvent) -> Iterator[Any]:
        if type(event) is not kind:
            self._text(event)
            return
        while type(item := self._next()) not in _CLOSING:
            yield item

    def _text(self, event: Any) -> str:
        """Returns a scalar as written, so that version 1.10 stays 1.10, and skips any other node."""
        depth = int(type(event) in _OPENING)
        while depth:
            kind = type(self._next())
            depth += (kind in _OPENING) - (kind in _CLOSING)
            if depth > _MOST_DEPTH:
                raise ValueError
        return getattr(event, "value", "")


class _Registry:
    """Pulls one chart from an OCI registry, and keeps the token that the registry gave for it."""

    def __init__(self, web: Web, reference: Reference, login: Login, keyring: Keyring) -> None:
        self._web = web
        self._reference = reference
        self._login = login
        self._keyring = keyring
        url = reference.url
        self._base = URL.build(
            scheme="http" if login.plain_http else "https",
            host="registry-1.docker.io" if url.host == "docker.io" else url.host or "",
            port=url.explicit_port,
            path=f"/v2{url.path}/",
        )
        self._authorization = ""

    async def find_layer(self) -> str:
        """Returns the SHA-256 of the chart's archive."""
        pinned = self._reference.sha256
        name = f"sha256:{pinned}" if pinned else await self._tag()
        manifest = (await self._get(f"manifests/{name}", accept=_MANIFEST)).content(self._login)
        if pinned and hashlib.sha256(manifest).hexdigest() != pinned:
            raise TransientError("the registry's manifest does not match its digest")
        for layer in _list_field(manifest, "layers"):
            digest = re.fullmatch(r"sha256:([0-9a-f]{64})", str(dig(layer, "digest")))
            if digest and dig(layer, "mediaType") in _LAYERS:
                return digest[1]
        raise self._reference.error("this is not a Helm chart", remedy="publish it with `helm push`")

    async def download(self, sha256: str) -> bytes:
        return (await self._get(f"blobs/sha256:{sha256}", archive=True)).content(self._login)

    async def _tag(self) -> str:
        """Chooses the version's tag. A tag cannot hold `+`, so helm writes `_`."""
        version: str | None = self._reference.version
        if not self._reference.pinned:
            version = await _choose_version(
                {tag.replace("_", "+") for tag in await self._tags()}, self._reference
            )
        if version is None or not re.fullmatch(r"\w[\w.+-]*", version):
            raise TransientError(f"no tag matches version {self._reference.version or '*'}")
        return version.replace("+", "_")

    async def _tags(self) -> list[str]:
        tags = []
        link = "tags/list"
        for _ in range(_MOST_PAGES):
            reply = await self._get(link)
            tags += [str(tag) for tag in _list_field(reply.content(self._login), "tags")]
            if not (more := re.search(r'<([^>]+)>;\s*rel="?next', reply.headers.get("Link", ""))):
                return tags
            link = str(follow(reply.url, more[1]).relative())
        raise TransientError(f"the registry lists more than {_MOST_PAGES} pages of tags")

    async def _get(self, link: str, *, accept: str = "", archive: bool = False) -> Reply:
        async def get() -> Reply:
            url = follow(self._base, link)
            authorization = self._authorization if same_server(url, self._base) else ""
            return await self._web.get(url, self._login, authorization, accept=accept, archive=archive)

        try:
            reply = await get()
        except NotTls:
            if not is_loopback(self._base.raw_host or ""):
                raise TransientError(
                    "the registry does not speak TLS; set basicHTTP in the Helm Secret"
                ) from None
            self._base = self._base.with_scheme("http")
            reply = await get()
        # A server that we were redirected to may not ask for credentials.
        if reply.status != HTTPStatus.UNAUTHORIZED or not same_server(reply.url, self._base):
            return reply
        challenge = reply.headers.get("WWW-Authenticate", "")
        bearer = challenge.lower().startswith("bearer")
        self._authorization = await self._token(challenge) if bearer else self._login.basic
        return await get()

    async def _token(self, challenge: str) -> str:
        fields = {key.lower(): value for key, value in re.findall(r'(\w+)="([^"]*)"', challenge)}
        service = fields.get("service", "")
        scope = f"repository:{self._reference.url.path[1:]}:pull"
        realm = follow(self._base, fields.get("realm", "")).update_query(service=service, scope=scope)
        trusted = same_server(realm, self._base) or self._keyring.trusts(realm)
        if self._login.basic and not trusted:
            self._login = replace(self._login, username="", password="", withheld=shown(realm))
        body = (await self._web.get(realm, self._login, self._login.basic)).content(self._login)
        token = _field(body, "token") or _field(body, "access_token")
        if not isinstance(token, str):
            raise TransientError(f"{shown(realm)} gave no token")
        return f"Bearer {token}"


def _field(body: bytes, key: str) -> Json:
    try:
        return dig(orjson.loads(body), key)
    except orjson.JSONDecodeError:
        raise TransientError("the registry's answer is not JSON") from None


def _list_field(body: bytes, key: str) -> list[Json]:
    return found if isinstance(found := _field(body, key), list) else []
