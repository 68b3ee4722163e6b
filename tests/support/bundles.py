"""Bundles to commit, and a hand on the objects that they deploy."""

import base64
import json

from tests.support import objects as o
from tests.support.chart_servers import chart_files, under
from tests.support.wait import until


def chart(folder, templates, *, fleet=None, files=None, **metadata):
    """A chart's files. `templates` maps names to text or objects, and `fleet` is its fleet.yaml."""
    own = {f"templates/{name}.yaml": content for name, content in templates.items()}
    return under(folder, chart_files(own | (files or {}), **metadata) | {"fleet.yaml": fleet or "{}"})


def raw(folder, *objects, **fleet):
    return {f"{folder}/objects.yaml": list(objects), f"{folder}/fleet.yaml": fleet or "{}"}


def hook(name, events, *, weight=None, delete=None, image="busybox:1.37", **spec):
    given = {"helm.sh/hook": events, "helm.sh/hook-weight": weight, "helm.sh/hook-delete-policy": delete}
    job = o.job(name, image=image, annotations={k: str(v) for k, v in given.items() if v is not None})
    return job | {"spec": job["spec"] | spec}


def document(kind, name, labels=None, **spec):
    """For the configuration."""
    return o.manifest("reconciler.gitops/v1", kind, name, labels=labels, spec=spec)


def states(done):
    """Of `sync -o json`, by bundle."""
    return {t["bundle"]: (t["state"], t["message"]) for t in json.loads(done.stdout)["targets"]}


class Space:
    """A namespace, in which the test plays the controllers."""

    def __init__(self, server, name):
        self.server, self.name = server, name

    def get(self, kind, name):
        return self.server.get(kind, name, self.name)

    def names(self, kind):
        return {obj["metadata"]["name"] for obj in self.server.list(kind, self.name)}

    def uid(self, kind, name):
        return (self.get(kind, name) or {}).get("metadata", {}).get("uid")

    def data(self, name):
        return (self.get("ConfigMap", name) or {}).get("data")

    def secret(self, name):
        data = (self.get("Secret", name) or {}).get("data", {})
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def set_status(self, kind, name, **status):
        self.server.patch(kind, name, self.name, {"status": status}, subresource="status")

    def make_ready(self, name):
        live = until(lambda: self.get("Deployment", name))
        counts = ("replicas", "updatedReplicas", "readyReplicas", "availableReplicas")
        status = dict.fromkeys(counts, live["spec"]["replicas"])
        self.set_status("Deployment", name, observedGeneration=live["metadata"]["generation"], **status)

    def finish(self, name, *, failed=False):
        """Waits for a Job that has not ended, ends it, and returns its UID."""
        __tracebackhide__ = True
        job = until(lambda: (j := self.get("Job", name)) and not j["status"].get("conditions") and j)
        now = job["metadata"]["creationTimestamp"]
        types = ("FailureTarget", "Failed") if failed else ("SuccessCriteriaMet", "Complete")
        outcome = {"failed": 1} if failed else {"succeeded": 1, "completionTime": now}
        conditions = [{"type": each, "status": "True"} for each in types]
        self.set_status("Job", name, startTime=now, active=0, ready=0, conditions=conditions, **outcome)
        return job["metadata"]["uid"]


def until_message(running, bundle, words):
    """Waits until a target's message has the words, and returns the target."""
    __tracebackhide__ = True
    return until(
        lambda: next((t for t in running.targets(bundle) if words in t["message"]), None),
        describe=running.status,
    )
