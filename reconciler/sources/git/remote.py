"""The two things asked of a remote, whatever the transport, and its failures in plain words."""

import contextlib
import errno
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from dulwich.errors import HangupException, NotGitRepository
from dulwich.object_store import ObjectStoreGraphWalker
from dulwich.objects import ObjectID
from dulwich.refs import HEADREF

from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.sources import urls
from reconciler.sources.git import packs
from reconciler.sources.git.cache import Cache
from reconciler.sources.git.call import Call
from reconciler.sources.git.credentials import Credentials
from reconciler.sources.git.local import LocalRemote
from reconciler.sources.git.objects import children, read_commit, walk
from reconciler.sources.git.revisions import Refs

_REMEDIES = {
    "not our ref": "check the revision; an old server gives only the tips of branches and tags",
    "Host key verification failed": "put the server's key in known_hosts",
    "Permission denied (": "check ssh-privatekey, which can have no passphrase",
    "CERTIFICATE_VERIFY_FAILED": "check the host's name, or give its authority's certificate as caBundle",
}


class Remote(Protocol):
    def refs(self, names: Sequence[str]) -> Refs:
        """The ids of at least these refs, where they exist. A name ending in `/` means all below it."""

    def download(self, tip: str, cache: Cache) -> None:
        """Adds a commit or tag with its tree, and no history."""


def connect(address: urls.Address, credentials: Credentials, call: Call, scratch: Path) -> Remote:
    if address.scheme == "file":
        return LocalRemote(address.path, call)
    return _NetworkRemote(address, credentials, call, scratch)


class _NetworkRemote:
    def __init__(self, address: urls.Address, credentials: Credentials, call: Call, scratch: Path) -> None:
        from reconciler.sources.git.http import HttpClient
        from reconciler.sources.git.streams import DaemonClient, SshClient

        kind = {"ssh": SshClient, "git": DaemonClient}.get(address.scheme, HttpClient)
        self._client, self._call, self._scratch = kind(address, credentials, call), call, scratch

    def refs(self, names: Sequence[str]) -> Refs:
        with contextlib.closing(self._client):
            listed = self._client.get_refs(b"", ref_prefix=[name.encode() for name in names])
        ids = {name.decode(errors="replace"): id.decode() for name, id in listed.refs.items() if id}
        return Refs(ids, listed.symrefs.get(HEADREF, b"").decode(errors="replace"))

    def download(self, tip: str, cache: Cache) -> None:
        last = [ObjectID(read_commit(cache, known).id.encode()) for known in cache.tips[-1:]]
        # A server may wrongly count on our having more than one commit. Then ask for the whole tree.
        for have in (last, []) if last else ([],):
            oversized = self._receive(ObjectID(tip.encode()), have, cache)
            if oversized or _is_complete(tip, cache):
                return
        raise TransientError(f"the server sent only a part of {tip}")

    def _receive(self, tip: ObjectID, have: list[ObjectID], cache: Cache) -> bool:
        self._scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._scratch) as pack:
            walker = ObjectStoreGraphWalker(have, lambda _: [], shallow=set(have))
            try:
                self._client.fetch_pack(
                    b"", lambda refs, depth=None: [tip], walker, pack.write, depth=1, ref_prefix=[b"HEAD"]
                )
            except HangupException as error:
                if pack.tell() or error.stderr_lines:
                    raise
                raise TransientError(f"the server did not send {tip.decode()}; check the revision") from None
            finally:
                self._client.close()
            return packs.unpack(pack, cache, self._call)


def _is_complete(tip: str, cache: Cache) -> bool:
    def visit(id: str) -> Iterator[str]:
        return children(*cache.read(id)) if cache.is_new(id) else iter(())

    try:
        walk(tip, visit)
    except KeyError:
        return False
    return True


@contextlib.contextmanager
def explained(address: urls.Address, credentials: Credentials) -> Iterator[None]:
    """dulwich's errors share no base class, and a broken server can provoke any of Python's."""
    try:
        yield
    except ReconcilerError as error:
        kind = TransientError if isinstance(error, TransientError) else ReconcilerError
        raise kind(f"{address}: {error}") from None
    except Exception as error:
        words = _printable(_describe(error), credentials)
        remedy = next((f"; {remedy}" for sign, remedy in _REMEDIES.items() if sign in words), "")
        raise TransientError(f"{address}: {words}{remedy}") from None


def _describe(error: BaseException) -> str:
    if isinstance(error, NotGitRepository):
        return "there is no Git repository here"
    if isinstance(error, HangupException):
        said = b" ".join(error.stderr_lines[-4:] if error.stderr_lines else [])
        return said.decode(errors="replace") or "the server hung up"
    if isinstance(error, TimeoutError):
        return "the server took too long"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "the Git cache cannot grow; free some space in the state directory"
    if error.__cause__ and type(error).__module__.startswith("urllib3"):
        through = "through the proxy: " if type(error).__name__ == "ProxyError" else ""
        return through + _describe(error.__cause__)
    return str(error) or type(error).__name__


def _printable(words: str, credentials: Credentials) -> str:
    """A server may repeat what it was sent, and chooses what else it says."""
    for secret in filter(None, map(credentials.get, ("password", "token"))):
        words = words.replace(secret, "***")
    return " ".join("".join(c if c.isprintable() else " " for c in words[:500]).split()).rstrip(".")
