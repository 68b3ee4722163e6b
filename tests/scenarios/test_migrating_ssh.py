"""The migration page's step for an SSH Secret that relies on Fleet's own list of host keys."""

import re
import subprocess
import textwrap
from pathlib import Path

from tests.support import objects as o
from tests.support.fleets import document
from tests.support.git_servers import SshServer
from tests.support.repo import write_files

PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text()


def test_the_page_gives_a_secret_its_known_hosts(fresh_server, repo, cli, environment, tmp_path):
    hub = fresh_server()
    repo.commit({"a.yaml": o.config_map("a", key="git")})
    step = textwrap.dedent(re.search(r"```sh\n([^`]*configmap known-hosts[^`]*)```", PAGE)[1])

    def export_and_sync():
        secrets = hub.kubectl("--namespace=fleet-default", "get", "secret", "deploy", "--output=yaml")
        write_files(tmp_path, {"config/secrets.yaml": secrets})
        return cli("sync", "--config", "config", "--kubeconfig", hub.kubeconfig)

    with SshServer(tmp_path / "ssh") as git:
        for name in ("cattle-fleet-system", "fleet-default"):
            hub.create(o.namespace(name))
        hub.create(
            o.config_map("known-hosts", "cattle-fleet-system", known_hosts=git.secret["known_hosts"].decode())
        )
        key = {"ssh-privatekey": git.secret["ssh-privatekey"].decode()}
        hub.create(o.manifest("v1", "Secret", "deploy", "fleet-default", stringData=key))
        git_repo = document("GitRepo", "shop", repo=git.url(repo), clientSecretName="deploy")
        git_repo["metadata"]["namespace"] = "fleet-default"
        write_files(tmp_path, {"config/fleet.yaml": git_repo})

        refused = export_and_sync()
        assert refused.returncode != 0
        assert "put the server's key in known_hosts" in refused.stdout + refused.stderr

        env = environment({"KUBECONFIG": hub.kubeconfig})
        subprocess.run(["sh", "-ec", step.replace("NAME", "deploy")], cwd=tmp_path, env=env, check=True)
        assert export_and_sync().returncode == 0
    assert hub.get("ConfigMap", "a")["data"] == {"key": "git"}
