"""Each operation of an interpreter, at work in the daemon."""

from tests.support import objects as o
from tests.support.bundles import Space, document, raw
from tests.support.repo import write_files
from tests.support.wait import until


def kiln(group, name="one", **spec):
    return o.manifest(f"{group}/v1", "Kiln", name, spec=spec)


def test_a_reloaded_interpreter_decides_health_and_retains_a_field(daemon, repo, server, namespace, tmp_path):
    space, group = Space(server, namespace), f"{namespace}.example"
    server.create(o.crd("Kiln", group))
    kind = (
        until(lambda: server.get("CustomResourceDefinition", f"kilns.{group}")["status"].get("conditions"))
        and f"Kiln.{group}"
    )
    target = {"apiVersion": f"{group}/v1", "kind": "Kiln"}
    repo.commit({"kiln.yaml": kiln(group, glaze="red", shelf="low")})
    write_files(tmp_path, {"config/repo.yaml": document("GitRepo", "repo", repo=repo.url)})
    running = daemon("--config", tmp_path / "config", "--namespace", namespace)
    until(lambda: space.get(kind, "one"))
    space.set_status(kind, "one", degrees=950, conditions=[{"type": "Ready", "status": "False"}])
    running.until_state("repo", "NotReady")

    health = [{"status": "Healthy", "when": "self.status.degrees >= 900"}]
    rules = document("Interpreter", "kiln", target=target, health=health, retain=[{"path": "spec.shelf"}])
    write_files(tmp_path, {"config/kiln.yaml": rules})
    running.until_state("repo", "Ready")

    server.patch(kind, "one", namespace, {"spec": {"shelf": "high"}})
    running.until_state("repo", "Ready", repo.commit({"kiln.yaml": kiln(group, glaze="blue", shelf="low")}))
    assert space.get(kind, "one")["spec"] == {"glaze": "blue", "shelf": "high"}
    server.patch(kind, "one", namespace, {"spec": {"glaze": "green", "shelf": "top"}})
    until(lambda: space.get(kind, "one")["spec"] == {"glaze": "blue", "shelf": "top"})

    script = 'return {status = obj.status.degrees > 1000 and "Healthy" or "Progressing", message = "cold"}'
    write_files(tmp_path, {"config/kiln.yaml": None, f"config/{group}/Kiln/health.lua": script})
    until(lambda: "cold" in running.targets()[0]["message"], describe=running.status)
    space.set_status(kind, "one", degrees=1100)
    running.until_state("repo", "Ready")
    until(lambda: space.get(kind, "one")["spec"]["shelf"] == "low")  # The rule that retained it has gone.


def test_dependencies_order_the_apply(cli, repo, server, namespace, tmp_path):
    group = f"{namespace}.example"
    server.create(o.crd("Kiln", group))
    references = [{"apiVersion": f"{group}/v1", "kind": "Kiln", "name": "spec.after"}]
    rules = document(
        "Interpreter",
        "kiln",
        target={"apiVersion": f"{group}/v1", "kind": "Kiln"},
        dependencies={"references": references},
    )
    write_files(tmp_path, {"config.yaml": [rules, document("GitRepo", "repo", repo=repo.url)]})
    repo.commit({"kilns.yaml": [kiln(group, "a", after="b"), kiln(group, "b", after="c"), kiln(group, "c")]})

    mark = server.audit_mark()
    assert cli("sync", "--config", tmp_path / "config.yaml", "--namespace", namespace).returncode == 0
    assert [write.name for write in server.writes(mark) if write.resource == "kilns"] == ["c", "b", "a"]


def test_a_workloads_settings_follow_it_and_status_adds_up_its_copies(
    daemon, cli, repo, server, namespace, tmp_path
):
    server.create(o.namespace(f"{namespace}-2"))
    east, west = Space(server, namespace), Space(server, f"{namespace}-2")
    web = o.deployment("web", replicas=3, container={"envFrom": [{"configMapRef": {"name": "needed"}}]})

    def settings(colour):
        maps = o.config_map("needed", colour=colour), o.config_map("unneeded")
        return raw("settings", *maps, overrideTargets=[{"clusterName": "east"}])

    repo.commit(raw("web", web, propagateDeps=True) | settings("red"))
    clusters = [
        document("Cluster", name, namespace=each.name) for name, each in (("east", east), ("west", west))
    ]
    write_files(
        tmp_path,
        {
            "config.yaml": [
                *clusters,
                document("GitRepo", "repo", repo=repo.url, targets=[{"clusterSelector": {}}]),
            ]
        },
    )
    running = daemon("--config", tmp_path / "config.yaml")

    assert until(lambda: west.data("needed")) == {"colour": "red"}
    assert west.names("ConfigMap") == {"needed"}
    repo.commit(settings("blue"))
    until(lambda: east.data("needed") == west.data("needed") == {"colour": "blue"})

    east.make_ready("web")
    west.set_status("Deployment", "web", observedGeneration=1, replicas=3, updatedReplicas=3, readyReplicas=2)
    until(
        lambda: [each["summary"] for each in running.status()["objects"]] == ["5/6 ready"],
        describe=running.status,
    )
    assert "Deployment web: 5/6 ready on 2 clusters" in cli("status").stdout

    repo.commit(raw("web", o.deployment("web"), propagateDeps=True))
    until(lambda: not west.names("ConfigMap"), describe=running.status)
    assert east.names("ConfigMap") == {"needed", "unneeded"}
