"""The sidecar samples, applied as they are but for their repository's URL."""

import subprocess

import yaml

from reconciler.sandbox.node.images import Image, web_server
from tests.e2e.support import SHELL, until_colour, until_states
from tests.support import objects as o
from tests.support.pods import Pod, ready_pods
from tests.support.shipped import ROOT
from tests.support.wait import until

# This stands in for git-sync, whose image no registry can give to the node. It takes the same options, and also
# writes each commit to a new folder, swaps a link to that folder, and then removes the old one.
GIT_SYNC = b"""#!/bin/sh -e
trap exit TERM
umask 002
for option; do export "$(echo "${option#--}" | sed 's/^http-bind=:/port=/')"; done
cd "$root"
while true; do
  commit=$(wget -q -O - "$repo/commit")
  if [ "$commit" != "$last" ]; then
    mkdir -p ".worktrees/$commit"
    wget -q -O - "$repo/archive" | tar -x -C ".worktrees/$commit"
    ln -s ".worktrees/$commit" tmp-link
    mv -T tmp-link "$link"
    if [ "$last" ]; then rm -r ".worktrees/$last"; else httpd -p "$port" -h /www; fi
    last=$commit
  fi
  sleep 0.5
done
"""


def read_sample(name, namespace, url):
    """Returns the sample's objects, of which the Deployment is the last."""
    text = (ROOT / "samples/sidecar" / name).read_text()
    for placeholder in ("https://git.example.org/shop.git", "https://git.example.org/platform.git"):
        text = text.replace(placeholder, url)
    documents = list(yaml.safe_load_all(text))
    for each in documents:
        each["metadata"]["namespace"] = namespace
    return documents


def pod_spec(workload):
    return workload["spec"]["template"]["spec"]


def started(server, pod):
    """Lists a Pod's containers in the order in which they started. An Event's name ends in its exact time."""
    events = [each for each in server.list("Event", pod.namespace) if each["reason"] == "Started"]
    return [e["involvedObject"]["fieldPath"] for e in events if e["involvedObject"]["name"] == pod.name]


def test_the_native_sidecars_start_first_and_do_not_fight(node, server, restricted, repo, git):
    repo.commit({"a.yaml": o.config_map("settings", colour="red")})
    sample = read_sample("native.yaml", restricted, git.url(repo))
    node.load(web_server(pod_spec(sample[-1])["containers"][0]["image"], port=8080))
    mark = server.audit_mark()
    for each in sample:
        server.create(each)

    pods = ready_pods(node, restricted, 2)
    until_colour(server, restricted, "red")
    for pod in pods:
        until(lambda pod=pod: pod.http("/readyz", port=9090) == 200)
        until(lambda pod=pod: len(started(server, pod)) == 2)
        assert started(server, pod) == ["spec.initContainers{reconciler}", "spec.containers{shop}"]
        application = Pod(node, restricted, pod.name, "shop")
        assert "serviceaccount" in pod.exec("mount") and "serviceaccount" not in application.exec("mount")
        assert "forbidden" not in pod.log.lower()

    server.patch("ConfigMap", "settings", restricted, {"data": {"colour": "edited"}})
    until_colour(server, restricted, "red")
    writes = [each for each in server.writes(mark) if (each.namespace, each.name) == (restricted, "settings")]
    assert len(writes) == 2

    server.delete("Deployment", "shop", restricted)
    until(lambda: not server.list("Pod", restricted), 20)  # The kubelet would kill them only after 30 s.
    assert not any(lease["spec"].get("holderIdentity") for lease in server.list("Lease", restricted))


def test_the_native_sidecar_lets_a_job_end(node, server, restricted, repo, git):
    """The application waits for a ConfigMap that its own sidecar creates."""
    repo.commit({"a.yaml": o.config_map("settings", colour="red")})
    *rights, deployment = read_sample("native.yaml", restricted, git.url(repo))
    spec = pod_spec(deployment) | {"restartPolicy": "Never"}
    spec["volumes"].append({"name": "settings", "configMap": {"name": "settings", "optional": True}})
    spec["containers"][0] |= {
        "image": SHELL,
        "command": ["sh", "-c", "until cat /settings/colour 2>/dev/null; do sleep 0.2; done"],
        "volumeMounts": [{"name": "settings", "mountPath": "/settings"}],
    }
    job = o.manifest("batch/v1", "Job", "report", restricted, spec={"template": {"spec": spec}})
    for each in (*rights, job):
        server.create(each)

    until(lambda: server.get("Job", "report", restricted)["status"].get("succeeded"), 60)
    [ended] = server.list("Pod", restricted)
    pod = Pod(node, restricted, ended["metadata"]["name"], "shop")
    assert pod.log == "red"
    assert pod.container_status("reconciler")["state"]["terminated"]["exitCode"] == 0


def test_the_daemon_follows_the_link_that_git_sync_swaps(node, server, restricted, repo, git):
    def serve(request):
        command = ["git", "archive" if request.path.endswith("/archive") else "rev-parse", "HEAD"]
        return 200, {}, subprocess.run(command, cwd=repo.path, capture_output=True, check=True).stdout

    git.intercept = serve
    repo.commit({"a.yaml": o.config_map("settings", colour="red"), "b.yaml": o.config_map("extra")})
    sample = read_sample("git-sync.yaml", restricted, git.url(repo))
    name = pod_spec(sample[-1])["initContainers"][0]["image"]
    files = {"/git-sync": GIT_SYNC, "/www/index.html": b""}
    node.load(Image(names=[name], entrypoint=["/git-sync"], files=files))
    for each in sample:
        server.create(each)

    pods = ready_pods(node, restricted, 2)
    until_colour(server, restricted, "red")
    repo.commit({"a.yaml": o.config_map("settings", colour="blue"), "b.yaml": None})
    until_colour(server, restricted, "blue")
    until(lambda: server.get("ConfigMap", "extra", restricted) is None)
    for pod in pods:
        until_states(pod, "Ready")
        assert pod.container_status()["restartCount"] == 0
