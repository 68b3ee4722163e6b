"""Real Pods on the sandbox's node, seen as a user sees them: through kubectl and HTTP."""

import http.client
import json

from reconciler.interpret.health import conditions, is_true
from tests.support.wait import until


def request(node, address, port, path, *, method="GET", headers=None, body=None):
    """Returns the status and text of an answer from the node's network, or None and "" if there is none."""
    connection = http.client.HTTPConnection(address, port)
    try:
        connection.sock = node.connect(address, port)
        connection.request(method, path, body, headers or {})
        answer = connection.getresponse()
        return answer.status, answer.read().decode()
    except OSError:
        return None, ""
    finally:
        connection.close()


class Pod:
    """A Pod by its name. `container` is the one whose log, status and programs are meant."""

    def __init__(self, node, namespace, name, container="reconciler"):
        self.node = node
        self.namespace = namespace
        self.name = name
        self.container = container

    @property
    def live(self):
        return self.node.server.get("Pod", self.name, self.namespace)

    @property
    def log(self):
        return self._kubectl("logs", self.name, "-c", self.container)

    def container_status(self, name=None):
        status = self.live["status"]
        containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
        return next((each for each in containers if each["name"] == (name or self.container)), {})

    def exec(self, *command):
        return self._kubectl("exec", self.name, "-c", self.container, "--", *command)

    def targets(self):
        return json.loads(self.exec("reconciler", "status", "-o", "json"))["targets"]

    def http(self, path, token="", *, port=8080, headers=None, **options):
        """Returns the status of the answer."""
        headers = headers or {"Authorization": f"Bearer {token}"}
        return request(self.node, self.live["status"]["podIP"], port, path, headers=headers, **options)[0]

    def _kubectl(self, *arguments):
        return self.node.server.kubectl("--namespace", self.namespace, *arguments)


def is_ready(pod):
    ending = "deletionTimestamp" in pod["metadata"]
    return not ending and is_true(conditions(pod["status"]).get("Ready"))


def ready_pods(node, namespace, count, *, selector="", container="reconciler", timeout=90):
    """Waits until the namespace has exactly `count` such Pods, all ready. Returns them in order of name."""
    __tracebackhide__ = True

    def ready():
        pods = node.server.list("Pod", namespace, selector=selector)
        return len(pods) == count and all(map(is_ready, pods)) and pods

    pods = until(ready, timeout, describe=lambda: node.server.kubectl("get", "pods", "-n", namespace))
    return [Pod(node, namespace, pod["metadata"]["name"], container) for pod in pods]
