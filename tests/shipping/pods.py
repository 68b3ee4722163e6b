"""Does a kubelet's part for one Pod: its volumes, variables and arguments, under a read-only root.

This checkout stands in for the image. Pods share the machine's network, so each gets a last `--listen` on loopback.
"""

import base64
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import urllib3

from reconciler.sandbox.processes import Process, free_port
from tests.support import objects
from tests.support.git_servers import program
from tests.support.wait import until

ROOT = Path(__file__).parents[2]
ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ssl", "/etc/passwd", "/etc/hosts", "/etc/ld.so.cache")
# What the server's ServiceAccount admission adds; the sandbox has it turned off.
_ACCOUNT_VOLUME = {
    "projected": {
        "sources": [
            {"serviceAccountToken": {"path": "token"}},
            {"configMap": {"name": "kube-root-ca.crt"}},
            {
                "downwardAPI": {
                    "items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]
                }
            },
        ]
    }
}


def swap_link(link, target):
    (draft := link.with_name("..draft")).symlink_to(target)
    draft.replace(link)


class Pod:
    def __init__(self, server, workload, ordinal, folder, tools):
        """Creates the Pod, which the server must admit, and its volumes. Starts nothing."""
        self.server, self.namespace, self._tools = server, workload["metadata"]["namespace"], tools
        self.name, template = f"{workload['metadata']['name']}-{ordinal}", workload["spec"]["template"]
        metadata = template["metadata"] | {"name": self.name, "namespace": self.namespace}
        self._pod = server.create(
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
        )
        self.spec, self.folder, self.process = self._pod["spec"], folder / self.namespace / self.name, None
        self._containers = {
            c["name"]: c for c in self.spec.get("initContainers", []) + self.spec["containers"]
        }
        self._volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        account = server.get("ServiceAccount", self.spec["serviceAccountName"], self.namespace)
        if account.get("automountServiceAccountToken", True):
            self._volumes["account"] = _ACCOUNT_VOLUME
            for container in self._containers.values():
                container["volumeMounts"].append({"name": "account", "mountPath": ACCOUNT, "readOnly": True})
        self._revision, self._bound_to = 0, None
        self.refresh()

    def refresh(self):
        """Writes the volumes as the kubelet does: a new folder, and then one swap of a link."""
        self._revision += 1
        for name, volume in self._volumes.items():
            folder = self.folder / name
            folder.mkdir(parents=True, exist_ok=True)
            if "emptyDir" in volume:
                continue
            (revision := folder / f"..{self._revision}").mkdir()
            for source in volume.get("projected", {}).get("sources", [volume]):
                for key, content in self._files(source).items():
                    (revision / key).write_bytes(content)
                    if not (folder / key).is_symlink():
                        (folder / key).symlink_to(f"..data/{key}")
            swap_link(folder / "..data", revision.name)

    def rotate_token(self):
        """Mounts a new token and ends the old one, by deleting the object that it is bound to."""
        old, token = self._bound_to, (self.folder / "account/token").read_text()
        self.refresh()
        self.server.delete("Secret", old, self.namespace)
        url, headers = f"{self.server.url}/api", {"Authorization": f"Bearer {token}"}
        with urllib3.PoolManager(ssl_context=self.server.tls) as pool:
            until(lambda: pool.request("GET", url, headers=headers).status == 401)

    def start(self):
        self.port = free_port()
        steps = [c for c in self.spec.get("initContainers", []) if "restartPolicy" not in c]
        daemon = self._containers["reconciler"]
        commands = [self._command(c, c["command"] + c["args"]) for c in steps]
        commands.append(
            self._command(daemon, ["reconciler", *daemon["args"], f"--listen=127.0.0.1:{self.port}"])
        )
        script = " && ".join(shlex.join(command) for command in commands)
        self.process = Process(["/bin/sh", "-c", script], self.folder / "log")
        return self

    def until_ready(self):
        path = (
            self._containers["reconciler"].get("readinessProbe", {}).get("httpGet", {}).get("path", "/readyz")
        )
        self.process.until(lambda: self.http(path) == 200, f"{self.name} to be ready", 90)
        return self

    def http(self, path, token="", **request):
        """The status of the answer."""
        request = {"method": "GET", "headers": {"Authorization": f"Bearer {token}"}} | request
        try:
            return urllib3.request(url=f"http://127.0.0.1:{self.port}{path}", retries=False, **request).status
        except urllib3.exceptions.HTTPError:
            return None

    def exec(self, *command):
        done = subprocess.run(
            self._command(self._containers["reconciler"], command), env={}, capture_output=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def _command(self, container, command):
        assert container["securityContext"]["readOnlyRootFilesystem"]
        env = {
            "PATH": os.pathsep.join([f"{sys.prefix}/bin", str(self._tools), "/usr/bin"]),
            "HOME": "/var/lib/reconciler",
            "RECONCILER_STATE_DIR": "/var/lib/reconciler/state",
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self.server.port),
        }
        for variable in container.get("env", []):
            if (value := self._value(variable)) is not None:
                env[variable["name"]] = value
        words = [program("bwrap", "bubblewrap"), "--unshare-user", "--uid", "65532", "--cap-drop", "ALL"]
        words += ["--dev", "/dev", "--ro-bind", "/proc", "/proc"]
        for mount in container["volumeMounts"]:
            how = "--ro-bind" if mount.get("readOnly") else "--bind"
            words += [how, self.folder / mount["name"], mount["mountPath"]]
        for path in (*_SYSTEM, sys.base_prefix, sys.prefix, ROOT / "reconciler", self._tools):
            words += ["--ro-bind-try", path, path]
        for name, value in env.items():
            words += ["--setenv", name, value]
        words += ["--remount-ro", "/", "--chdir", "/"]
        words += [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in command]
        return [str(word) for word in words]

    def _value(self, variable):
        source = variable.get("valueFrom", {})
        if "fieldRef" in source:
            return self._pod["metadata"][source["fieldRef"]["fieldPath"].removeprefix("metadata.")]
        if reference := source.get("secretKeyRef"):
            found = self._files({"secret": reference}).get(reference["key"])
            return found and found.decode()
        return variable["value"]

    def _files(self, source):
        if secret := source.get("secret"):
            data = self.server.get("Secret", secret.get("name") or secret["secretName"], self.namespace)[
                "data"
            ]
            return {key: base64.b64decode(value) for key, value in data.items()}
        if "serviceAccountToken" in source:
            return {source["serviceAccountToken"]["path"]: self._token().encode()}
        if "downwardAPI" in source:
            return {i["path"]: self._value({"valueFrom": i}).encode() for i in source["downwardAPI"]["items"]}
        if (name := source["configMap"]["name"]) == "kube-root-ca.crt":  # A controller would publish it.
            return {"ca.crt": self.server.authority.certificate}
        return {
            key: text.encode()
            for key, text in self.server.get("ConfigMap", name, self.namespace)["data"].items()
        }

    def _token(self):
        self._bound_to = f"{self.name}-life-{self._revision}"
        self.server.create(objects.secret(self._bound_to, self.namespace))
        path = self.server.path("ServiceAccount", self.spec["serviceAccountName"], self.namespace)
        spec = {"boundObjectRef": {"apiVersion": "v1", "kind": "Secret", "name": self._bound_to}}
        return self.server.request("POST", f"{path}/token", {"spec": spec})["status"]["token"]
