"""Shards share a fleet, and one rollout."""

from reconciler.api.config import Cluster
from reconciler.sharding.options import ReplicaOptions
from tests.support.fleets import Fleet, gated
from tests.support.objects import deployment, manifest
from tests.support.replicas import (
    Unhealthy,
    freeze,
    install,
    leads,
    one_at_a_time,
    thaw,
    until_gated,
    until_says,
    until_versions,
)
from tests.support.wait import until

PINS = {"a": "0", "b": "1", "c": "2", "d": "3"}  # There is no shard 3 at first, so d starts elsewhere.
LABELS = {name: {"shard": PINS[name]} if name in PINS else {} for name in "abcdef"}


def layout(shards):
    options = ReplicaOptions(home="home", shards=shards, shard="0", shard_label="shard")
    clusters = (
        Cluster.model_validate({"metadata": {"name": n, "labels": each}}) for n, each in LABELS.items()
    )
    return {cluster.name: str(options.shard_of(cluster)) for cluster in clusters}


def test_three_shards_run_one_gated_rollout_through_a_loss_and_a_change_to_four(
    server, tmp_path, repo, replicas
):
    def start(index, of):
        return replicas.start(
            "--config", fleet.path, "--shards", of, "--shard", f"pod-{index}", "--shard-label", "shard"
        )

    fleet = Fleet(server, tmp_path, repo, LABELS)
    repo.commit({"app/fleet.yaml": one_at_a_time("a"), "app/app.yaml": gated("1")})
    shards = {1: start(1, of=3)}
    until(lambda: leads(shards[1]))
    shards |= {index: start(index, of=3) for index in (0, 2)}
    install(fleet, shards[0])
    assert replicas.claims() == layout(3)
    assert [leads(each) for each in shards.values()] == [True, False, False]

    unhealthy = Unhealthy(fleet)
    repo.commit({"app/app.yaml": gated("2")})
    until_versions(fleet, shards[0], "211111")
    until_gated(fleet, shards[1])
    fleet.heal("2", "a")
    until_versions(fleet, shards[0], "221111")

    shards[1].kill()  # The leader, and the only one who could tell how b fares.
    fleet.heal("2", "b")
    until(lambda: leads(shards[0]) or leads(shards[2]))
    until_says(shards[0], "c", "once b (offline) is healthy")
    until(lambda: shards[2].targets("app", "b")[0]["offline"])
    until_versions(fleet, shards[0], "221111")

    shards[1] = start(1, of=4)
    until_versions(fleet, shards[0], "222111")
    mark = server.audit_mark()
    shards[3] = start(3, of=4)
    until(lambda: replicas.holder("shard-3"))
    for index in (0, 2):
        kept = {name: shard for name, shard in layout(3).items() if shard == str(index)}
        assert kept.items() <= replicas.claims().items()  # Until it agrees, it keeps even what is to move.
        shards[index].stop()
        shards[index] = start(index, of=4)
    until(lambda: replicas.claims() == layout(4), describe=replicas.claims)
    until(lambda: all(cluster["reachable"] for cluster in shards[3].status()["clusters"]))
    assert [write for name in LABELS for write in fleet.writes(mark, name)] == []

    for name, versions in zip("cde", ("222211", "222221", "222222"), strict=True):
        fleet.heal("2", name)
        until_versions(fleet, shards[3], versions)
    fleet.heal("2", "f")
    for each in shards.values():
        each.until_state("app", "Ready", repo.head)
        assert "Traceback" not in each.log
    assert unhealthy.most() == 1


def test_clusters_leave_a_shard_that_is_gone_and_placement_spans_shards(
    fresh_server, tmp_path, repo, replicas
):
    def start(index):
        return replicas.start(
            "--config", fleet.path, "--shards", 2, "--shard", index, "--shard-label", "shard"
        )

    def shares():
        found = {
            name: server.get("Deployment", "web", namespace) for name, namespace in fleet.namespaces.items()
        }
        return {name: each and each["spec"]["replicas"] for name, each in found.items()}

    server = fresh_server()  # A Node would change other tests' clusters.
    server.create(manifest("v1", "Node", "node"))
    server.patch("Node", "node", None, {"spec": {"taints": None}})
    status = {"allocatable": {"pods": 99}, "conditions": [{"type": "Ready", "status": "True"}]}
    server.patch("Node", "node", None, {"status": status}, subresource="status")
    fleet = Fleet(server, tmp_path, repo, {"a": {"shard": "0"}, "b": {"shard": "1"}})
    fleet.cluster_specs = {name: {"kubeconfig": str(server.kubeconfig)} for name in "ab"}
    fleet.write()
    by_room = {"weightPreference": {"dynamicWeight": "AvailableReplicas"}}
    web = deployment("web")
    web["spec"]["replicas"] = 4
    repo.commit({"app/fleet.yaml": {"replicaScheduling": by_room}, "app/web.yaml": web})
    first, second = start(0), start(1)
    until(lambda: shares() == {"a": 2, "b": 2}, describe=first.status)

    second.kill()
    fleet.labels["b"] = {"shard": "0"}
    fleet.write()
    until(lambda: replicas.claims() == {"a": "0", "b": "0"})
    server.delete("Deployment", "web", fleet.namespaces["b"])
    until(lambda: shares() == {"a": 2, "b": 2}, describe=first.status)

    del fleet.labels["b"]
    fleet.write()
    until(lambda: replicas.claims() == {"a": "0"})
    assert shares() == {"a": 4, "b": 2}


def test_a_new_leader_does_not_spend_again_what_a_silent_shard_was_granted(server, tmp_path, repo, replicas):
    def start(index, lease):
        return replicas.start(
            "--config", fleet.path, "--shards", 2, "--shard", index, "--shard-label", "shard", lease=lease
        )

    fleet = Fleet(server, tmp_path, repo, {"a": {"shard": "0"}, "b": {"shard": "1"}, "c": {"shard": "0"}})
    repo.commit({"app/fleet.yaml": one_at_a_time("a"), "app/app.yaml": gated("1")})
    leader = start(0, "4s")
    until(lambda: leads(leader))
    silent = start(1, "6s")
    install(fleet, leader)
    unhealthy = Unhealthy(fleet)
    repo.commit({"app/app.yaml": gated("2")})
    until_gated(fleet, leader)

    freeze(silent)
    fleet.heal("2", "a")
    until(lambda: [grant[-1] for grant in replicas.read("grants") or ()] == [["default", "b"]])
    leader.kill()
    leader.start()
    until(lambda: leads(leader))
    until_says(leader, "c", "once b (offline) is healthy")
    until_versions(fleet, leader, "211")

    thaw(silent)
    until_versions(fleet, leader, "221")
    fleet.heal("2", "b")
    until_versions(fleet, leader, "222")
    until(lambda: replicas.read("grants") == [])
    assert unhealthy.most() == 1
