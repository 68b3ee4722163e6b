"""Several bundles, repositories and processes on one cluster."""

from tests.support import objects as o
from tests.support.app import OURS
from tests.support.bundles import raw, until_message
from tests.support.fleets import Fleet, document
from tests.support.removals import alive, held, synced, waiting, with_metadata
from tests.support.wait import until


def test_two_daemons_with_equal_names_leave_each_other_alone_until_an_object_is_handed_over(
    cli, daemon, make_repo, server, namespace, tmp_path
):
    one, two = make_repo("one/shop"), make_repo("two/shop")
    contested = o.config_map("contested", owner="one")
    one.commit({"app.yaml": [o.config_map("one"), o.config_map("one-old"), contested]})
    two.commit({"app.yaml": [o.config_map("two")]})
    first = daemon(one.url, "--namespace", namespace, "--resync", "1s", state_dir=tmp_path / "first")
    second = daemon(two.url, "--namespace", namespace, "--resync", "1s")
    first.until_state("shop", "Ready", one.head)
    second.until_state("shop", "Ready", two.head)
    before = alive(server, "ConfigMap", namespace)

    first.until_state("shop", "Ready", one.commit({"app.yaml": [o.config_map("one"), contested]}))
    claim = two.commit({"app.yaml": [o.config_map("two"), o.config_map("contested", owner="two")]})
    assert first.status()["repos"][0]["id"] in second.until_state("shop", "ErrApplied", claim)["message"]
    assert server.get("ConfigMap", "contested", namespace)["data"] == {"owner": "one"}

    assert cli("approve", "--yes").returncode == 0
    second.until_state("shop", "Ready")
    assert second.status()["repos"][0]["id"] in first.until_state("shop", "ErrApplied")["message"]
    first.until_state("shop", "Ready", one.commit({"app.yaml": [o.config_map("one")]}))
    del before["one-old"]
    assert alive(server, "ConfigMap", namespace) == before
    assert server.get("ConfigMap", "contested", namespace)["data"] == {"owner": "two"}


def test_a_second_claim_within_a_repository_names_the_first_until_it_is_handed_over(cli, app):
    app.repo.commit(raw("z", o.config_map("z"), o.config_map("both", owner="z")))
    app.cli("sync")
    uid = app.uid("ConfigMap", "both")

    app.repo.commit(raw("a", o.config_map("a"), o.config_map("both", owner="a")))
    assert "bundle repo-z" in app.cli("sync", status=1)
    assert "bundle repo-z" in app.cli("sync", status=1)
    assert app.get("ConfigMap", "both", "data") == {"owner": "z"}

    assert "also declared by bundle repo-a" in app.cli("sync", "--approve", status=1)
    assert app.get("ConfigMap", "both", "data") == {"owner": "a"}
    app.repo.commit({"z": None, "rest.yaml": o.config_map("rest")})
    assert held(synced(cli, *app.source)) == {} and app.uid("ConfigMap", "both") == uid


def test_a_namespace_that_two_repositories_declare_goes_only_with_the_last(cli, make_repo, server, namespace):
    shared, repos = f"{namespace}-shared", {name: make_repo(f"{namespace}-{name}") for name in ("one", "two")}
    for name, repo in repos.items():
        files = {"namespace.yaml": o.namespace(shared)}
        repo.commit(files | {"rest.yaml": o.config_map(name, namespace)})
        synced(cli, repo.url)

    repos["one"].commit({"namespace.yaml": None})
    assert held(synced(cli, repos["one"].url, "--approve")) == {} and shared in alive(server, "Namespace")

    synced(cli, repos["two"].url)
    assert "-two-" in server.get("Namespace", shared)["metadata"]["labels"][OURS + "repo"]
    repos["two"].commit({"namespace.yaml": None})
    synced(cli, repos["two"].url, "--approve")
    assert shared not in alive(server, "Namespace")


def test_a_daemon_neither_undoes_nor_prunes_the_newer_commit_of_a_sync_beside_it(app, daemon, tmp_path):
    def in_group(number, name):
        return o.config_map(name, annotations={OURS + "deletion-group": str(number)})

    slow, back = with_metadata(in_group(1, "slow"), finalizers=["example.com/slow"]), in_group(2, "back")
    app.sync(o.config_map("app", version="1"), slow, back)
    uid = app.uid("ConfigMap", "back")
    app.commit(o.config_map("app", version="1"))
    running = daemon(*app.source, "--interval", "1h")
    until(lambda: "slow to go" in waiting(running.status()).get("back", ""))

    app.commit(o.config_map("app", version="1"), back)
    app.cli("sync", "--state-dir", tmp_path / "beside")
    app.patch("ConfigMap", "slow", {"metadata": {"finalizers": None}})
    running.until_state("repo", "Ready", app.repo.head)
    assert app.uid("ConfigMap", "back") == uid

    mark = app.server.audit_mark()
    app.commit(o.config_map("app", version="2"), back, o.config_map("new"))
    app.cli("sync", "--state-dir", tmp_path / "beside")
    running.until_state("repo", "Ready", app.repo.head)
    # The daemon may see the new ledger first and create `new` too. Undoing `app` would take two more writes.
    written = [r.name for r in app.server.writes(mark) if r.resource == "configmaps" and r.verb == "patch"]
    assert (set(written), written.count("app") <= 2) == ({"app", "new"}, True)
    assert not [r for r in app.server.writes(mark) if r.resource == "configmaps" and r.verb == "delete"]


def test_an_object_that_moves_between_two_gitrepos_of_one_url_is_handed_over(daemon, repo, server, tmp_path):
    fleet = Fleet(server, tmp_path, repo, {"east": {}})
    slow = {"repo": repo.url, "paths": ["b"], "targets": [{"clusterSelector": {}}], "pollingInterval": "3s"}
    fleet.repo_spec, fleet.extra = {"paths": ["a"]}, [document("GitRepo", "slow", **slow)]
    fleet.write()
    a, b, moving = map(o.config_map, ("a", "b", "moving"))
    repo.commit(raw("a", a, moving, o.config_map("old")) | raw("b", b))
    running = daemon("--config", fleet.path)
    until(lambda: fleet.get("east", "b") and fleet.get("east", "moving"))
    uid = fleet.get("east", "moving")["metadata"]["uid"]

    running.until_state("", "Ready", repo.commit(raw("a", a) | raw("b", b, moving)))

    metadata = fleet.get("east", "moving")["metadata"]
    assert (metadata["uid"], metadata["annotations"][OURS + "bundle"]) == (uid, "slow-b")
    assert fleet.get("east", "old") is None


def test_an_approval_does_not_delete_what_a_slower_gitrepo_is_about_to_take(
    cli, daemon, repo, server, tmp_path
):
    fleet = Fleet(server, tmp_path, repo, {"east": {}})
    slow = {"repo": repo.url, "paths": ["b"], "targets": [{"clusterSelector": {}}]}
    fleet.repo_spec = {"paths": ["a"]}
    fleet.extra = [document("GitRepo", "slow", disablePolling=True, **slow)]
    fleet.write()
    a, b, moving = map(o.config_map, ("a", "b", "moving"))
    repo.commit(raw("a/first", a) | raw("a/moving", moving) | raw("b/other", b))
    running = daemon("--config", fleet.path)
    running.until_state("", "Ready", repo.head)
    uid = fleet.get("east", "moving")["metadata"]["uid"]
    repo.commit({"a/moving": None} | raw("b/moving", moving))
    until(lambda: any(target["held"] for target in running.targets()))

    assert cli("approve", "--yes").returncode == 0

    until_message(running, "a-moving", "is not at this commit yet")
    fleet.extra = [document("GitRepo", "slow", **slow)]
    fleet.write()
    running.until_state("", "Ready", repo.head)
    assert fleet.get("east", "moving")["metadata"]["uid"] == uid
