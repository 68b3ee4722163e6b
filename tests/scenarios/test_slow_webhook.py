"""An admission webhook that hangs holds up its own namespace, and nothing else."""

import contextlib
import json
import threading

import pytest

from tests.support import objects as o
from tests.support.admission import webhook
from tests.support.bundles import Space, document, raw
from tests.support.repo import write_files
from tests.support.wait import until

SLOTS = 32  # How many requests one cluster gets at once.


@contextlib.contextmanager
def hanging_webhook(server, namespace, folder):
    """Answers for no object named `stuck-*` until the block ends. Yields the names that it has been sent."""
    released, arrived = threading.Event(), []

    def judge(obj):
        if obj["metadata"]["name"].startswith("stuck-"):
            arrived.append(obj["metadata"]["name"])
            released.wait()

    with webhook(server, namespace, folder, o.config_map("probe"), judge):
        patience = [{"name": "test.example.com", "timeoutSeconds": 30}]
        server.kubectl(
            "patch", "mutatingwebhookconfiguration", namespace, "-p", json.dumps({"webhooks": patience})
        )
        try:
            yield arrived
        finally:
            released.set()


def many_bundles(namespace):
    bundles = [raw(f"stuck-{n}", o.config_map(f"stuck-{n}", namespace)) for n in range(2 * SLOTS)]
    return {path: content for bundle in bundles for path, content in bundle.items()}


def one_large_bundle(namespace):
    return raw("stuck", *(o.config_map(f"stuck-{n}", namespace) for n in range(2 * SLOTS)))


def role(name):
    return o.manifest("rbac.authorization.k8s.io/v1", "ClusterRole", name)


def bundles_that_begin_with_a_cluster_role(namespace):
    files = {}
    for number in range(2 * SLOTS):
        name = f"stuck-{number}"
        files |= raw(name, role(f"{namespace}-{name}"), o.config_map(name, namespace))
    return files


@pytest.mark.parametrize("stuck", [many_bundles, one_large_bundle, bundles_that_begin_with_a_cluster_role])
def test_commits_and_repairs_land_while_every_slot_hangs(
    stuck, daemon, make_repo, server, namespace, tmp_path
):
    def web(name, version):
        return raw("web", role(f"{namespace}-{name}"), o.config_map(name, quick.name, version=version))

    def until_versions(version):
        until(
            lambda: quick.data("same") == quick.data("other") == {"version": version}, describe=running.status
        )

    quick = Space(server, server.create(o.namespace(f"{namespace}-quick"))["metadata"]["name"])
    repos = {name: make_repo(name) for name in ("same", "other")}
    for name, repo in repos.items():
        repo.commit(web(name, "1"))
    config = [document("GitRepo", f"{namespace}-{name}", repo=repo.url) for name, repo in repos.items()]
    write_files(tmp_path, {"config.yaml": config})
    running = daemon("--config", tmp_path / "config.yaml")
    until_versions("1")

    with hanging_webhook(server, namespace, tmp_path) as arrived:
        mark = server.audit_mark()
        repos["same"].commit(stuck(namespace))
        until(lambda: len(arrived) >= SLOTS, describe=lambda: arrived)

        for name in repos:
            server.delete("ConfigMap", name, quick.name)
        until_versions("1")
        for name, repo in repos.items():
            repo.commit(web(name, "2"))
        until_versions("2")

        # No slot has come free through a time-out.
        assert {request.code for request in server.writes(mark) if request.namespace == namespace} == {None}

    running.until_state("", "Ready")
    assert len(Space(server, namespace).names("ConfigMap")) == 2 * SLOTS
    assert "Traceback" not in running.log
