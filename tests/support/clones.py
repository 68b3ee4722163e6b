"""Clones of the tests' repositories."""

from tests.support.repo import Repo


class Clone(Repo):
    def __init__(self, origin, path, url=None):
        """`url` is how the remote is spelt afterwards."""
        self.path, self.url = path, path.as_uri()
        origin.git("clone", origin.path, path)
        if url:
            self.git("remote", "set-url", "origin", url)
