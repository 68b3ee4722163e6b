"""Verifies and parses the push webhooks of Git hosts. A webhook is only ever a reason to poll."""

import base64
import binascii
import contextlib
import hmac
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

import orjson

from reconciler.api import limits
from reconciler.api.config import GitRepo, SecretData
from reconciler.api.data import Json, dig
from reconciler.api.errors import UsageError
from reconciler.sources import urls
from reconciler.sources.git.credentials import text
from reconciler.sources.git.revisions import HEADS, TAGS, Wanted

MAX_BODY_BYTES = 25 * limits.MIB  # GitHub sends nothing larger.

# A header that marks a provider -> the Secret's keys for it. Gitea also sends Gogs's and GitHub's headers.
_SECRET_KEYS = {
    "x-github-event": ("github",),
    "x-gitlab-event": ("gitlab",),
    "x-gitea-event": ("gitea", "gogs"),
    "x-gogs-event": ("gogs",),
    "x-hook-uuid": ("bitbucket",),
    "x-event-key": ("bitbucket-server",),
}
# Header -> what stands before the body's HMAC-SHA256 in it.
_SIGNATURES = {
    "x-hub-signature-256": b"sha256=",
    "x-hub-signature": b"sha256=",
    "x-gitea-signature": b"",
    "x-gogs-signature": b"",
}
_PUSH_EVENTS = {
    "x-github-event": ("push",),
    "x-gitlab-event": ("Push Hook", "Tag Push Hook", "System Hook"),
    "x-gitea-event": ("push",),
    "x-gogs-event": ("push",),
    "x-event-key": ("repo:push", "repo:refs_changed", "mirror:repo_synchronized"),
}
_SYSTEM_PUSHES = ("push", "tag_push", "repository_update")
# Where payloads keep things. `*` is every item of a list.
_URL_FIELDS = (
    "repository.html_url", "repository.clone_url", "repository.ssh_url",  # GitHub, Gitea, Gogs
    "project.web_url", "project.git_http_url", "project.git_ssh_url",  # GitLab
    "repository.links.html.href", "repository.links.clone.*.href",  # Bitbucket Cloud, Server
    "resource.repository.remoteUrl", "resource.repository.sshUrl",  # Azure DevOps
)  # fmt: skip
_REF_FIELDS = ("ref", "changes.*.ref", "changes.*.ref.id", "changes.*.refId", "resource.refUpdates.*.name")
_MOST_URLS = 20


@dataclass(frozen=True, slots=True)
class Push:
    repositories: frozenset[str]  # One that starts with `/` is a path on any host.
    refs: frozenset[str]  # Empty if the sender did not say.

    def concerns(self, repo: GitRepo) -> bool:
        wanted = Wanted.by(repo)
        identity = _loose_identity(repo.spec.repo)
        paths = tuple(name for name in self.repositories if name.startswith("/"))
        if wanted.commit or not (identity in self.repositories or identity.endswith(paths)):
            return False
        # Only the remote knows which branch is its default.
        names = [HEADS if name == "HEAD" else name for name in wanted.refs]
        below = tuple(name for name in names if name.endswith("/"))
        return not self.refs or any(ref in names or ref.startswith(below) for ref in self.refs)


def verify(headers: Mapping[str, str], body: bytes, secret: SecretData) -> bool:
    """Tells whether the sender knows the secret. The body is hashed, and not parsed."""
    sent = {name.lower(): value.encode(errors="replace") for name, value in headers.items()}
    names = {"token", *(key for header, keys in _SECRET_KEYS.items() if header in sent for key in keys)}
    keys = {key for name in names for key in _spellings(secret.get(name, b""))}
    pairs = [pair for key in keys for pair in _proofs(sent, body, key)]
    user = text(secret.get("azure-username", b"")).strip().encode()
    pairs += [
        (_basic_credentials(sent), user + b":" + key) for key in _spellings(secret.get("azure-password", b""))
    ]
    return sum(hmac.compare_digest(given, expected) for given, expected in pairs) > 0


def pushed(headers: Mapping[str, str], body: bytes) -> Push | None:
    """Parses a body that `verify` accepted. Returns None for a ping, another event, or nonsense."""
    sent = {name.lower(): value for name, value in headers.items()}
    events = [sent[header] in pushes for header, pushes in _PUSH_EVENTS.items() if header in sent]
    if (events and not any(events)) or len(body) > MAX_BODY_BYTES:
        return None
    payload = _payload(body)
    if not events and dig(payload, "eventType") != "git.push":  # Azure DevOps says it in the body.
        return None
    if sent.get("x-gitlab-event") == "System Hook" and dig(payload, "event_name") not in _SYSTEM_PUSHES:
        return None
    repositories = frozenset(filter(None, map(_loose_identity, _texts(payload, _URL_FIELDS)[:_MOST_URLS])))
    key_and_slug = _texts(payload, ("repository.project.key", "repository.slug"))
    if not repositories and len(key_and_slug) == 2:  # An older Bitbucket Server sends no URL.
        repositories = frozenset({"/" + "/".join(key_and_slug).lower()})
    refs = frozenset((*_texts(payload, _REF_FIELDS), *_bitbucket_refs(payload)))
    return Push(repositories, refs) if repositories else None


def _spellings(saved: bytes) -> set[bytes]:
    """Returns a secret as saved and as trimmed: a file often ends in a newline that the provider lacks."""
    plain = text(saved).strip()
    if "\ufffd" in plain:  # Not text.
        return {saved}
    return {saved, plain.encode()} if plain else set()


def _proofs(sent: Mapping[str, bytes], body: bytes, key: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields pairs of what was sent and what somebody who knows `key` would send."""
    if signed := _SIGNATURES.keys() & sent.keys():
        signature = hmac.digest(key, body, "sha256").hex().encode()
        yield from ((sent[header].lower(), _SIGNATURES[header] + signature) for header in signed)
    yield sent.get("x-gitlab-token", b""), key
    yield _basic_credentials(sent).partition(b":")[2], key
    if "x-hook-uuid" in sent and key.strip(b"{}"):  # Bitbucket shows it in braces, and sends it without.
        yield sent["x-hook-uuid"].strip(b"{}"), key.strip(b"{}")
    if "webhook-signature" in sent and key.startswith(b"whsec_"):  # GitLab's signing token.
        message = b".".join((sent.get("webhook-id", b""), sent.get("webhook-timestamp", b""), body))
        if decoded := _decode(key.removeprefix(b"whsec_")):
            expected = b"v1," + base64.b64encode(hmac.digest(decoded, message, "sha256"))
            yield from ((given, expected) for given in sent["webhook-signature"].split())


def _basic_credentials(sent: Mapping[str, bytes]) -> bytes:
    scheme, _, encoded = sent.get("authorization", b"").partition(b" ")
    return _decode(encoded) if scheme.lower() == b"basic" else b""


def _decode(encoded: bytes) -> bytes:
    try:
        return base64.b64decode(encoded)
    except binascii.Error:
        return b""


def _payload(body: bytes) -> Json:
    if body.startswith(b"payload="):  # The form encoding of GitHub, Gitea and Gogs.
        body = unquote_to_bytes(body.removeprefix(b"payload=").partition(b"&")[0].replace(b"+", b" "))
    try:
        return orjson.loads(text(body))
    except orjson.JSONDecodeError:
        return None


def _find(payload: Json, field: str) -> list[Json]:
    found = [payload]
    for step in field.split("."):
        if step == "*":
            found = [item for value in found if isinstance(value, list) for item in value]
        else:
            found = [dig(value, step) for value in found]
    return found


def _texts(payload: Json, fields: Iterable[str]) -> list[str]:
    return [value for field in fields for value in _find(payload, field) if isinstance(value, str)]


def _bitbucket_refs(payload: Json) -> Iterator[str]:
    for state in (*_find(payload, "push.changes.*.new"), *_find(payload, "push.changes.*.old")):
        if isinstance(name := dig(state, "name"), str):
            yield (TAGS if dig(state, "type") in ("tag", "annotated_tag") else HEADS) + name


def _loose_identity(url: str) -> str:
    """Normalises a URL without its case or port, as hosts do. A match too many costs only one poll."""
    with contextlib.suppress(UsageError):
        if urls.is_url(url):
            return re.sub(r"^([^/]*):\d+/", r"\1/", urls.normalise(url)).lower()
    return ""
