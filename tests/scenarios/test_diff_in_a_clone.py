"""`diff` in a clone compares the working copy with what its repository deployed."""

import base64
import json

import pytest

from reconciler.ledger import codec
from tests.support import objects as o
from tests.support.charts import PASSWORD
from tests.support.clones import Clone
from tests.support.fleets import Fleet, document
from tests.support.git_servers import HttpServer
from tests.support.repo import write_files

FILES = {
    "apps/web/fleet.yaml": "",
    "apps/web/web.yaml": o.config_map("web", colour="red"),
    "apps/web/cache.yaml": o.config_map("cache"),
    "apps/db/fleet.yaml": "",
    "apps/db/db.yaml": o.config_map("db"),
    "other/fleet.yaml": "",
    "other/other.yaml": o.config_map("other"),
}


def changes(done):
    assert done.returncode in (0, 1), done.stderr
    return [f"{d['action']} {d['name']} in {d['bundle']}" for d in json.loads(done.stdout)["differences"]]


@pytest.fixture
def clone(repo, tmp_path):
    repo.commit(FILES)
    return Clone(repo, tmp_path / "work")


@pytest.fixture
def sync(cli, namespace):
    def run(*arguments):
        assert cli("sync", *arguments, "--namespace", namespace).returncode == 0

    return run


@pytest.fixture
def diff(cli, namespace, clone):
    def run(*arguments, cwd=clone.path):
        return cli("diff", ".", *arguments, "--namespace", namespace, "-o", "json", cwd=cwd)

    return run


def test_a_feature_branch_shows_what_merging_would_do(repo, clone, sync, diff, server):
    with HttpServer(repo.path.parent) as remote:
        sync(remote.url(repo), "--name", "shop", "--path", "apps/*", "--branch", "main")
    clone.git("remote", "set-url", "origin", "git@127.0.0.1:someone/fork.git")
    clone.git("remote", "add", "upstream", f"git@127.0.0.1:{remote.url(repo).split('/', 3)[3]}")
    clone.git("switch", "--create", "feature")
    clone.commit({"apps/web/cache.yaml": None, "apps/new/a.yaml": o.config_map("new")})
    write_files(clone.path, {"apps/db/db.yaml": o.config_map("db", size="2")})
    mark = server.audit_mark()

    done = diff()

    assert changes(done) == [
        "update db in shop-apps-db",
        "create new in shop-apps-new",
        "delete cache in shop-apps-web",
    ]
    assert "lacks the deployed commit" not in done.stderr
    assert changes(diff(cwd=clone.path / "apps/web")) == ["delete cache in shop-apps-web"]
    assert server.writes(mark) == []


def test_a_worktree_that_is_behind_is_told_so(repo, clone, sync, diff, tmp_path):
    chart = {"apiVersion": "v2", "name": "random", "version": "1.0.0"}
    repo.commit({"apps/c/fleet.yaml": "", "apps/c/Chart.yaml": chart, "apps/c/templates/a.yaml": PASSWORD})
    clone.git("pull")
    repo.commit({"apps/db/more.yaml": o.config_map("more")})
    sync(repo.url, "--path", "apps")
    clone.git("worktree", "add", "-b", "old", tmp_path / "tree")

    done = diff(cwd=tmp_path / "tree")

    assert changes(done) == ["delete more in repo-apps-db"]
    assert f"lacks the deployed commit {repo.head[:10]}" in done.stderr


def test_several_repositories_are_named_with_the_option_that_chooses(repo, clone, sync, diff):
    sync(repo.url, "--name", "shop", "--path", "apps")
    sync(repo.url, "--name", "rest", "--path", "other")
    write_files(clone.path, {"other/other.yaml": o.config_map("other", a="1")})

    unclear = diff()

    assert unclear.returncode == 2
    assert "--name rest for rest" in unclear.stderr and "path apps" in unclear.stderr
    assert changes(diff("--name", "shop")) == []
    assert changes(diff(cwd=clone.path / "other")) == ["update other in rest-other"]


def test_a_folder_that_was_synced_stays_itself_and_other_clones_find_it(
    cli, repo, clone, sync, diff, tmp_path
):
    sync(clone.path)
    colleague = Clone(repo, tmp_path / "colleague")
    for each in (clone, colleague):
        each.git("switch", "--create", "feature")
        each.commit({"apps/web/cache.yaml": None})

    assert changes(diff()) == ["hold cache in work-apps-web"]
    assert changes(diff(cwd=colleague.path)) == ["delete cache in work-apps-web"]
    assert "bundle work-apps-web" in cli("plan", clone.path, "--base", "main").stdout


def test_a_ledger_that_does_not_record_its_paths_takes_them_from_the_option(
    repo, sync, diff, server, namespace
):
    sync(repo.url, "--path", "apps")
    [secret] = [each for each in server.list("Secret", namespace) if "ledger" in each.get("data", {})]
    head = codec.expand(base64.b64decode(secret["data"]["ledger"])) | {"writer": None}
    data = {"ledger": base64.b64encode(codec.compress(head)).decode()}
    server.patch("Secret", secret["metadata"]["name"], namespace, {"data": data})

    assert "give them with --path" in diff().stderr
    assert changes(diff("--path", "apps")) == []


def test_a_gitrepo_is_found_with_or_without_its_configuration(cli, repo, server, tmp_path):
    def only_for(**criteria):
        return {"targetCustomizations": [criteria | {"yaml": {"overlays": ["prod"]}}]}

    files = {
        "apps/web/fleet.yaml": only_for(clusterName="ams", clusterSelector={"matchLabels": {"env": "prod"}}),
        "apps/web/overlays/prod/web.yaml": o.config_map("web", colour="gold"),
        "apps/db/fleet.yaml": only_for(clusterGroup="all"),
        "apps/db/overlays/prod/db.yaml": o.config_map("db", size="9"),
    }
    repo.commit(FILES | files)
    fleet = Fleet(server, tmp_path, repo, {"ams": {"env": "prod"}})
    fleet.repo_spec = {"paths": ["apps"], "branch": "main"}
    fleet.extra = [document("ClusterGroup", "all", selector={})]
    fleet.write()
    assert cli("sync", "--config", fleet.path).returncode == 0
    clone = Clone(repo, tmp_path / "work")
    clone.git("switch", "--create", "feature")
    clone.commit({"apps/web/cache.yaml": None})

    def diff(*arguments):
        return cli("diff", *arguments, "-o", "json", cwd=clone.path)

    alone = diff(".", "--namespace", fleet.namespaces["ams"])
    assert [(d["cluster"], d["action"], d["name"]) for d in json.loads(alone.stdout)["differences"]] == [
        ("ams", "delete", "cache")
    ]
    assert alone.returncode == 2 and "bundle shop-apps-db: it depends on cluster groups" in alone.stderr
    assert changes(diff("--config", fleet.path)) == ["delete cache in shop-apps-web"]
    assert changes(diff("--config", fleet.path, "--fetch")) == []


def test_a_chosen_bundle_shows_what_it_shows_among_all(clone, repo, sync, diff):
    sync(repo.url)
    write_files(
        clone.path, {"apps/web/web.yaml": o.config_map("web", colour="blue"), "other/other.yaml": "kind: ["}
    )
    assert changes(diff("--bundle", "*WEB")) == ["update web in repo-apps-web"]

    clone.git("checkout", ".")
    clone.git("mv", "apps/web/cache.yaml", "apps/db")
    write_files(clone.path, {"other": None})
    assert changes(diff("--bundle", "*web")) == []
    assert changes(diff("--bundle", "*db")) == []
    assert changes(diff("--bundle", "repo-other")) == ["delete other in repo-other"]
    assert "did you mean repo-apps-web?" in diff("--bundle", "web").stderr
