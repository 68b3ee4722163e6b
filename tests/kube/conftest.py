import asyncio
import base64
import json
import subprocess

import pytest

from reconciler.kube.client import Client
from reconciler.kube.credentials import Credentials
from reconciler.kube.kubeconfig import Address

REVIEWS = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


class Kubeconfig:
    """A kubeconfig file, and who the server says we are when kubectl or the product uses it."""

    def __init__(self, path, env):
        self.path = path
        self._env = env

    def write(self, server, user=None, **cluster):
        """`cluster` overrides the server's entry, with `_` for `-`. None removes a field."""
        config = json.loads(server.write_kubeconfig(self.path, user=user).read_text())
        entry = config["clusters"][0]["cluster"]
        for name, value in cluster.items():
            text = base64.b64encode(value).decode() if isinstance(value, bytes) else value
            entry[{"url": "server"}.get(name, name.replace("_", "-"))] = text
        self.path.write_text(json.dumps(config))

    def by_kubectl(self):
        """None if kubectl fails."""
        command = ["kubectl", "--kubeconfig", self.path, "auth", "whoami", "--output=json"]
        done = subprocess.run(command, env=self._env(), input="", capture_output=True, text=True)
        print(done.stderr)
        return None if done.returncode else json.loads(done.stdout)["status"]["userInfo"]["username"]

    def by_us(self):
        return asyncio.run(self.ask(Credentials(Address(paths=str(self.path)))))

    @staticmethod
    async def ask(credentials):
        client = Client(credentials, concurrency=1)
        try:
            return (await client.send("POST", REVIEWS, {}))["status"]["userInfo"]["username"]
        finally:
            await client.close()


@pytest.fixture
def kubeconfig(tools, tmp_path, environment):
    return Kubeconfig(tmp_path / "config", environment)
