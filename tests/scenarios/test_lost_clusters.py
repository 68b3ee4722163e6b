"""A configuration that loses a Cluster, or part of one, deploys nothing to the current context."""

import json

import pytest

from reconciler.api.yaml_writer import write_documents
from reconciler.config.addresses import lost_fields
from reconciler.sandbox.server import control_plane
from tests.support import objects as o
from tests.support.documents import document
from tests.support.replicas import Replicas
from tests.support.repo import write_files
from tests.support.wait import until


@pytest.fixture(scope="module")
def edge(etcd_url):
    with control_plane(etcd_url=etcd_url) as second:
        yield second


class World:
    """`server` is the hub, which is the current context. The one Cluster is `edge`."""

    def __init__(self, hub, edge, repo, make_repo, namespace, tmp_path):
        self.hub, self.edge, self.namespace = hub, edge, namespace
        self.config = make_repo("config")
        self.kubeconfig = tmp_path / "both"
        self.env = {"KUBECONFIG": self.kubeconfig}
        self.use_context("hub")
        repo.commit({"app.yaml": o.config_map("app"), "fleet.yaml": {"defaultNamespace": namespace}})
        shop = document("GitRepo", namespace, repo=repo.url, targets=[{"clusterSelector": {}}])
        self.config.commit({"repos.yaml": shop, "clusters.yaml": cluster(context="edge")})

    def use_context(self, current):
        merged = {"clusters": [], "users": [], "contexts": [], "current-context": current}
        for name, server in (("hub", self.hub), ("edge", self.edge)):
            own = json.loads(server.kubectl("config", "view", "--raw", "-o", "json"))
            merged["clusters"].append(own["clusters"][0] | {"name": name})
            merged["users"].append(own["users"][0] | {"name": name})
            merged["contexts"].append({"name": name, "context": {"cluster": name, "user": name}})
        self.kubeconfig.write_text(json.dumps(merged))

    def deployed(self):
        servers = {"hub": self.hub, "edge": self.edge}
        return [name for name, server in servers.items() if server.get("ConfigMap", "app", self.namespace)]


def cluster(**spec):
    return document("Cluster", "edge", **spec)


def clusters(running):
    return [each["name"] for each in running.status()["clusters"]]


@pytest.fixture
def world(server, edge, repo, make_repo, namespace, tmp_path):
    return World(server, edge, repo, make_repo, namespace, tmp_path)


@pytest.mark.parametrize("source", ["path", "url"])
def test_the_last_cluster_leaves_no_cluster_also_after_a_restart(world, daemon, cli, source):
    config = getattr(world.config, source)
    running = daemon("--config", config, env=world.env)
    good = write_documents([cluster(context="edge")])
    until(world.deployed)

    for loss in ({"clusters.yaml": ""}, {"clusters.yaml": None, "clusters.yaml.bak": good}):
        world.config.commit({"clusters.yaml": good})
        until(lambda: clusters(running) == ["edge"])
        world.config.commit(loss)
        until(lambda: clusters(running) != ["edge"])
        assert clusters(running) == []
    running.stop()
    running.start()

    assert clusters(running) == []
    assert "lost its last Cluster" in running.log
    running.stop()
    assert "lost its last Cluster" in cli("sync", "--config", config, env=world.env).stderr
    assert world.deployed() == ["edge"]


def test_a_replica_with_a_new_state_directory_learns_of_the_loss_from_the_home(world, daemon, tmp_path):
    replicas = Replicas(daemon, world.hub, world.namespace, tmp_path)
    first = replicas.start("--config", world.config.path, env=world.env)
    until(world.deployed)
    first.stop()
    world.config.commit({"clusters.yaml": None})

    assert clusters(replicas.start("--config", world.config.path, env=world.env)) == []


def test_a_cluster_that_is_damaged_or_loses_its_location_is_refused(world, daemon, cli):
    running = daemon("--config", world.config.path, env=world.env)
    until(world.deployed)
    in_own_file = cluster(kubeconfig=str(world.edge.kubeconfig))
    edits = [
        (cluster(context="edge"), cluster(context="edge") | {"kind": "Clustre"}, "did you mean Cluster?"),
        (cluster(context="edge"), "apiVersion: reconciler.gitops/v1\n", "no kind"),
        (cluster(context="edge"), cluster(), "clusters.yaml:1: Cluster edge has lost spec.context"),
        (in_own_file, cluster(), "has lost spec.kubeconfig"),
        (cluster(pull=True), cluster(), "has lost spec.pull"),
    ]

    for good, bad, message in edits:
        reloads = running.log.count("reloaded")
        write_files(
            world.config.path, {"clusters.yaml": good, f"{reloads}.yaml": o.config_map(f"n{reloads}")}
        )
        until(lambda: running.log.count("reloaded") > reloads and not running.status()["configError"])  # noqa: B023
        write_files(world.config.path, {"clusters.yaml": bad})
        assert message in until(lambda: running.status()["configError"])
    running.stop()

    restarted = cli("sync", "--config", world.config.path, env=world.env)
    assert (restarted.returncode, "has lost spec.pull" in restarted.stderr) == (2, True)
    assert world.deployed() == ["edge"]


def test_a_field_may_go_if_the_server_stays_the_same(world, cli):
    world.use_context("edge")
    assert cli("sync", "--config", world.config.path, env=world.env).returncode == 0
    world.config.commit({"clusters.yaml": cluster()})

    assert cli("sync", "--config", world.config.path, env=world.env).returncode == 0
    assert world.deployed() == ["edge"]


def test_a_new_current_context_moves_no_cluster_that_is_connected_to_again(world, daemon):
    world.use_context("edge")
    world.config.commit({"clusters.yaml": cluster()})
    running = daemon("--config", world.config.path, env=world.env)
    until(world.deployed)

    world.use_context("hub")
    world.config.commit({"clusters.yaml": cluster(namespace=world.namespace) | {"metadata": {"name": "new"}}})

    until(lambda: any(t["state"] not in ("Pending", "WaitApplied") for t in running.targets(cluster="new")))
    assert world.deployed() == ["edge"]


def test_a_configuration_that_never_had_a_cluster_has_the_current_context(world, cli):
    assert cli("sync", "--config", world.config.path, env=world.env).returncode == 0

    assert cli("sync", "--config", world.config.path / "repos.yaml", env=world.env).returncode == 0
    assert world.deployed() == ["hub", "edge"]


def test_a_link_to_a_missing_cluster_file_is_an_error_at_the_first_start(world, cli):
    write_files(world.config.path, {"clusters.yaml": None})
    (world.config.path / "clusters.yaml").symlink_to("elsewhere.yaml")

    done = cli("sync", "--config", world.config.path, env=world.env)

    assert (done.returncode, "clusters.yaml" in done.stderr) == (2, True)
    assert world.deployed() == []


def test_plan_shows_no_cluster_in_place_of_the_last(world, cli):
    write_files(world.config.path, {"clusters.yaml": None})

    done = cli("plan", "--config", world.config.path, "--base", "HEAD", "-o", "json")

    plan = json.loads(done.stdout)
    assert (plan["notes"], plan["bundles"]) == (["Cluster edge is removed, which deletes nothing"], [])


@pytest.mark.parametrize(
    ("before", "after", "lost"),
    [
        ({"context": "a"}, {}, ["context"]),
        ({"context": "a", "kubeconfig": "/k"}, {"kubeconfig": "/other"}, ["context"]),
        ({"context": "a"}, {"context": "b"}, []),
        ({"kubeconfig": "/k"}, {"kubeConfigSecret": "s"}, []),
        ({}, {"context": "a"}, []),
    ],
)
def test_a_field_is_lost_only_if_none_takes_its_place(before, after, lost):
    assert lost_fields(before, after) == lost
