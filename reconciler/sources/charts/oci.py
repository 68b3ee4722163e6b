"""Pulls a chart from an OCI registry."""

import hashlib
import re
from dataclasses import replace
from http import HTTPStatus

import orjson
from yarl import URL

from reconciler.api.data import Json, dig
from reconciler.api.errors import TransientError
from reconciler.runtime.proxies import is_loopback
from reconciler.sources.charts.logins import Keyring, Login
from reconciler.sources.charts.reference import Reference, shown
from reconciler.sources.charts.versions import choose
from reconciler.sources.charts.web import NotTls, Reply, Web, follow, same_server

_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_LAYERS = ("application/vnd.cncf.helm.chart.content.v1.tar+gzip", "application/tar+gzip")
_MOST_PAGES = 200


class Registry:
    """One pull's conversation."""

    def __init__(self, web: Web, reference: Reference, login: Login, keyring: Keyring) -> None:
        self._web, self._reference, self._login, self._keyring = web, reference, login, keyring
        url = reference.url
        self._base = URL.build(
            scheme="http" if login.plain_http else "https",
            host="registry-1.docker.io" if url.host == "docker.io" else url.host or "",
            port=url.explicit_port,
            path=f"/v2{url.path}/",
        )
        self._authorization = ""

    async def find_layer(self) -> str:
        """The SHA-256 of the chart's archive."""
        pinned = self._reference.sha256
        name = f"sha256:{pinned}" if pinned else await self._tag()
        manifest = (await self._get(f"manifests/{name}", accept=_MANIFEST)).content(self._login)
        if pinned and hashlib.sha256(manifest).hexdigest() != pinned:
            raise TransientError("the registry's manifest does not match its digest")
        for layer in _list(manifest, "layers"):
            digest = re.fullmatch(r"sha256:([0-9a-f]{64})", str(dig(layer, "digest")))
            if digest and dig(layer, "mediaType") in _LAYERS:
                return digest[1]
        raise self._reference.error("this is not a Helm chart", remedy="publish it with `helm push`")

    async def download(self, sha256: str) -> bytes:
        return (await self._get(f"blobs/sha256:{sha256}", archive=True)).content(self._login)

    async def _tag(self) -> str:
        """A tag cannot hold `+`, so helm writes `_`."""
        version: str | None = self._reference.version
        if not self._reference.pinned:
            version = await choose({tag.replace("_", "+") for tag in await self._tags()}, self._reference)
        if version is None or not re.fullmatch(r"\w[\w.+-]*", version):
            raise TransientError(f"no tag matches version {self._reference.version or '*'}")
        return version.replace("+", "_")

    async def _tags(self) -> list[str]:
        tags, link = [], "tags/list"
        for _ in range(_MOST_PAGES):
            reply = await self._get(link)
            tags += [str(tag) for tag in _list(reply.content(self._login), "tags")]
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
        query = {
            "service": fields.get("service", ""),
            "scope": f"repository:{self._reference.url.path[1:]}:pull",
        }
        realm = follow(self._base, fields.get("realm", "")).update_query(query)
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


def _list(body: bytes, key: str) -> list[Json]:
    return found if isinstance(found := _field(body, key), list) else []
