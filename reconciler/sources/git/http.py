"""Git's smart HTTP protocol, with our own rules for credentials and redirects."""

from collections.abc import Callable
from typing import Any
from urllib.parse import urljoin

from dulwich.client import AbstractHttpGitClient
from urllib3 import BaseHTTPResponse

from reconciler.api.errors import TransientError
from reconciler.sources import urls
from reconciler.sources.git import github_app
from reconciler.sources.git.call import Call
from reconciler.sources.git.credentials import APP_KEYS, Credentials
from reconciler.sources.git.web import Web, basic

_MOST_REDIRECTS = 5
_REMEDIES = {
    401: "the server wants other credentials; check the username and the password or token",
    403: "access is denied; check that the credentials may read this repository",
    404: "there is no such repository, or the credentials may not see it",
    407: "the proxy wants other credentials",
}


class HttpClient(AbstractHttpGitClient):
    def __init__(self, address: urls.Address, credentials: Credentials, call: Call) -> None:
        super().__init__(str(address), quiet=True)
        self._address, self._credentials, self._call = address, credentials, call
        self._web = Web(credentials, call)
        self._logins: list[str] | None = None

    def close(self) -> None:
        self._web.close()

    def _get_url(self, path: str | bytes) -> str:
        return self._base_url

    def _http_request(
        self, url: str, headers: dict[str, str] | None = None, data: Any = None, raise_for_status: bool = True
    ) -> tuple[Any, Callable[[int], bytes]]:
        final, response = self._follow(url, headers or {}, data)
        if response.status != 200:
            if response.status == 401:
                github_app.forget(self._credentials)
            remedy = _REMEDIES.get(response.status, "the server or a proxy is failing")
            raise TransientError(f"HTTP {response.status}: {remedy}")
        content_type = response.headers.get("Content-Type", "")
        if not content_type.startswith("application/x-git-"):
            raise TransientError(
                "the answer is a web page or a plain file, not Git's smart HTTP; check the URL"
            )
        # dulwich looks for these two on the response.
        vars(response).update(content_type=content_type, redirect_location=final if final != url else "")
        return response, self._call.metered(response.read)

    def _follow(self, url: str, headers: dict[str, str], data: Any) -> tuple[str, BaseHTTPResponse]:
        for _ in range(_MOST_REDIRECTS + 1):
            response = self._send(url, headers, data)
            location = response.get_redirect_location()
            if not location:
                return url, response
            response.close()
            target = urljoin(url, location)
            if not target.startswith(("https://", url.partition("//")[0] + "//")):
                raise TransientError(f"refused a redirect to {urls.redact(target)}, which is not HTTPS")
            url = target
        raise TransientError("the server redirects in a loop")

    def _send(self, url: str, headers: dict[str, str], data: Any) -> BaseHTTPResponse:
        if not self._address.shares_credentials_with(urls.parse(url.partition("?")[0])):
            return self._web.request(url, headers, data)
        if self._logins is None:
            self._logins = self._possible_logins()
        while True:
            login = {"Authorization": self._logins[0]} if self._logins else {}
            response = self._web.request(url, headers | login, data)
            if response.status != 401 or len(self._logins) < 2:
                return response
            response.close()
            del self._logins[0]

    def _possible_logins(self) -> list[str]:
        get, home = self._credentials.get, self._credentials.home
        if self._address.password not in ("", home and home.password):  # The repository's content gave it.
            return [basic(self._address.user, self._address.password)]
        if any(map(get, APP_KEYS)):
            return [basic("x-access-token", github_app.token(self._address, self._credentials, self._web))]
        token = get("token").strip()
        anybody = "x-token-auth" if self._address.host == "bitbucket.org" else "x-access-token"
        if token:
            # Most hosts take a token as a password. Bitbucket Server's project tokens are bearer tokens.
            bearer = [f"Bearer {token}"] if token.isascii() and token.isprintable() else []
            return [basic(get("username") or anybody, token), *bearer]
        if get("username") or get("password"):
            return [basic(get("username") or anybody, get("password"))]
        return []
