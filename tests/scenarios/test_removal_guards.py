"""Removals that are held, where each guard begins, and the three ways to release them."""

import pytest

from tests.support import objects as o
from tests.support.bundles import chart, raw
from tests.support.fleets import Fleet
from tests.support.removals import ALLOW, alive, config_maps, held, synced, with_metadata
from tests.support.wait import until

DISPOSABLE = {"annotations": {ALLOW: "true"}}


@pytest.fixture
def sync(cli, app):
    return lambda *arguments, **options: synced(cli, *app.source, *arguments, **options)


def test_a_bundle_that_renders_nothing_keeps_its_objects_until_that_is_allowed(sync, repo, server, namespace):
    careful = o.config_map("careful", annotations={"argocd.argoproj.io/sync-options": "Prune=confirm"})
    repo.commit(raw("plain", *config_maps("p", 4), careful) | chart("chart", {"all": config_maps("c", 2)}))
    sync()
    before = alive(server, "ConfigMap", namespace)

    repo.commit(
        {"plain/objects.yaml": "# Nothing.\n", "chart/templates/all.yaml": "{{ if false }}x{{ end }}"}
    )
    reasons = held(sync())
    assert alive(server, "ConfigMap", namespace) == before
    assert reasons.keys() == before.keys() and "renders nothing" in reasons["p0"] and len(before) == 7

    repo.commit({"plain/fleet.yaml": {"allowEmpty": True}})
    assert held(sync()).keys() == {"careful", "c0", "c1"} == alive(server, "ConfigMap", namespace).keys()
    assert held(sync("--approve")) == {} == alive(server, "ConfigMap", namespace)


def test_a_repository_with_no_bundle_left_keeps_its_objects_and_a_revert_takes_them_back(
    sync, repo, server, namespace
):
    files = raw("a", o.config_map("a")) | raw("b", o.config_map("b"), o.config_map("scrap", **DISPOSABLE))
    repo.commit(files)
    sync()
    before = alive(server, "ConfigMap", namespace)
    del before["scrap"]

    repo.commit({"a": None, "b": None, "README.md": "Moved."})
    assert held(sync(status=1)) == dict.fromkeys("ab", "the repository yields no bundle")
    assert alive(server, "ConfigMap", namespace) == before

    repo.commit(files)
    assert held(sync("--approve")) == {}
    assert alive(server, "ConfigMap", namespace).items() >= before.items()


def test_removing_more_than_ten_and_more_than_half_is_held(app, cli, server, namespace):
    def left_after(count, **metadata):
        app.commit(*config_maps("m", count, **metadata))
        until(
            lambda: (
                (t := app.daemon.targets()[0])["commit"] == app.repo.head
                and (t["state"] == "Ready" or t["held"])
            )
        )
        return len(alive(server, "ConfigMap", namespace))

    app.commit(*config_maps("m", 22))
    app.run()
    assert left_after(11) == 11  # Only half.
    assert left_after(1) == 1  # Only ten.
    assert left_after(21) == 21
    assert left_after(10) == 21
    assert "more than half" in held(app.daemon.status())["m20"]
    assert 'reconciler_held_objects{repo="repo"} 11.0' in app.daemon.metrics()

    assert cli("approve", "--yes").returncode == 0
    until(lambda: len(alive(server, "ConfigMap", namespace)) == 10)

    assert left_after(21, **DISPOSABLE) == 21
    assert left_after(1, **DISPOSABLE) == 1


def test_an_approval_covers_only_what_was_shown(app, cli, server, namespace):
    anchor = o.config_map("anchor")
    app.commit(anchor, o.pvc("first"), o.pvc("second"), o.pvc("third"), o.pvc("scratch", **DISPOSABLE))
    app.run(state="NotReady")
    app.commit(anchor, o.pvc("third"))
    until(lambda: held(app.daemon.status()).keys() == {"first", "second"})
    shown = {each["name"]: each["id"] for each in app.daemon.targets()[0]["held"]}

    app.commit(anchor)
    copy = app.get("PersistentVolumeClaim", "second")
    app.patch("PersistentVolumeClaim", "second", {"metadata": {"finalizers": None}})
    app.daemon.stop()
    app.delete("PersistentVolumeClaim", "second")
    server.create(with_metadata(copy, uid=None, resourceVersion=None))  # As a restore from a backup would.
    app.daemon.start()
    until(lambda: held(app.daemon.status()).keys() == {"first", "second", "third"})

    assert cli("approve", "--yes", "--id", shown["second"]).returncode == 1
    assert cli("approve", "--yes", "--id", shown["first"]).returncode == 0
    until(lambda: alive(server, "PersistentVolumeClaim", namespace).keys() == {"second", "third"})


def test_sync_approve_leaves_what_a_newer_commit_added_to_the_held_removals(app, sync, server, namespace):
    anchor = o.config_map("anchor")
    app.sync(anchor, o.pvc("shown"), o.pvc("later"))
    assert "shown" in app.sync(anchor, o.pvc("later"))

    app.commit(anchor)
    assert held(sync("--approve")) == {"later": "deleting this kind destroys data"}
    assert alive(server, "PersistentVolumeClaim", namespace).keys() == {"later"}


def test_a_bundle_that_loses_most_of_its_clusters_stays_on_them_until_approved(
    cli, daemon, repo, server, tmp_path
):
    fleet = Fleet(server, tmp_path, repo, {f"c{number}": {"env": "prod"} for number in range(10)})
    fleet.repo_spec = {"targets": [{"clusterSelector": {"matchLabels": {"env": "prod"}}}]}
    repo.commit({"app.yaml": o.config_map("app", version="1")})

    def select(numbers):
        fleet.labels = {f"c{n}": {"env": "prod" if n in numbers else "prdo"} for n in range(10)}
        fleet.write()

    def present():
        return {int(cluster[1]) for cluster, version in fleet.versions().items() if version}

    def holding():
        return sum(bool(target["held"]) for target in running.targets())

    select(range(10))
    running = daemon("--config", fleet.path)
    until(lambda: len(present()) == 10)
    uid = fleet.get("c9")["metadata"]["uid"]

    select([])
    until(lambda: holding() == 10)
    assert len(present()) == 10 and "half of its clusters" in held(running.status())["app"]
    select(range(10))
    until(lambda: {target["state"] for target in running.targets()} == {"Ready"})
    assert fleet.get("c9")["metadata"]["uid"] == uid

    select(range(5))  # Only half.
    until(lambda: present() == set(range(5)))
    select(range(5, 10))  # Others take their place.
    until(lambda: present() == set(range(5, 10)))
    select([5, 6])
    until(lambda: holding() == 3)
    assert cli("approve", "--yes", "--cluster", "c7").returncode == 0
    until(lambda: present() == {5, 6, 8, 9})
    running.stop()
    synced(cli, "--config", fleet.path, "--approve")
    assert present() == {5, 6}


def test_after_a_change_of_branch_or_paths_what_is_no_longer_rendered_is_held(sync, repo, server, namespace):
    repo.commit(raw("a", o.config_map("a"), o.config_map("on-main")) | raw("b", o.config_map("b")))
    sync("--name", "shop", "--branch", "main")
    before = alive(server, "ConfigMap", namespace)
    repo.git("switch", "--create", "next")
    repo.commit(raw("a", o.config_map("a")))

    assert held(sync("--name", "shop", "--branch", "next")).keys() == {"on-main"}
    reasons = held(sync("--name", "shop", "--branch", "next", "--path", "a"))
    assert reasons.keys() == {"on-main", "b"} and "branch or paths" in reasons["b"]
    assert alive(server, "ConfigMap", namespace) == before
