"""Leaders, standbys, shards and a pulling cluster, each in a Pod of the chart."""

from datetime import UTC, datetime

from reconciler.api.yaml_writer import write_documents
from tests.e2e.support import rolled_out, until_colour, until_states
from tests.support import objects as o
from tests.support.fleets import document
from tests.support.git_servers import basic
from tests.support.wait import until


def lease(server, namespace):
    return server.get("Lease", "reconciler-shard-0", namespace)["spec"]


def holder_and_standby(server, pods):
    identity = until(lambda: lease(server, pods[0].namespace).get("holderIdentity"))
    return sorted(pods, key=lambda pod: not identity.startswith(pod.name))


def until_held_by(server, pod):
    """Returns the time at which the Pod took the Lease."""

    def held():
        spec = lease(server, pod.namespace)
        return (spec.get("holderIdentity") or "").startswith(pod.name) and spec

    return datetime.fromisoformat(until(held, 40)["acquireTime"])


def test_a_standby_takes_over_within_the_stated_times(node, server, restricted, repo, git, install):
    repo.commit({"a.yaml": o.config_map("settings", restricted, colour="red")})
    install({"repo": git.url(repo)})
    leader, standby = holder_and_standby(server, rolled_out(node, restricted, 2))
    until_colour(server, restricted, "red")
    until_states(standby, "Ready")

    mark = server.audit_mark()
    deleted_at = datetime.now(UTC)
    server.delete("Pod", leader.name, restricted)
    taken_at = until_held_by(server, standby)
    updates = [w for w in server.writes(mark) if (w.namespace, w.name) == (restricted, "reconciler-shard-0")]
    freed_at = max(update.received_at for update in updates if update.received_at < taken_at)
    print(f"The standby took over {(taken_at - deleted_at).total_seconds():.2f} s after the deletion.")
    assert (taken_at - freed_at).total_seconds() < 1
    # The kubelet takes up to two seconds to pass the signal on. Waiting for the Lease to run out would take 13.
    assert (taken_at - deleted_at).total_seconds() < 8
    leader, standby = holder_and_standby(server, rolled_out(node, restricted, 2))
    assert not [write for write in server.writes(mark) if write.name == "settings"]

    leader.exec("sh", "-c", "kill -STOP -1")  # A frozen process frees no Lease, like one on a lost node.
    renewed_at = datetime.fromisoformat(lease(server, restricted)["renewTime"])
    server.delete("ConfigMap", "settings", restricted)
    seconds = (until_held_by(server, standby) - renewed_at).total_seconds()
    print(f"The standby took over {seconds:.2f} s after the last renewal.")
    assert 15 <= seconds < 15.5 + 3  # A busy machine gets a moment to pass the renewal on.
    until_colour(server, restricted, "red")


def narrow_kubeconfig(node, home, cluster):
    """Returns a kubeconfig with rights only to that cluster's own summary, orders and Lease."""
    server = node.server
    for verbs, kind, role in (
        ("list,watch,create,patch", "configmaps", "summary"),
        ("list,watch", "configmaps", "orders"),
        ("get,create,update", "leases", "pull"),
    ):
        rule = f"--verb={verbs}", f"--resource={kind}", f"--resource-name=reconciler-{role}.default.{cluster}"
        server.kubectl("-n", home, "create", "role", role, *rule)
        server.kubectl("-n", home, "create", "rolebinding", role, f"--role={role}", f"--user={cluster}")
    user = server.certificate_user(cluster, "edges")
    return server.write_kubeconfig(server.folder / cluster, url=node.api_url, user=user).read_text()


def test_shards_and_a_pulling_cluster(node, server, restricted, repo, git, install):
    """Three namespaces of one server stand for three clusters."""
    repo.commit({"a.yaml": o.config_map("settings", colour="red")})
    one, two, edge = (server.create(o.namespace(f"{restricted}-{n}"))["metadata"]["name"] for n in "abc")
    everywhere = [{"clusterSelector": {}}]
    documents = [
        document("Cluster", one, {"shard": "0"}, namespace=one),
        document("Cluster", two, {"shard": "1"}, namespace=two),
        document("Cluster", edge, namespace=edge, pull=True),
        document("GitRepo", "shop", repo=git.url(repo), clientSecretName="git", targets=everywhere),
    ]
    git.logins = [basic("deploy", "a-long-password")]
    private = {"git.yaml": write_documents([o.secret("git", username="deploy", password="a-long-password")])}
    common = {"config": {"documents": documents, "existingSecret": "fleet"}}

    server.create(o.secret("fleet", restricted, data=private))
    install(common | {"shards": 2, "replicas": 1, "shardLabel": "shard"})
    server.create(o.secret("fleet", edge, data=private))
    server.create(o.secret("home", edge, kubeconfig=narrow_kubeconfig(node, restricted, edge)))
    pull = {"cluster": edge, "homeSecret": "home", "homeNamespace": restricted}
    install(common | {"pull": pull, "instance": "reconciler", "rbac": {"scope": "namespace"}}, namespace=edge)

    pods = rolled_out(node, restricted, 2) + rolled_out(node, edge, 1)
    for cluster in (one, two, edge):
        until_colour(server, cluster, "red")

    def served():
        return [[name for name in (one, two, edge) if f"{name}: bundle" in pod.log] for pod in pods]

    until(lambda: served() == [[one], [two], [edge]], describe=served)
    until_states(pods[0], "Ready", "Ready", "Ready")
    assert not any("forbidden" in pod.log.lower() for pod in pods)
    server.delete("Namespace", edge)
