"""The chart and the sidecar samples on a real API server, each daemon started from its own Pod."""

import base64
import shutil

import pytest
import yaml

from reconciler.api.yaml_writer import write_documents
from reconciler.sandbox.client import ApiError
from tests.shipping.pods import ROOT, swap_link
from tests.support import objects as o
from tests.support.git_servers import HttpServer, basic
from tests.support.repo import write_files
from tests.support.wait import until

CHART = ROOT / "charts/reconciler"


def until_colour(server, namespace, colour, name="settings"):
    __tracebackhide__ = True
    until(lambda: (server.get("ConfigMap", name, namespace) or {}).get("data") == {"colour": colour}, 60)


def tokens(server, namespace):
    data = server.get("Secret", "reconciler-token", namespace)["data"]
    return {key: base64.b64decode(value).decode() for key, value in data.items()}


def document(kind, name, **spec):
    return o.manifest("reconciler.gitops/v1", kind, name, spec=spec)


def test_a_repo_is_enough_and_uninstalling_leaves_what_was_deployed(
    helm, pods, server, restricted, repo, git
):
    shop = f"{restricted}-shop"
    role = o.manifest("rbac.authorization.k8s.io/v1", "ClusterRole", shop, rules=[])
    repo.commit({"a.yaml": o.config_map("settings", shop, colour="red"), "b.yaml": [role, o.namespace(shop)]})
    release = ("reconciler", CHART, "--namespace", restricted, "--set", f"repo={git.url(repo)}")
    helm("install", *release)
    replicas = [pod.start() for pod in pods(server.get("StatefulSet", "reconciler", restricted))]

    for pod in replicas:
        pod.until_ready()
    until_colour(server, shop, "red")
    first = tokens(server, restricted)
    assert [pod.http("/api/status", first["token"]) for pod in replicas] == [200, 200]
    assert replicas[0].http("/api/status", "not the token") == 401
    [target] = replicas[1].exec("reconciler", "status", "-o", "json")["targets"]
    assert target["bundle"] == "repo"

    mark = server.audit_mark()
    repo.commit({"a.yaml": o.config_map("settings", shop, colour="blue")})
    helm("upgrade", *release, "--set", "logLevel=debug")
    assert tokens(server, restricted) == first
    until_colour(server, shop, "blue")
    assert len([write for write in server.writes(mark) if write.name == "settings"]) == 1

    def deployed():
        ledgers = [s for s in server.list("Secret", "reconciler-system") if "ledger" in s["metadata"]["name"]]
        found = [server.get("ConfigMap", "settings", shop), server.get("ClusterRole", shop), *ledgers]
        return {each["metadata"]["uid"] for each in found if "deletionTimestamp" not in each["metadata"]}

    before = deployed()
    helm("uninstall", "reconciler", "--namespace", restricted)
    assert server.get("ServiceAccount", "reconciler", restricted) is None
    assert deployed() == before
    assert len(before) > 2
    assert not any(first["token"] in pod.log or "Traceback" in pod.log for pod in replicas)


def test_one_namespace_with_private_git_and_every_option(helm, pods, server, restricted, repo):
    shop = server.create(o.namespace(f"{restricted}-shop"))["metadata"]["name"]
    chart = {"apiVersion": "v2", "name": "shop", "version": "1.0.0"}
    settings = o.config_map("settings", colour="{{ .Values.colour }}")
    repo.commit({"app/Chart.yaml": chart, "app/values.yaml": "colour: red", "app/templates/a.yaml": settings})
    server.create(o.secret("git", restricted, username="deploy", password="a-long-password"))
    server.create(o.secret("hook", restricted, token="a-long-webhook-secret"))
    server.create(o.secret("api", restricted, data={"token": "full" * 8, "read-token": "read" * 8}))
    with HttpServer(repo.path.parent, tls=True, logins=[basic("deploy", "a-long-password")]) as git:
        values = {
            "repo": git.url(repo),
            "paths": ["app"],
            "clusterLabels": {"env": "prod"},
            "replicas": 1,
            "git": {"existingSecret": "git", "caBundle": git.ca.decode()},
            "rbac": {"scope": "namespace", "namespace": shop},
            "apiToken": {"existingSecret": "api", "readOnly": True},
            "webhook": {
                "existingSecret": "hook",
                "ingress": {"enabled": True, "host": "a.test", "tlsSecret": "tls"},
            },
            "networkPolicy": {"enabled": True, "from": [{"podSelector": {}}], "egress": [{}]},
            "podDisruptionBudget": True,
            "tolerations": [{"operator": "Exists"}],
        }
        helm("install", "reconciler", CHART, "--namespace", restricted, values=values)
        [pod] = pods(server.get("StatefulSet", "reconciler", restricted))
        pod.start().until_ready()
        until_colour(server, shop, "red")

    assert pod.http("/api/status", "read" * 8) == 200
    assert pod.http("/api/pause", "read" * 8, method="POST") in (401, 403)
    hook = {"X-Gitlab-Token": "a-long-webhook-secret", "X-Gitlab-Event": "Push Hook"}
    assert pod.http("/webhook", method="POST", headers=hook, body="{}") == 200
    as_daemon = {"Impersonate-User": f"system:serviceaccount:{restricted}:reconciler"}
    for elsewhere in (restricted, "default"):
        with pytest.raises(ApiError, match="403"):
            server.request("GET", server.path("Secret", None, elsewhere), headers=as_daemon)
    server.delete("ConfigMap", "settings", shop)
    until_colour(server, shop, "red")
    assert "forbidden" not in pod.log.lower()

    # The backup of docs/operations.md.
    pod.process.kill()
    ledgers = ("secrets", "-n", shop, "-l", "reconciler.gitops/ledger")
    backup = server.kubectl("get", *ledgers, "-o", "yaml")
    server.kubectl("delete", *ledgers)
    assert "created" in server.kubectl("create", "-f", "-", input=backup)


def narrow_kubeconfig(server, home, cluster):
    """With rights only to that cluster's own summary, orders and Lease."""
    for verbs, kind, role in (
        ("list,watch,create,patch", "configmaps", "summary"),
        ("list,watch", "configmaps", "orders"),
        ("get,create,update", "leases", "pull"),
    ):
        rule = f"--verb={verbs}", f"--resource={kind}", f"--resource-name=reconciler-{role}.default.{cluster}"
        server.kubectl("-n", home, "create", "role", role, *rule)
        server.kubectl("-n", home, "create", "rolebinding", role, f"--role={role}", f"--user={cluster}")
    user = server.certificate_user(cluster, "edges")
    return server.write_kubeconfig(server.folder / cluster, user=user).read_text()


def test_shards_and_a_pulling_cluster_from_a_mounted_configuration(helm, pods, server, restricted, repo, git):
    """Three namespaces of one server stand for three clusters."""
    repo.commit({"a.yaml": o.config_map("settings", colour="red")})
    one, two, edge = (server.create(o.namespace(f"{restricted}-{n}"))["metadata"]["name"] for n in "abc")
    clusters = [document("Cluster", name, namespace=name) for name in (one, two, edge)]
    clusters[0]["metadata"]["labels"], clusters[1]["metadata"]["labels"] = {"shard": "0"}, {"shard": "1"}
    clusters[2]["spec"]["pull"] = True
    source = document(
        "GitRepo", "shop", repo=git.url(repo), clientSecretName="git", targets=[{"clusterSelector": {}}]
    )
    git.logins = [basic("deploy", "a-long-password")]
    private = {"git.yaml": write_documents([o.secret("git", username="deploy", password="a-long-password")])}
    common = {"config": {"documents": [*clusters, source], "existingSecret": "fleet"}}

    server.create(o.secret("fleet", restricted, data=private))
    helm(
        "install",
        "reconciler",
        CHART,
        "-n",
        restricted,
        values=common | {"shards": 2, "replicas": 1, "shardLabel": "shard"},
    )
    shards = pods(server.get("StatefulSet", "reconciler", restricted))
    server.create(o.secret("fleet", edge, data=private))
    server.create(o.secret("home", edge, kubeconfig=narrow_kubeconfig(server, restricted, edge)))
    pull = {"cluster": edge, "homeSecret": "home", "homeNamespace": restricted}
    values = common | {"pull": pull, "instance": "reconciler", "rbac": {"scope": "namespace"}}
    helm("install", "reconciler", CHART, "-n", edge, values=values)

    pulling = pods(server.get("StatefulSet", "reconciler", edge))
    assert (len(shards), len(pulling)) == (2, 1)
    for pod in [pod.start() for pod in shards + pulling]:
        pod.until_ready()
    for cluster in (one, two, edge):
        until_colour(server, cluster, "red")

    def served():
        return [
            [name for name in (one, two, edge) if f"{name}: bundle" in pod.log] for pod in shards + pulling
        ]

    until(lambda: served() == [[one], [two], [edge]], describe=served)

    def reported():
        targets = shards[0].exec("reconciler", "status", "-o", "json")["targets"]
        return {target["cluster"] for target in targets if target["state"] == "Ready"}

    until(lambda: reported() == {one, two, edge}, describe=reported)
    assert not any("forbidden" in pod.log.lower() for pod in shards + pulling)


def apply_sample(server, name, namespace, url=""):
    text = (ROOT / "samples/sidecar" / name).read_text().replace("https://git.example.org/shop.git", url)
    for each in yaml.safe_load_all(text):
        each["metadata"]["namespace"] = namespace
        made = server.create(each)
    return made


def test_sidecars_do_not_fight_and_follow_the_rotating_token(pods, server, restricted, repo, git):
    repo.commit({"a.yaml": o.config_map("settings", colour="red")})
    mark = server.audit_mark()
    leader, standby = pods(apply_sample(server, "native.yaml", restricted, git.url(repo)))
    leader.start().until_ready()
    until_colour(server, restricted, "red")
    standby.start()

    leader.rotate_token()
    standby.until_ready()
    server.patch("ConfigMap", "settings", restricted, {"data": {"colour": "edited"}})
    until_colour(server, restricted, "red")

    requests = [each for each in server.requests(mark) if each.namespace == restricted]
    assert len([each for each in requests if each.is_write and each.name == "settings"]) == 2
    assert {lease["spec"].get("leaseTransitions", 0) for lease in server.list("Lease", restricted)} == {1}
    assert "forbidden" not in (leader.log + standby.log).lower()


def test_a_pod_follows_the_link_that_git_sync_swaps(pods, server, restricted):
    [pod] = pods(apply_sample(server, "git-sync.yaml", restricted), [0])
    volume = pod.folder / "git"

    def sync(colour):
        write_files(volume / ".worktrees" / colour, {"a.yaml": o.config_map("settings", colour=colour)})
        swap_link(volume / "platform", f".worktrees/{colour}")

    sync("red")
    pod.start().until_ready()
    until_colour(server, restricted, "red")
    sync("blue")
    shutil.rmtree(volume / ".worktrees/red")
    until_colour(server, restricted, "blue")
