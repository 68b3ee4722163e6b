"""Keeps one repository's ledger in Secrets: immutable slices, and one head that names them."""

import asyncio
import base64
import contextlib
import logging
import re
import secrets
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Literal

from reconciler.concurrency.tasks import together
from reconciler.converge.ledger import codec as form
from reconciler.kube.client import METADATA, METADATA_LIST, Client
from reconciler.kube.discovery import SECRETS
from reconciler.kube.errors import ApiError
from reconciler.model import decisions
from reconciler.model.annotations import LEDGER_LABEL
from reconciler.model.data import Object, digest_bytes
from reconciler.model.errors import ReconcilerError, TransientError
from reconciler.model.ledger import Entry, Identity, Ledger

log = logging.getLogger(__name__)

NAME_PREFIX = "reconciler-ledger-"
HOME_NAMESPACE = "reconciler-system"
_SLICES_AT_ONCE = 8
_SLICE_SUFFIX = re.compile(r"\.[0-9a-f]{12}")


class Superseded(TransientError):
    def __init__(self) -> None:
        super().__init__("another process changed this repository's ledger at the same time")


@dataclass(frozen=True, slots=True)
class _Page:
    bundles: frozenset[str]
    slices: list[str]
    digest: str


class LedgerStore:
    """Not safe for concurrent calls: its owner takes turns."""

    def __init__(
        self,
        client: Client,
        namespace: str,
        identity: Identity,
        make_namespace: Callable[[], Awaitable[None]],
    ) -> None:
        self._client, self._namespace, self._identity = client, namespace, identity
        self._make_namespace = make_namespace
        self.head_name = NAME_PREFIX + identity.label
        self._saved = Ledger()
        self._version: str | None = None  # The head's resourceVersion.
        self._pages: list[_Page] = []
        self._litter: set[str] = set()  # Slices that no head can name once we have switched it.
        self._garbage: set[str] = set()  # Slices that no head can name.
        self._stale = False  # The cluster may not hold what `_saved` says.
        self.condition: Literal["missing", "damaged", "whole"] = "missing"  # As the last load found it.

    async def load(self) -> Ledger:
        query = {"labelSelector": f"{LEDGER_LABEL}={self._identity.label}"}
        listed = await self._client.list(SECRETS.path(self._namespace), query)
        found = {secret["metadata"]["name"]: secret for secret in listed}
        if head := found.get(self.head_name):
            self._saved, self._pages, whole = await asyncio.to_thread(self._read, head, found)
            self._version, self._stale = head["metadata"]["resourceVersion"], not whole
            self.condition = "whole" if whole else "damaged"
        else:
            self._saved, self._pages, self._version, self.condition = Ledger(), [], None, "missing"
        # Someone's backup of a Secret has the label too.
        self._litter = {name for name in found if _SLICE_SUFFIX.fullmatch(name.removeprefix(self.head_name))}
        self._litter -= self._slices()
        return self._saved

    async def head_version(self) -> str | None:
        head = await self._client.get(SECRETS.path(self._namespace, self.head_name), accept=METADATA)
        return head["metadata"]["resourceVersion"] if head else None

    async def versions(self) -> dict[str, str]:
        return await list_versions(self._client, self._namespace)

    def matches(self, versions: Mapping[str, str]) -> bool:
        return versions.get(self.head_name) == self._version and self._slices() <= versions.keys()

    def superseded_by(self, version: str | None) -> bool:
        return version not in (None, self._version)

    def note_survivors(self, names: Collection[str]) -> None:
        """Whatever someone has deleted is written again by the next save."""
        if self.head_name not in names:
            self._version = None
        lost = [page for page in self._pages if not all(name in names for name in page.slices)]
        self._pages = [page for page in self._pages if page not in lost]
        self._litter.update(name for page in lost for name in page.slices)
        self._stale = self._stale or bool(lost) or self._version is None

    async def save(self, ledger: Ledger) -> None:
        """Atomic, and free when nothing that matters has changed. Raises Superseded."""
        before = self._saved.entries
        changed = {n for n, entry in ledger.entries.items() if _matters(before.get(n), entry)}
        changed |= before.keys() - ledger.entries.keys()
        stale, self._stale = self._stale, True  # A write whose answer is lost may have landed.
        try:
            if not ledger.entries:
                await self._erase()
            elif stale or changed or _summary(ledger) != _summary(self._saved):
                await self._write_again_if_deleted(ledger, changed)
        except ApiError as error:
            if error.status == 409:
                raise Superseded from None
            kind = ReconcilerError if error.status < 429 else TransientError
            raise kind(
                f"cannot write the ledger in namespace {self._namespace}: {error.discreet()}"
            ) from None
        self._saved, self._stale = ledger, False

    async def sweep(self) -> None:
        """Separate from `save`, so that applies need not wait for it."""
        with contextlib.suppress(ReconcilerError):  # The next sweep carries on.
            for name in sorted(self._garbage):
                reply = await self._client.exchange("DELETE", SECRETS.path(self._namespace, name))
                if reply.status < 429:
                    self._garbage.remove(name)

    def _slices(self) -> set[str]:
        return {name for page in self._pages for name in page.slices}

    def _read(self, head_secret: Object, slices: Mapping[str, Object]) -> tuple[Ledger, list[_Page], bool]:
        """What cannot be read is unknown: it is rendered again, and nothing of it is ever pruned unasked."""
        try:
            head = read_head(head_secret)
            entries, stored_pages = form.decode_entries(head["entries"]), list(head["pages"])
            ledger = Ledger(
                entries=entries,
                commit=head["commit"],
                scope=head["scope"],
                size=head["size"],
                decisions=decisions.restored(head["decisions"]),
            )
        except form.UNREADABLE:
            log.warning("the ledger %s is damaged, and will be rebuilt from Git", self.head_name)
            return Ledger(), [], False
        pages = []
        for stored in stored_pages:
            try:
                data = b"".join(_content(slices[name]) for name in stored["slices"])
                if digest_bytes(data) != stored["digest"]:
                    raise ValueError
                page = form.decode_entries(form.expand(data))
            except form.UNREADABLE:
                log.warning("part of the ledger %s is lost, and will be rebuilt from Git", self.head_name)
                continue
            entries |= page
            pages.append(_Page(frozenset(page), stored["slices"], stored["digest"]))
        return ledger, pages, len(pages) == len(stored_pages)

    async def _write_again_if_deleted(self, ledger: Ledger, changed: set[str]) -> None:
        try:
            await self._write(ledger, changed)
        except ApiError as error:
            if error.status != 404 or self._version is None:
                raise
            self.note_survivors(())
            await self._write(ledger, changed)

    async def _write(self, ledger: Ledger, changed: set[str]) -> None:
        kept = [page for page in self._pages if page.bundles.isdisjoint(changed)]
        pages, contents, inline = await asyncio.to_thread(self._encode, ledger, kept)
        head = {
            "format": form.FORMAT,
            "repo": asdict(self._identity),
            "commit": ledger.commit,
            "scope": ledger.scope,
            "size": ledger.size,
            "decisions": decisions.stored(ledger.decisions),
            "pages": [{"slices": page.slices, "digest": page.digest} for page in (*kept, *pages)],
            "entries": form.embed(inline),
        }
        if self._version is None:
            await self._make_namespace()
        names = {name for name, _ in contents}
        self._garbage |= names  # Or each attempt that fails would leave its slices behind.
        for start in range(0, len(contents), _SLICES_AT_ONCE):
            await together(self._put(*piece) for piece in contents[start : start + _SLICES_AT_ONCE])
        self._garbage -= names  # From here on the head may name them, even if we never hear so.
        self._litter |= names
        written = await self._put(self.head_name, form.compress(head), self._version)
        self._switch(written["metadata"]["resourceVersion"], [*kept, *pages])

    def _encode(
        self, ledger: Ledger, kept: list[_Page]
    ) -> tuple[list[_Page], list[tuple[str, bytes]], Mapping[str, bytes]]:
        placed = frozenset[str]().union(*(page.bundles for page in kept))
        loose = {name: form.encode_entry(e) for name, e in ledger.entries.items() if name not in placed}
        rewritten = [
            {n: loose.pop(n) for n in sorted(page.bundles) if n in loose}
            for page in self._pages
            if page not in kept
        ]
        layout, inline = form.lay_out(rewritten, loose)
        pages, contents = [], []
        for page in layout:
            data = form.compress(form.embed(page))
            # Random names: a slice that one writer sweeps away is never one that another is about to name.
            pieces = [(f"{self.head_name}.{secrets.token_hex(6)}", piece) for piece in form.cut(data)]
            pages.append(_Page(frozenset(page), [name for name, _ in pieces], digest_bytes(data)))
            contents += pieces
        return pages, contents, inline

    async def _put(self, name: str, data: bytes, version: str | None = None) -> Object:
        metadata = {"name": name, "labels": {LEDGER_LABEL: self._identity.label}, "resourceVersion": version}
        secret = {
            "metadata": metadata,
            "type": LEDGER_LABEL,
            "immutable": name != self.head_name,
            "data": {"ledger": base64.b64encode(data).decode()},
        }
        path = SECRETS.path(self._namespace, name if version else "")
        return await self._client.send("PUT" if version else "POST", path, secret, accept=METADATA)

    async def _erase(self) -> None:
        if self._version is None:
            return
        options = {"preconditions": {"resourceVersion": self._version}}
        reply = await self._client.exchange("DELETE", SECRETS.path(self._namespace, self.head_name), options)
        if reply.status not in (200, 404):
            raise ApiError(reply.status, reply.body)
        self._switch(None, [])

    def _switch(self, version: str | None, pages: list[_Page]) -> None:
        self._litter |= self._slices()
        self._version, self._pages = version, pages
        self._garbage |= self._litter - self._slices()
        self._litter = set()


async def list_versions(client: Client, namespace: str) -> dict[str, str]:
    """The resourceVersion of every Secret of every ledger."""
    try:
        found = await client.list(
            SECRETS.path(namespace), {"labelSelector": LEDGER_LABEL}, accept=METADATA_LIST
        )
    except ApiError as error:
        if error.status != 403:
            raise
        raise ReconcilerError(
            f"{error}; grant it for the ledger, or confine the cluster with --namespace"
        ) from None
    return {secret["metadata"]["name"]: secret["metadata"]["resourceVersion"] for secret in found}


def read_head(secret: Object) -> Object:
    head = form.expand(_content(secret))
    if head["format"] > form.FORMAT:
        name = secret["metadata"]["name"]
        raise ReconcilerError(f"the ledger {name} has format {head['format']}; upgrade reconciler to read it")
    return head


def _content(secret: Object) -> bytes:
    return base64.b64decode(secret["data"]["ledger"])


def _summary(ledger: Ledger) -> object:
    return ledger.scope, ledger.size, ledger.decisions


def _matters(old: Entry | None, new: Entry) -> bool:
    """Other input with the same output is worth a write only for a chart, whose next render could differ."""
    if old is new:
        return False
    if old is None or new.origin.chart or old.origin.directory != new.origin.directory:
        return old != new
    return old != replace(new, origin=old.origin)
