import pytest

from reconciler.api.errors import InputError, ReconcilerError
from reconciler.render.job import Access
from tests.support.chart_servers import BASIC, PASSWORD, USER, access, chart_files, under
from tests.support.git_servers import HttpServer, SshServer


def test_private_repository_by_branch_tag_and_commit(runner, repo):
    needs = [{"name": "db", "repository": "file://../db"}]
    files = under("charts/app", chart_files(dependencies=needs)) | under("charts/db", chart_files(name="db"))
    first = repo.commit(files)
    repo.git("tag", "v1.0.0")
    repo.commit(under("charts/db", chart_files(name="db", version="2.0.0")))
    with HttpServer(repo.path.parent, tls=True, logins=[BASIC]) as server:
        secret = {"username": USER, "password": PASSWORD, "cacerts": server.ca.decode()}
        given = access(secret, helmRepoURLRegex=server.origin)
        for ref, version, floating in (
            ("", "2.0.0", True),
            ("v1.0.0", "1.0.0", False),
            (first, "1.0.0", False),
        ):
            helm = {"chart": f"git::{server.url(repo)}//charts/app?ref={ref}"}
            assert runner.versions(helm=helm, given=given) == {"app": "1.0.0", "db": version}
            chart = runner.load(helm=helm, given=given)
            assert (chart.floating, chart.reads) == (floating, set())
        with pytest.raises(InputError, match=r"no Chart\.yaml"):
            runner.load(helm={"chart": f"git::{server.url(repo)}//nothing"}, given=given)

        # Neither the Helm Secret without a pattern, nor the bundle's Git password, goes to this host.
        server.requests.clear()
        git_secret = {"username": USER.encode(), "password": PASSWORD.encode()}
        with pytest.raises(ReconcilerError, match=r"shop/fleet\.yaml: chart"):
            runner.load(helm=helm, given=access(secret, {"gitcredential": git_secret}))
        assert {request.headers["Authorization"] for request in server.requests} == {None}
    assert runner.versions(helm=helm, given=given)["db"] == "1.0.0"


def test_ssh_needs_a_key_that_is_meant_for_the_host(runner, repo, tmp_path):
    repo.commit(chart_files())
    with SshServer(tmp_path / "sshd") as server:
        helm = {"chart": f"git::{server.url(repo)}"}
        secrets = {"helm": server.secret}
        trusted = Access(access(helmRepoURLRegex=f"ssh://127.0.0.1:{server.port}/").repo, secrets)
        assert runner.versions(helm=helm, given=trusted) == {"app": "1.0.0"}
        with pytest.raises(ReconcilerError, match="SSH keys go only to"):
            runner.load(helm=helm, given=Access(access().repo, secrets))
