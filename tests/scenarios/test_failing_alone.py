"""A bad file, remote or cluster is reported, costs no object, and delays nothing else."""

import shutil

from reconciler.sandbox.processes import free_port
from tests.support import objects as o
from tests.support.bundles import raw
from tests.support.fleets import Fleet, document
from tests.support.proxy import Proxy
from tests.support.removals import alive, synced
from tests.support.wait import until


def test_a_bad_file_an_unreachable_remote_and_a_dead_cluster_each_fail_alone(cli, repo, server, tmp_path):
    fleet = Fleet(server, tmp_path, repo, {"live": {}, "dead": {}})
    repo.commit(raw("good", o.config_map("app", version="1")) | raw("bad", o.config_map("bad")))
    synced(cli, "--config", fleet.path)
    before = fleet.get("live", "bad")

    nowhere = f"https://127.0.0.1:{free_port()}"
    fleet.cluster_specs["dead"] = {"kubeconfig": str(server.write_kubeconfig(tmp_path / "dead", url=nowhere))}
    fleet.extra = [document("GitRepo", "remote", repo=f"{nowhere}/a.git", targets=[{"clusterSelector": {}}])]
    fleet.write()
    repo.commit(raw("good", o.config_map("app", version="2")) | {"bad/objects.yaml": "a: b\nkind: [\n"})
    done = cli("sync", "--config", fleet.path, "--approve")

    assert done.returncode == 1
    for words in (
        "bundle shop-bad on live: bad/objects.yaml:",
        "repository remote: ",
        "cluster dead: cannot reach",
    ):
        assert f"error: {words}" in done.stderr
    assert fleet.versions() == {"live": "2", "dead": "1"} and fleet.get("live", "bad") == before


def test_drift_is_repaired_from_the_ledger_while_git_is_down_even_with_no_state(
    app, server, namespace, tmp_path
):
    app.repo.commit(raw("a", o.config_map("a", key="a")) | raw("b", o.secret("b")) | raw("c", o.service("c")))
    app.run()
    uids = app.uid("ConfigMap", "a"), app.uid("Service", "c")

    hidden = app.repo.path.rename(tmp_path / "hidden")
    until(lambda: app.daemon.status()["repos"][0]["error"])
    app.patch("ConfigMap", "a", {"data": {"key": "edited"}})
    app.until_data("a", {"key": "a"})

    app.daemon.kill()
    shutil.rmtree(app.daemon.state_dir)
    app.patch("ConfigMap", "a", {"data": {"key": "edited while stopped"}})
    app.delete("Secret", "b")
    app.daemon.start()
    app.until_data("a", {"key": "a"})
    until(lambda: app.get("Secret", "b"))

    hidden.rename(app.repo.path)
    until(lambda: not app.daemon.status()["repos"][0]["error"])
    assert uids == (app.uid("ConfigMap", "a"), app.uid("Service", "c"))


def test_a_commit_that_lands_while_the_cluster_is_away_is_pruned_afterwards(app, server, namespace):
    app.commit(o.config_map("stays"), o.config_map("goes"))
    with Proxy(server) as proxy:
        app.run("--kubeconfig", proxy.kubeconfig)
        uid = app.uid("ConfigMap", "stays")
        proxy.refuse()
        app.commit(o.config_map("stays"))
        app.daemon.until_state("repo", "ErrApplied")
        proxy.restore()
        app.until("Ready")
    assert alive(server, "ConfigMap", namespace) == {"stays": uid}


def test_a_rewritten_branch_is_followed_after_the_old_commit_has_gone(app, cli, server, namespace):
    app.commit(o.config_map("stays"), o.config_map("goes"))
    app.run("--branch", "main")  # The default branch is another for a moment, which would hold the deletion.
    old, uid = app.repo.head, app.uid("ConfigMap", "stays")

    app.repo.git("switch", "--orphan", "rewritten")
    app.commit(o.config_map("stays"))
    app.repo.git("branch", "--move", "--force", "main")
    app.repo.git("reflog", "expire", "--expire=now", "--all")
    app.repo.git("gc", "--prune=now")

    assert app.repo.git("cat-file", "--batch-check", input=old).endswith("missing")
    app.until("Ready")
    assert alive(server, "ConfigMap", namespace) == {"stays": uid}
    assert app.repo.head[:8] in cli("status").stdout


def test_a_link_out_of_the_repository_is_never_read_and_fails_only_its_bundle(
    cli, app, server, namespace, tmp_path
):
    (tmp_path / "outside.yaml").write_text(
        '{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "leak"}}'
    )
    files = raw("apps/inside", o.config_map("inside")) | raw("apps/outside", o.config_map("outside"))
    app.repo.commit(files | {"common/shared.yaml": o.config_map("shared")})
    (app.repo.path / "apps/inside/link.yaml").symlink_to("../../common/shared.yaml")
    (app.repo.path / "common/link.yaml").symlink_to(tmp_path / "outside.yaml")
    app.repo.commit()
    app.cli("sync", "--path", "apps")
    before = alive(server, "ConfigMap", namespace)

    (app.repo.path / "apps/outside/link.yaml").symlink_to(tmp_path / "outside.yaml")
    app.repo.commit()
    status = synced(cli, *app.source, "--path", "apps", status=1)

    assert [target["state"] for target in status["targets"]] == ["Ready", "ErrApplied"]
    assert alive(server, "ConfigMap", namespace) == before and before.keys() == {
        "inside",
        "outside",
        "shared",
    }
