import pytest

from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.sources.source import fetch_once
from tests.sources.reading import files, git_repo
from tests.support.git_servers import HttpServer, basic
from tests.support.wait import until

LOGIN = {"gitcredential": {"username": b"ada", "password": b"hunter2"}}


def link(parent, path, url, commit):
    (parent.path / path).mkdir(parents=True, exist_ok=True)
    parent.git("update-index", "--add", "--cacheinfo", f"160000,{commit},{path}")
    if url:
        parent.git("config", "-f", ".gitmodules", f"submodule.{path}.path", path)
        parent.git("config", "-f", ".gitmodules", f"submodule.{path}.url", url)
    parent.commit({"own/a": "1"})


@pytest.fixture
def library(make_repo):
    library = make_repo("library")
    library.commit({"b": "2"})
    return library


@pytest.mark.parametrize("transport", ["file", "http"])
def test_submodules_are_folders(transport, web, follow, repo, library, make_repo):
    web.logins = [basic("ada", "hunter2")]
    inner = make_repo("inner")
    link(library, "inner", "../inner", inner.commit({"c": "3"}))
    link(repo, "vendor/library", "../library", library.head)
    library.commit({"b": "newer"})
    poll = follow(repo.url if transport == "file" else web.url(repo), LOGIN)
    first = poll()
    assert (first.tree.read("vendor/library/b"), first.tree.read("vendor/library/inner/c")) == (b"2", b"3")
    web.requests.clear()
    assert poll() is first
    assert all(request.path.startswith("/repo/") for request in web.requests)

    link(repo, "vendor/library", None, library.head)
    assert (poll().tree.read("vendor/library/b"), first.tree.read("vendor/library/b")) == (b"newer", b"2")


def test_another_host_gets_no_credentials_and_its_outage_stays_local(web, started, follow, repo, library):
    web.logins = [basic("ada", "hunter2")]
    other = started(HttpServer(repo.path.parent))
    other.intercept = lambda request: (503, {}, b"")
    link(repo, "library", other.url(library), library.head)
    poll = follow(web.url(repo), LOGIN)
    broken = poll()
    assert broken.tree.read("own/a") == b"1" and poll() is broken
    with pytest.raises(TransientError, match=r"submodule 'library'.*HTTP 503"):
        broken.tree.listing("library")

    other.intercept = lambda request: None
    until(lambda: poll() is not broken)
    assert poll().tree.read("library/b") == b"2"
    assert not any(request.headers["Authorization"] for request in other.requests)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("{path}", "cannot name a path on this machine"),
        ("file://{path}", "cannot name a path on this machine"),
        ("../../../../../..{path}", "HTTP 404"),
        ("ssh://localhost:{port}{path}", "SSH keys go only to the repository's own host"),
        ("-oProxyCommand=false:x", "not a valid Git URL"),
        ("", "no URL in .gitmodules"),
    ],
)
def test_what_a_remote_repository_may_not_name(url, message, web, follow, repo, library):
    link(repo, "library", url.format(path=library.path, port=web.port), library.head)
    tree = follow(web.url(repo))().tree
    assert tree.read("own/a") == b"1"
    with pytest.raises(ReconcilerError, match=message):
        tree.listing("library")


def test_gitmodules_cannot_include_a_file_of_this_machine(web, follow, repo, library, tmp_path):
    link(repo, "library", "../library", library.head)
    (repo.path / ".gitmodules").rename(tmp_path / "included")
    repo.commit({".gitmodules": f"[include]\npath = {tmp_path}/included\n"})
    with pytest.raises(ReconcilerError, match=r"no URL in \.gitmodules"):
        follow(web.url(repo))().tree.listing("library")


def test_fetch_once(web, started, repo, library, run, git_cache):
    web.logins = [basic("ada", "hunter2")]
    other = started(HttpServer(repo.path.parent))
    old = library.head
    library.git("tag", "v1")
    library.commit({"b": "3"})

    def fetch(url, revision=""):
        return run(
            fetch_once(url, revision, repo=git_repo(web.url(repo)), secrets=LOGIN, cache_dir=git_cache)
        )

    found = [files(fetch(web.url(library), revision))["b"] for revision in ("", "main", "v1", old, old)]
    assert found == ["3", "3", "2", "2", "2"]
    assert files(fetch(other.url(library))) == {"b": "3"}
    assert not any(request.headers["Authorization"] for request in other.requests)
    for local in (library.url, str(library.path)):
        with pytest.raises(ReconcilerError, match=r"only network URLs|not a valid Git URL"):
            fetch(local)
