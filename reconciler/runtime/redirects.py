"""Decides where a server's redirects and links may lead, for blocking and asynchronous clients alike."""

import contextlib
from collections.abc import Mapping

from yarl import URL

MOST = 5
_STATUSES = {301, 302, 303, 307, 308}


class UnsafeLink(Exception):
    """A link is invalid, or would give up TLS."""


class TooMany(Exception):
    """A request was redirected more than MOST times."""


class Chain:
    """Tracks one request through its redirects. The client asks for `url` until `follow` returns False."""

    def __init__(self, url: URL) -> None:
        self.url = url
        self.hops = 0

    def follow(self, status: int, headers: Mapping[str, str]) -> bool:
        """Moves `url` on if the answer is a redirect. Raises UnsafeLink or TooMany."""
        if status not in _STATUSES or not headers.get("Location"):
            return False
        self.url = resolve(self.url, headers["Location"])
        self.hops += 1
        if self.hops > MOST:
            raise TooMany
        return True


def resolve(base: URL, link: str, *, downgrade: bool = False) -> URL:
    """Returns where a link leads. It is taken as written, since signed URLs do not survive requoting."""
    with contextlib.suppress(ValueError):
        url = base.join(URL(link, encoded=link.isascii() and " " not in link))
        if url.host and url.scheme in ("https", "http" if downgrade else base.scheme):
            return url.with_user(None)
    raise UnsafeLink
