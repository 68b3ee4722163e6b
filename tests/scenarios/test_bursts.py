"""Commits and edits of the configuration that come faster than the daemon can finish them."""

import itertools
import random

import pytest

from tests.support import objects as o
from tests.support.bundles import chart, document, raw
from tests.support.fleets import Fleet
from tests.support.proxy import Proxy
from tests.support.removals import alive, held
from tests.support.repo import write_files
from tests.support.wait import until

NAMES = [f"item-{number}" for number in range(8)]
ROUNDS = 15


def shuffle(repo, chance, version, *, prefix="", charts=False, options=None):
    """Commits the same objects, dealt out anew among bundles that come and go."""
    files = {path.name: None for path in repo.path.glob("bundle-*")}
    write_files(repo.path, files)
    bundles = {}
    for name in NAMES:
        bundles.setdefault(chance.randrange(5), []).append(o.config_map(prefix + name, version=str(version)))
    for number, objects in bundles.items():
        folder = f"bundle-{number}"
        as_chart = charts and number % 2
        write_files(
            repo.path,
            chart(folder, {"all": objects}, fleet=options)
            if as_chart
            else raw(folder, *objects, **options or {}),
        )
    return repo.commit()


def until_read(running, repo):
    """Waits only until the daemon has seen the commit, so that the next one finds it at work."""
    until(
        lambda: repo.head in [each["commit"] for each in running.status()["repos"]], describe=running.status
    )


def assert_unharmed(running, fleet, mark):
    writes = [write for cluster in fleet.namespaces for write in fleet.writes(mark, cluster)]
    assert [write for write in writes if write.verb == "delete" and write.resource != "secrets"] == []
    assert held(running.status()) == {}
    assert "Traceback" not in running.log and "internal error" not in running.log


@pytest.mark.parametrize("kind", ["raw", "charts", "staged"])
def test_objects_that_keep_moving_between_bundles_are_never_recreated(
    kind, daemon, repo, server, tmp_path, tools
):
    def uids():
        return [alive(server, "ConfigMap", namespace) for namespace in fleet.namespaces.values()]

    chance = random.Random(0)
    fleet = Fleet(server, tmp_path, repo, {"near": {}, "far": {}})
    staged = {"rolloutStrategy": {"partitions": [{"name": "canary", "clusterName": "far"}]}}
    how = {"charts": kind == "charts", "options": staged if kind == "staged" else None}
    with Proxy(server, delay=0.03) as proxy:
        fleet.cluster_specs["far"]["kubeconfig"] = str(proxy.kubeconfig)
        fleet.write()
        shuffle(repo, chance, 0, **how)
        running = daemon("--config", fleet.path, "--interval", "50ms")
        running.until_state("", "Ready", repo.head)
        before, mark = uids(), server.audit_mark()

        for version in range(1, ROUNDS + 1):
            shuffle(repo, chance, version, **how)
            until_read(running, repo)

        running.until_state("", "Ready", repo.head)
        assert_unharmed(running, fleet, mark)
    assert uids() == before
    assert {version for name in NAMES for version in fleet.versions(name).values()} == {str(ROUNDS)}


def test_clusters_and_repositories_that_leave_in_the_middle_of_a_commit_lose_nothing(
    daemon, repo, make_repo, server, tmp_path, tools
):
    def configure(clusters, *, with_second):
        """Commits again and again until the edit is in force."""
        fleet.labels = {name: {} for name in clusters}
        fleet.extra = [second_document] if with_second else []
        fleet.write()
        until(lambda: commit() and in_force() == (set(clusters), 1 + with_second), describe=running.status)

    def in_force():
        status = running.status()
        return {cluster["name"] for cluster in status["clusters"]}, len(status["repos"])

    def commit():
        version = next(versions)
        shuffle(repo, chance, version, charts=True)
        shuffle(second, chance, version, prefix="second-", options={"rolloutStrategy": {"maxUnavailable": 1}})
        return str(version)

    chance, second, versions = random.Random(0), make_repo("second"), itertools.count()
    second_document = document("GitRepo", "second", repo=second.url, targets=[{"clusterSelector": {}}])
    fleet = Fleet(server, tmp_path, repo, {name: {} for name in "abc"})
    with Proxy(server, delay=0.03) as proxy:
        fleet.cluster_specs["c"]["kubeconfig"] = str(proxy.kubeconfig)
        fleet.extra = [second_document]
        fleet.write()
        commit()
        running = daemon("--config", fleet.path, "--interval", "50ms")
        until_read(running, repo)
        until_read(running, second)
        running.until_state("", "Ready")
        mark = server.audit_mark()

        for _ in range(ROUNDS // 3):
            configure(sorted(chance.sample("abc", chance.randint(1, 3))), with_second=chance.random() < 0.5)
        configure("abc", with_second=True)
        last = commit()

        names = [prefix + name for prefix in ("", "second-") for name in NAMES]
        until(
            lambda: {v for name in names for v in fleet.versions(name).values()} == {last},
            describe=running.status,
        )
        running.until_state("", "Ready")
        assert_unharmed(running, fleet, mark)
