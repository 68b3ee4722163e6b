import asyncio
import contextlib
import os

import pytest

from reconciler.sources.source import open_source
from tests.sources.reading import git_repo
from tests.support.git_servers import GitDaemon, HttpServer, SshServer


@pytest.fixture
def run():
    """Runs a coroutine, always on the same loop."""
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def git_cache(tmp_path):
    return tmp_path / "state" / "git"


@pytest.fixture
def follow(run, git_cache):
    """Opens a source, and returns its `poll` as a plain function. Keywords are those of a GitRepo's spec."""
    opened = []

    def start(url, secrets=None, ignore=(), **spec):
        source = open_source(git_repo(url, **spec), lambda: secrets or {}, git_cache, ignore)
        opened.append(source)

        def poll():
            return run(source.poll())

        poll.source = source
        return poll

    yield start
    for source in opened:
        run(source.close())


@pytest.fixture
def started(monkeypatch):
    """Keeps a server up until the test ends."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def web(started, tmp_path):
    return started(HttpServer(tmp_path / "repos"))


@pytest.fixture(params=["file", "http", "http-v0", "git", "ssh", "ssh-v0"])
def anywhere(request, started, follow, repo, tmp_path):
    """Follows `repo` over each transport and protocol version in turn."""
    transport, _, old = request.param.partition("-")
    if transport == "file":
        return lambda **spec: follow(repo.url, **spec)
    if transport == "ssh":
        sshd = started(SshServer(tmp_path / "sshd", protocol_2=not old))
        return lambda **spec: follow(sshd.url(repo), {"gitcredential": sshd.secret}, **spec)
    root = repo.path.parent
    server = started(GitDaemon(root) if transport == "git" else HttpServer(root, protocol_2=not old))
    return lambda **spec: follow(server.url(repo), **spec)
