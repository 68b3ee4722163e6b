"""Rules, taints, failover, replica division and KubeFed's objects, on a real server."""

import contextlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from tests.support import objects as o
from tests.support.documents import document
from tests.support.fleets import Fleet, gated
from tests.support.proxy import Proxy
from tests.support.wait import until


@pytest.fixture
def fleet(server, tmp_path, repo):
    return Fleet(server, tmp_path, repo, {"a": {"zone": "x"}, "b": {"zone": "x"}, "c": {"zone": "y"}})


def holders(fleet, name="app"):
    return "".join(cluster for cluster in fleet.labels if fleet.get(cluster, name))


def use_rule(fleet, **spec):
    fleet.extra = [document("PlacementRule", "one", **spec)]
    fleet.write()


def veto(*names):
    return {"name": "veto", "rules": {"resources": [{"name": name} for name in names]}}


def test_a_decision_sticks_through_restarts_a_lost_state_and_a_dangling_rule(
    cli, fleet, repo, server, state_dir
):
    repo.commit({"fleet.yaml": {"placementRule": "one"}, "app.yaml": o.config_map("app", version="1")})
    use_rule(fleet, replicas=1, advisors=[veto("a")])
    done = cli("sync", "--config", fleet.path, "-o", "json")
    [placement] = json.loads(done.stdout)["placements"]
    assert (done.returncode, holders(fleet)) == (0, "b")
    assert (placement["decisions"], placement["commit"]) == (["default/b"], repo.head)
    assert placement["eliminators"] == ["default/a", "default/c"]
    assert "veto" in placement["reasons"]["default/a"]
    assert "kind: ConfigMap" in cli("render", "--config", fleet.path, "--cluster", "b").stdout

    use_rule(fleet, replicas=1, advisors=[{"name": "alphabet"}])
    shutil.rmtree(state_dir)
    mark = server.audit_mark()
    assert cli("sync", "--config", fleet.path).returncode == 0
    assert server.writes(mark) == []

    repo.commit({"fleet.yaml": {"placementRule": "onw"}})
    done = cli("sync", "--config", fleet.path)
    assert (done.returncode, holders(fleet)) == (1, "b")
    assert "PlacementRule onw: it is not in workspace default" in done.stderr

    repo.commit({"fleet.yaml": {"placementRule": "one"}})
    use_rule(fleet, replicas=1, advisors=[veto("b")])
    assert cli("sync", "--config", fleet.path).returncode == 0
    assert holders(fleet) == "a"


@contextlib.contextmanager
def advisor(answer):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            answer["asked"] = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            answer["token"] = self.headers["Authorization"]
            answer["open"].wait(20)
            with contextlib.suppress(OSError):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps({"recommendations": answer["recommendations"]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{http.server_port}/"
        finally:
            answer["open"].set()
            http.shutdown()


def test_a_targets_rule_asks_an_advisor_and_keeps_its_decision_when_that_fails(cli, daemon, fleet, repo):
    repo.commit({"app.yaml": o.config_map("app", version="1")})
    answer = {
        "open": threading.Event(),
        "recommendations": [{"id": "default/b", "score": 9}, {"id": "default/c"}],
    }
    answer["open"].set()
    with advisor(answer) as url:
        rules = {"url": url, "timeout": "2s", "secretName": "advisor"}
        fleet.repo_spec = {
            "targets": [{"clusterSelector": {"matchLabels": {"zone": "x"}}, "placementRule": "one"}]
        }
        fleet.extra = [
            document(
                "PlacementRule", "one", replicas=1, advisors=[{"name": "cost", "use": "http", "rules": rules}]
            ),
            o.secret("advisor", token="let-me-in"),
        ]
        fleet.write()
        running = daemon("--config", fleet.path)
        until(lambda: holders(fleet) == "b")
        assert sorted(each["name"] for each in answer["asked"]["candidates"]) == ["a", "b"]
        assert answer["token"] == "Bearer let-me-in"
        assert "Placement of shop by rule one: b.\n" in cli("status").stdout

        answer["open"].clear()
        repo.commit({"app.yaml": o.config_map("app", version="2")})
        error = until(lambda: running.status()["placements"][0]["error"])
        assert "advisor cost failed: it did not answer within 2s; the last decision stands" in error
        until(lambda: fleet.versions() == {"a": None, "b": "2", "c": None})

        fleet.extra[0]["spec"]["targetLabels"] = {"matchExpressions": [{"key": "zone", "operator": "In"}]}
        fleet.write()
        assert "matchExpressions" in until(lambda: running.status()["configError"])
        assert holders(fleet) == "b"


def test_failover_removes_the_old_copy_only_once_the_new_one_is_healthy(daemon, fleet, repo, server):
    repo.commit({"fleet.yaml": {"placementRule": "one"}, "app.yaml": gated("1")})
    with Proxy(server) as proxy:
        fleet.cluster_specs["a"] = {"kubeconfig": str(proxy.kubeconfig)}
        use_rule(fleet, replicas=1, failover={"after": "1s"})
        running = daemon("--config", fleet.path)
        running.until_state("shop", "NotReady", cluster="a")
        assert holders(fleet) == "a"

        proxy.refuse()
        until(lambda: holders(fleet) == "ab", describe=running.status)
        proxy.restore()
        until(
            lambda: "placed elsewhere" in running.targets(cluster="a")[0]["message"], describe=running.status
        )
        [placement] = running.status()["placements"]
        assert (placement["decisions"], placement["leaving"]) == (["default/b"], ["default/a"])
        assert holders(fleet) == "ab"

        fleet.heal("1", "b")
        until(lambda: holders(fleet) == "b", describe=running.status)


def test_taints_keep_new_bundles_off_and_no_execute_evicts(cli, fleet, repo):
    def bundle(name, **options):
        return {f"{name}/fleet.yaml": options or "{}", f"{name}/app.yaml": o.config_map(name)}

    repo.commit(bundle("old") | bundle("moved"))
    assert cli("sync", "--config", fleet.path).returncode == 0
    uid = fleet.get("a", "moved")["metadata"]["uid"]

    fleet.cluster_specs["a"] = {"taints": [{"key": "full", "effect": "NoSchedule"}]}
    fleet.cluster_specs["c"] = {"taints": [{"key": "retired", "effect": "NoExecute"}]}
    fleet.write()
    repo.commit(bundle("new") | bundle("tolerant", tolerations=[{"operator": "Exists"}]))
    assert cli("sync", "--config", fleet.path).returncode == 0
    assert [holders(fleet, name) for name in ("old", "new", "tolerant")] == ["ab", "b", "abc"]

    repo.move("moved", "elsewhere")
    assert cli("sync", "--config", fleet.path).returncode == 0
    assert (holders(fleet, "new"), fleet.get("a", "moved")["metadata"]["uid"]) == ("b", uid)


def test_static_weights_divide_replicas_and_completions(cli, fleet, repo, server):
    weights = [{"targetCluster": {"clusterNames": [name]}, "weight": w} for name, w in (("a", 2), ("b", 1))]
    job = o.job("work")
    job["spec"] |= {"parallelism": 3, "completions": 30}
    options = {"replicaScheduling": {"weightPreference": {"staticWeightList": weights}}}
    repo.commit(
        {"fleet.yaml": options, "app.yaml": [o.deployment("web", replicas=6), job, o.config_map("app")]}
    )

    def counts(kind, name, field):
        return [server.get(kind, name, fleet.namespaces[cluster])["spec"][field] for cluster in "ab"]

    assert "replicas: 4" in cli("render", "--config", fleet.path, "--cluster", "a").stdout
    assert cli("sync", "--config", fleet.path).returncode == 0
    assert (holders(fleet), counts("Deployment", "web", "replicas")) == ("ab", [4, 2])
    assert (counts("Job", "work", "parallelism"), counts("Job", "work", "completions")) == ([2, 1], [20, 10])

    mark = server.audit_mark()
    assert cli("sync", "--config", fleet.path).returncode == 0
    assert server.writes(mark) == []

    repo.commit({"app.yaml": [o.deployment("web", replicas=9), job, o.config_map("app")]})
    assert cli("sync", "--config", fleet.path).returncode == 0
    assert counts("Deployment", "web", "replicas") == [6, 3]


def test_capacity_is_read_from_nodes_and_pods(cli, fresh_server, repo, tmp_path):
    servers, documents = {"big": fresh_server(), "small": fresh_server()}, []
    for (name, cluster), cores in zip(servers.items(), (10, 4), strict=True):
        cluster.create(o.manifest("v1", "Node", "node"))
        status = {
            "allocatable": {"cpu": cores, "pods": 99},
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        cluster.patch("Node", "node", None, {"spec": {"taints": None}})  # Each starts as not ready.
        cluster.patch("Node", "node", None, {"status": status}, subresource="status")
        documents.append(document("Cluster", name, kubeconfig=str(cluster.kubeconfig)))
    requests = {"resources": {"requests": {"cpu": "1"}}}
    pod = {"nodeName": "node", "containers": [{"name": name, "image": "x", **requests} for name in "ab"]}
    servers["big"].create(o.service_account("default"))
    servers["big"].create(o.manifest("v1", "Pod", "busy", spec=pod))
    documents += [
        document("GitRepo", "shop", repo=repo.url, targets=[{"clusterSelector": {}}]),
        document("PlacementRule", "roomy", replicas=1, advisors=[{"name": "capacity"}]),
    ]
    (config := tmp_path / "config.yaml").write_text(yaml.safe_dump_all(documents))
    dynamic = {"replicaScheduling": {"weightPreference": {"dynamicWeight": "AvailableReplicas"}}}
    repo.commit(
        {
            "web/fleet.yaml": dynamic,
            "web/web.yaml": o.deployment("web", replicas=12, container=requests),
            "one/fleet.yaml": {"placementRule": "roomy"},
            "one/one.yaml": o.config_map("one"),
        }
    )

    def counts():
        return [cluster.get("Deployment", "web")["spec"]["replicas"] for cluster in servers.values()]

    offline = cli("render", "--config", config, "--cluster", "big")
    assert offline.returncode == 1 and "not contacted" in offline.stderr
    assert cli("sync", "--config", config).returncode == 0
    assert counts() == [8, 4]
    assert [bool(cluster.get("ConfigMap", "one")) for cluster in servers.values()] == [True, False]

    repo.commit({"web/web.yaml": o.deployment("web", replicas=100, container=requests)})
    done = cli("sync", "--config", config)
    assert (done.returncode, counts()) == (1, [8, 4])
    assert "Deployment web does not fit" in done.stderr


def test_federated_objects_are_unwrapped_for_each_cluster(cli, fleet, repo, server, state_dir):
    def files(placement, **more):
        overrides = [{"clusterName": "b", "clusterOverrides": [{"path": "/data/version", "value": "b"}]}]
        spec = {"template": {"data": {"version": "1"}}, "placement": placement, "overrides": overrides}
        secret = {"template": {"stringData": {"key": "kept-off-disk"}}, "placement": placement}
        version = "types.kubefed.io/v1beta1"
        return {
            "app.yaml": [
                o.manifest(version, "FederatedConfigMap", "app", spec=spec | more),
                o.manifest(version, "FederatedSecret", "app", spec=secret),
            ]
        }

    repo.commit(files({"clusterSelector": {"matchLabels": {"zone": "x"}}}))
    assert cli("sync", "--config", fleet.path).returncode == 0
    assert fleet.versions() == {"a": "1", "b": "b", "c": None}
    assert server.get("Secret", "app", fleet.namespaces["a"])
    assert not [path for path in (state_dir / "store").rglob("*") if path.is_file()]

    fleet.labels["a"], fleet.labels["c"] = {"zone": "y"}, {"zone": "x"}
    fleet.write()
    assert cli("sync", "--config", fleet.path).returncode == 0
    assert fleet.versions() == {"a": None, "b": "b", "c": "1"}

    repo.commit(files({"clusterSelector": {"matchExpressions": [{"key": "zone", "operator": "In"}]}}))
    done = cli("sync", "--config", fleet.path)
    assert (done.returncode, holders(fleet)) == (1, "bc")
    assert "app.yaml:" in done.stderr

    repo.commit(files({"clusters": [{"name": "typo"}]}))
    cli("sync", "--config", fleet.path)
    assert holders(fleet) == "bc"


def test_retained_replicas_are_left_alone_and_a_federated_secret_hides_only_itself(cli, fleet, repo, server):
    def commit(image):
        version, everywhere = "types.kubefed.io/v1beta1", {"placement": {"clusterSelector": {}}}
        pinned = [{"clusterName": "b", "clusterOverrides": [{"path": "/spec/replicas", "value": 5}]}]
        template = {"spec": o.deployment("web", image=image)["spec"] | {"replicas": 2}}
        web = {"template": template, "retainReplicas": True, "overrides": pinned}
        secret = {"template": {"stringData": {"key": f"hush-{image}"}}}
        kinds = {"FederatedDeployment": web, "FederatedSecret": secret}
        repo.commit(
            {"app.yaml": [o.manifest(version, k, "web", spec=s | everywhere) for k, s in kinds.items()]}
        )
        assert cli("sync", "--config", fleet.path).returncode == 0

    commit("web:1")
    for cluster in "ab":
        server.patch("Deployment", "web", fleet.namespaces[cluster], {"spec": {"replicas": 9}})
    commit("web:2")
    live = [server.get("Deployment", "web", fleet.namespaces[cluster]) for cluster in "abc"]
    assert [each["spec"]["replicas"] for each in live] == [9, 5, 2]

    shown = cli("plan", repo.url, "--namespace", "shop", "--base", "HEAD~1").stdout
    assert '"web:1" -> "web:2"' in shown
    assert "data.key: changed (hidden)" in shown
    assert "hush" not in shown


def test_a_federated_namespace_in_another_bundle_narrows_and_its_loss_deletes_nothing(daemon, fleet, repo):
    def namespaces(*clusters):
        spec = {"placement": {"clusters": [{"name": name} for name in clusters]}}
        version = "types.kubefed.io/v1beta1"
        return [
            o.manifest(version, "FederatedNamespace", name, spec=spec) for name in fleet.namespaces.values()
        ]

    spec = {"template": {"data": {"version": "1"}}, "placement": {"clusterSelector": {}}}
    app = o.manifest("types.kubefed.io/v1beta1", "FederatedConfigMap", "app", spec=spec)
    repo.commit(
        {"app/fleet.yaml": "{}", "app/a.yaml": app, "ns/fleet.yaml": "{}", "ns/a.yaml": namespaces("a", "b")}
    )
    running = daemon("--config", fleet.path)
    running.until_state("app", "Ready", repo.head)
    assert holders(fleet) == "ab"

    repo.commit({"ns/a.yaml": namespaces("b", "c")})
    until(lambda: holders(fleet) == "bc", describe=running.status)

    repo.commit({"ns/a.yaml": "kind: FederatedNamespace\n  broken: ["})
    assert "may be in bundle shop-ns" in running.until_state("app", "ErrApplied")["message"]
    assert holders(fleet) == "bc"
