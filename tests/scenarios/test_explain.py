"""`explain` and `status --watch` against a running daemon."""

import json
import subprocess

from reconciler.sandbox.daemon import COMMAND
from tests.support import objects as o
from tests.support.fleets import Fleet, gated
from tests.support.wait import until


def on(env, **options):
    return {"name": env, "clusterSelector": {"matchLabels": {"env": env}}, **options}


def test_explain_says_why_who_set_what_the_wait_and_the_drift(cli, daemon, repo, server, tmp_path):
    fleet = Fleet(server, tmp_path, repo, {"a": {"env": "dev"}, "b": {"env": "prod"}})
    helm = {"values": {"password": "marker-2"}, "timeoutSeconds": 90}
    options = {
        "name": "web",
        "helm": {"values": {"password": "marker-1", "size": 1}},
        "dependsOn": [{"name": "db"}],
        "targetCustomizations": [on("dev", helm=helm), on("prod", doNotDeploy=True)],
    }
    files = {"web/fleet.yaml": options, "web/a.yaml": o.config_map("web", colour="red", shape="round")}
    repo.commit(files | {"db/fleet.yaml": {"name": "db"}, "db/a.yaml": gated("1")})
    running = daemon("--config", fleet.path)
    running.until_state("db", "NotReady", cluster="a")

    def explained(bundle, cluster):
        return json.loads(cli("explain", bundle, "--cluster", cluster, "-o", "json").stdout)["explanations"][
            0
        ]["clusters"][0]

    until(lambda: explained("web", "a")["waitingFor"] == ["it depends on bundle db, which is NotReady"])
    [wait] = explained("db", "a")["waitingFor"]
    assert wait.startswith(f"ConfigMap {fleet.namespaces['a']}/app: ")
    left_out = explained("web", "b")
    assert not left_out["chosen"]
    assert left_out["reasons"][1:] == [
        "targetCustomizations[0] (dev) does not match: it needs env=dev, and the cluster has env=prod",
        "targetCustomizations[1] (prod) matches, and says doNotDeploy",
    ]

    fleet.heal("1")
    running.until_state("web", "Ready", cluster="a")
    server.apply(o.config_map("web", fleet.namespaces["a"], colour="marker-3"), "meddler")
    until(lambda: explained("web", "a")["drift"])

    found, text = explained("web", "a"), cli("explain", "web").stdout
    assert [(drift["manager"], drift["fields"]) for drift in found["drift"]] == [("meddler", ["data.colour"])]
    assert found["values"] == [
        {"path": "helm.timeoutSeconds", "setBy": "targetCustomizations[0] (dev)", "value": 90},
        {"path": "helm.values.password", "setBy": "targetCustomizations[0] (dev)"},
        {"path": "helm.values.size", "setBy": "web/fleet.yaml"},
    ]
    assert "a: chosen, Ready" in text and "b: not chosen" in text and "marker" not in text
    missing = cli("explain", "wbe")
    assert missing.returncode == 1 and "did you mean web?" in missing.stderr


def test_status_watch_prints_each_change_of_what_is_asked_for(
    cli, daemon, environment, repo, server, namespace
):
    repo.commit(
        {
            "db/fleet.yaml": "",
            "db/a.yaml": gated("1"),
            "web/fleet.yaml": "",
            "web/a.yaml": o.config_map("web"),
        }
    )
    daemon(repo.url, "--namespace", namespace).until_state("db", "NotReady")
    assert "repo-db" in cli("status", "--state", "notready").stdout
    assert cli("status", "--state", "Broken").returncode == 2

    command = [*COMMAND, "status", "*-db", "--watch", "-o", "json"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as watch:
        try:
            states = ([t["state"] for t in json.loads(line)["targets"]] for line in watch.stdout)
            assert next(states) == ["NotReady"]
            server.patch("ConfigMap", "app", namespace, {"data": {"healthy": "1"}})
            assert ["Ready"] in states
        finally:
            watch.kill()
