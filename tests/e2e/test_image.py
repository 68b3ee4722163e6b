"""The image holds only a part of Debian and of its Python packages. These tests use each part that it needs."""

import json
import shutil
import subprocess
import tempfile

import pytest

from reconciler.api.yaml_writer import write_documents
from tests.e2e.support import rolled_out, until_states
from tests.support import objects as o
from tests.support.fleets import document
from tests.support.git_servers import SshServer, program, ssh_key
from tests.support.pods import ready_pods
from tests.support.shipped import IMAGE, IMAGE_ARCHIVE, ROOT
from tests.support.sops import ONLY_DATA

IMPORT_EVERYTHING = """
import importlib, pkgutil, reconciler
for module in pkgutil.walk_packages(reconciler.__path__, "reconciler."):
    if module.name != "reconciler.__main__":
        importlib.import_module(module.name)
print("imported")
"""


@pytest.fixture
def pod(node, server, namespace):
    """A Pod of the image that runs no daemon."""
    container = {"name": "reconciler", "image": IMAGE, "command": ["tini", "--", "sleep", "inf"]}
    server.create(o.manifest("v1", "Pod", "idle", namespace, spec={"containers": [container]}))
    return ready_pods(node, namespace, 1)[0]


def write(pod, path, documents):
    command = ("exec", "-i", "-n", pod.namespace, pod.name, "--", "tee", path)
    pod.node.server.kubectl(*command, input=write_documents(documents))


def test_the_image_is_small():
    assert IMAGE_ARCHIVE.stat().st_size < 350_000_000


def test_the_offline_commands_have_their_libraries_and_data(pod):
    assert pod.exec("id", "-un") == "reconciler\n"
    assert pod.exec("python", "-c", IMPORT_EVERYTHING) == "imported\n"
    assert "Package: libssl3" in pod.exec("cat", "/var/lib/dpkg/status")
    assert (
        int(pod.exec("python", "-c", "import ssl; print(len(ssl.create_default_context().get_ca_certs()))"))
        > 99
    )

    pod.exec("mkdir", "/tmp/app", "/tmp/rules")
    write(pod, "/tmp/app/a.yaml", [o.deployment("web", container={"imagePolicy": "Always"})])
    assert "imagePolicy" in pod.exec("sh", "-c", "! reconciler validate /tmp/app 2>&1")

    hot = "cel.bind(k, self.?kind.orValue(''), k.lowerAscii() == 'kiln' && math.greatest(1, 2) == 2)"
    kiln = {"apiVersion": "pottery.example/v1", "kind": "Kiln"}
    oven = kiln | {"kind": "Oven"}
    script = {"healthInterpretation": {"luaScript": "function InterpretHealth(o) return true end"}}
    lua = {"target": oven, "customizations": script}
    rules = [
        document("Interpreter", "kiln", target=kiln, health=[{"status": "Healthy", "when": hot}]),
        o.manifest("config.karmada.io/v1alpha1", "ResourceInterpreterCustomization", "oven", spec=lua),
    ]
    write(pod, "/tmp/rules/rules.yaml", rules)
    for each in (kiln, oven):
        write(pod, "/tmp/object.yaml", [each | {"metadata": {"name": "a"}}])
        answer = pod.exec(
            "reconciler", "interpret", "health", "/tmp/object.yaml", "--interpreters=/tmp/rules"
        )
        assert json.loads(answer)["result"]["status"] == "Healthy"


def sign_with_gpg(repo, monkeypatch):
    """Adds a signed commit, and returns the public key."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # A socket's path must be short.
        monkeypatch.setenv("GNUPGHOME", home)
        gpg = [program("gpg", "gnupg"), "--batch", "--passphrase", ""]
        subprocess.run([*gpg, "--quick-generate-key", "test@example.com", "ed25519"], check=True)
        repo.git("commit", "--allow-empty", "--gpg-sign=test@example.com", "--message=Sign")
        subprocess.run(["gpgconf", "--kill", "gpg-agent"], check=True)
        return subprocess.run([*gpg, "--export", "--armor"], capture_output=True, text=True).stdout


def test_signed_commits_over_ssh_with_helm_kustomize_and_sops(
    node, server, restricted, repo, install, sops, tmp_path, monkeypatch
):
    shop = f"{restricted}-shop"
    shutil.copytree(ROOT / "samples/apps/web/base", repo.path / "web")
    repo.commit(
        {
            "web/fleet.yaml": {"defaultNamespace": shop},
            "web/kustomization.yaml": {"resources": ["service.yaml"]},
            "web/deployment.yaml": None,
            "chart/fleet.yaml": {"defaultNamespace": shop},
            "chart/Chart.yaml": {"apiVersion": "v2", "name": "shop", "version": "1.0.0"},
            "chart/templates/a.yaml": o.config_map("settings", colour="{{ .Chart.Name }}"),
            "sealed/fleet.yaml": {"defaultNamespace": shop},
            "sealed/a.yaml": sops.encrypt(o.secret("sealed", key="x"), ONLY_DATA),
        }
    )
    signers = {
        "test.asc": sign_with_gpg(repo, monkeypatch),
        "allowed_signers": f"test@example.com {ssh_key(tmp_path / 'signer')}",
    }
    with SshServer(tmp_path / "ssh") as git:
        node.expose(git.port)
        login = {key: value.decode().replace("127.0.0.1", node.address) for key, value in git.secret.items()}
        source = document(
            "GitRepo",
            restricted,
            repo=git.url(repo).replace("127.0.0.1", node.address),
            clientSecretName="git",
            verify={"secretName": "signers"},
            decryption={"secretName": "keys"},
        )
        secrets = [
            o.secret("git", data=login),
            o.secret("signers", data=signers),
            o.secret("keys", data={"main.agekey": sops.key_file.read_text()}),
        ]
        past = {"schedule": "0 0 29 2 *", "duration": "1s", "location": "Europe/Berlin", "freeze": True}
        schedule = document("Schedule", "rare", targets={"clusters": [{"clusterSelector": {}}]}, **past)
        server.create(o.secret("fleet", restricted, data={"secrets.yaml": write_documents(secrets)}))
        config = {"documents": [source, schedule], "existingSecret": "fleet"}
        user = {"runAsUser": 1000, "runAsGroup": 1000, "fsGroup": 1000}  # /etc/passwd does not list it.
        install({"config": config, "replicas": 1, "interval": "1s", "podSecurityContext": user})
        [pod] = rolled_out(node, restricted, 1)
        assert pod.exec("id", "-u") == "1000\n"
        until_states(pod, "Ready", "Ready", "Ready", commit=repo.head)

        by_ssh = ("-c", "gpg.format=ssh", "commit", f"--gpg-sign={tmp_path / 'signer'}")
        repo.git(*by_ssh, "--allow-empty", "--message=Sign")
        until_states(pod, "Ready", "Ready", "Ready", commit=repo.head)

    assert server.get("Service", "web", shop)
    assert server.get("ConfigMap", "settings", shop)["data"] == {"colour": "shop"}
    assert server.get("Secret", "sealed", shop)["data"] == {"key": "eA=="}
