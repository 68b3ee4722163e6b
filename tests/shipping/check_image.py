"""`make image` runs this on the image that it built. It needs root, so `make test` does not collect it."""

import json
import os
import shutil
import subprocess

import pytest

from tests.shipping.pods import ROOT
from tests.support import objects as o
from tests.support.git_servers import SshServer, program


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def buildah(*arguments):
    return output(*os.environ["BUILDAH"].split(), *arguments)


@pytest.fixture
def in_image(tmp_path):
    """Runs a command with the image's user and variables. `buildah run` cannot make the root read-only."""
    container = buildah("from", "--pull-never", os.environ["IMAGE"])
    config = json.loads(buildah("inspect", container))["OCIv1"]["config"]
    user, group = config["User"].split(":")
    (home := tmp_path / "volume").mkdir()

    def run(*command):
        output("chown", "-R", config["User"], home)
        mounts = [
            "--ro-bind",
            buildah("mount", container),
            "/",
            "--dev",
            "/dev",
            "--bind",
            "/proc",
            "/proc",
        ]
        mounts += ["--perms", "1777", "--tmpfs", "/tmp", "--bind", home, "/var/lib/reconciler"]
        demote = ["setpriv", "--reuid", user, "--regid", group, "--clear-groups", "--no-new-privs"]
        env = dict(pair.split("=", 1) for pair in config["Env"])
        return output(
            program("bwrap", "bubblewrap"),
            *mounts,
            "--chdir",
            "/var/lib/reconciler",
            *demote,
            *command,
            env=env,
        )

    yield run, config["Entrypoint"], home
    buildah("rm", container)


def test_sync_over_ssh_with_helm_kustomize_and_sops(in_image, tools, repo, server, tmp_path):
    run, entrypoint, home = in_image
    shutil.copytree(ROOT / "samples/apps", repo.path / "apps")
    shutil.copy(server.kubeconfig, home / "kubeconfig")
    keygen = program("age-keygen", "age")
    output(keygen, "-o", home / "age")
    repo.commit({"plain.yaml": o.secret("sealed", "default", key="x")})
    seal = [
        "encrypt",
        "--age",
        output(keygen, "-y", home / "age"),
        "--encrypted-regex",
        "^(data|stringData)$",
    ]
    repo.commit(
        {
            "apps/sealed/a.yaml": output(tools / "sops", *seal, repo.path / "plain.yaml"),
            "apps/sealed/fleet.yaml": "{}",
        }
    )

    with SshServer(tmp_path / "ssh") as git:
        for name, content in git.secret.items():
            (home / name).write_bytes(content)
        access = ["--ssh-key-file=ssh-privatekey", "--known-hosts=known_hosts", "--age-key-file=age"]
        run(
            *entrypoint,
            "sync",
            git.url(repo),
            "--path=apps",
            "--label=env=prod",
            "--kubeconfig=kubeconfig",
            *access,
        )

    assert {each["metadata"]["name"] for each in server.list("Deployment", "samples")} == {"shop", "web"}
    assert server.get("Secret", "sealed", "default")["data"] == {"key": "eA=="}
    assert run("id", "-un") == "reconciler"
    assert "GnuPG" in run("gpg", "--version")
    run(
        "python",
        "-c",
        "import reconciler.server.shared_tokens, reconciler.server.run, cel_expr_python.cel, lupa",
    )
