"""Private Git, signed commits, webhooks, remote charts and encrypted files, against real peers on loopback."""

import base64
import hmac
import json
import re
import subprocess

import urllib3

from reconciler.api.yaml_writer import write_documents
from tests.support import objects as o
from tests.support.bundles import Space, document, raw
from tests.support.chart_servers import AUTHORITY, PASSWORD, USER, ChartServer, chart_files, config_map
from tests.support.git_servers import HttpServer, SshServer, basic, program, ssh_key
from tests.support.repo import write_files
from tests.support.wait import until

TOKEN = "the-git-token"


def settings(colour):
    return {"settings.yaml": o.config_map("settings", colour=colour)}


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file()).decode("latin-1")


def encrypted(document, key_file):
    if not key_file.exists():
        subprocess.run([program("age-keygen", "age"), "-o", key_file], check=True, capture_output=True)
    recipient = re.search(r"age1\w+", key_file.read_text())[0]
    command = [
        "sops",
        "--encrypt",
        f"--age={recipient}",
        "--input-type=yaml",
        "--output-type=yaml",
        "/dev/stdin",
    ]
    return subprocess.run(
        command, input=write_documents([document]), capture_output=True, text=True, check=True
    ).stdout


def test_private_git_through_the_command_lines_options(cli, repo, server, namespace, tmp_path, state_dir):
    space = Space(server, namespace)
    with HttpServer(repo.path.parent, tls=True, logins=[basic("deploy", TOKEN)]) as https:
        write_files(tmp_path, {"ca": https.ca, "token": f"{TOKEN}\r\n", "wrong": "not-the-token"})
        repo.commit(settings("red"))
        arguments = (
            "sync",
            https.url(repo),
            "--namespace",
            namespace,
            "--ca-file",
            "ca",
            "--git-username",
            "deploy",
        )
        refused = cli(*arguments, "--git-token-file", "wrong")
        assert refused.returncode == 1 and "not-the-token" not in refused.stderr
        done = cli(*arguments, "--git-token-file", "token", "--log-level", "debug")
        assert done.returncode == 0 and space.data("settings") == {"colour": "red"}
        assert TOKEN not in done.stdout + done.stderr + stored(state_dir)

        mounted = (*arguments[:-2], "--git-secret", "mounted")
        assert "holds no credentials" in cli(*mounted).stderr
        write_files(tmp_path, {"mounted/username": "deploy\n", "mounted/password": f"{TOKEN}\n"})
        assert cli(*mounted).returncode == 0

    with SshServer(tmp_path / "sshd") as ssh:
        write_files(tmp_path, ssh.secret)
        access = ("--ssh-key-file", "ssh-privatekey", "--known-hosts", "known_hosts")
        assert "colour: red" in cli("render", ssh.url(repo), *access).stdout


def test_configuration_from_git_names_a_private_signed_repository(
    daemon, make_repo, repo, server, namespace, tmp_path
):
    space, config = Space(server, namespace), make_repo("config")
    signers = o.secret("signers", allowed_signers=f"ada@example.com {ssh_key(tmp_path / 'ada')}")
    for name, value in (
        ("gpg.format", "ssh"),
        ("user.signingkey", tmp_path / "ada"),
        ("commit.gpgsign", "true"),
    ):
        repo.git("config", name, value)
    signed = repo.commit(settings("red"))

    with HttpServer(repo.path.parent, tls=True, logins=[basic("deploy", TOKEN)]) as https:
        access = {"clientSecretName": "git", "caBundle": base64.b64encode(https.ca).decode()}
        shop = document("GitRepo", "shop", repo=https.url(repo), verify={"secretName": "signers"}, **access)
        config.commit(
            {"shop.yaml": [shop, signers], "git.yaml": o.secret("git", username="deploy", password="expired")}
        )
        running = daemon("--config", config.url, "--namespace", namespace)
        until(lambda: running.status()["repos"][0]["error"])
        config.commit({"git.yaml": o.secret("git", username="deploy", password=TOKEN)})
        running.until_state("shop", "Ready", signed)

        config.commit({"shop.yaml": "kind: ["})
        until(lambda: "shop.yaml" in running.status()["configError"])
        repo.git("config", "commit.gpgsign", "false")
        repo.commit(settings("unsigned"))
        until(lambda: "is not signed" in running.status()["repos"][0]["error"])
        server.delete("ConfigMap", "settings", namespace)
        assert until(lambda: space.data("settings")) == {"colour": "red"}
        running.until_state("shop", "Ready", signed)

        repo.git("config", "commit.gpgsign", "true")
        running.until_state("shop", "Ready", repo.commit(settings("blue")))
    assert TOKEN not in running.log + json.dumps(running.status()) + running.metrics()


def push(running, url, secret, *, body=None):
    body = body or json.dumps({"ref": "refs/heads/main", "repository": {"clone_url": url}}).encode()
    signature = hmac.digest(secret.encode(), body, "sha256").hex()
    headers = {"X-GitHub-Event": "push", "X-Hub-Signature-256": f"sha256={signature}"}
    answer = urllib3.request("POST", f"{running.url}/webhook", body=body, headers=headers, timeout=30)
    return answer.json()["triggered"] if answer.status == 200 else answer.status


def test_a_signed_webhook_polls_at_once(daemon, repo, server, namespace, tmp_path):
    repo.commit(settings("red"))
    write_files(tmp_path, {"secret": "hook-secret\n"})
    with HttpServer(repo.path.parent) as http:
        url = http.url(repo)
        running = daemon(
            url, "--namespace", namespace, "--interval", "1h", "--webhook-secret-file", tmp_path / "secret"
        )
        running.until_state("repo", "Ready")
        commit, requests = repo.commit(settings("blue")), len(http.requests)

        assert push(running, url, "a-guess") == 401
        assert push(running, url, "hook-secret", body=b" " * (25 * 2**20 + 1)) == 413
        assert push(running, url + "-other", "hook-secret") == []
        assert len(http.requests) == requests
        assert push(running, url, "hook-secret") == ["repo"]
        running.until_state("repo", "Ready", commit)


def test_a_repositorys_own_webhook_secret_replaces_the_common_one(daemon, repo, server, namespace):
    with HttpServer(repo.path.parent) as http:
        url = http.url(repo)

        def git_repo(name, **spec):
            return document("GitRepo", name, repo=url, paths=[name], **spec)

        secrets = [
            o.secret("gitjob-webhook", "cattle-fleet-system", github="common"),
            o.secret("hook", token="own"),
        ]
        files = {f"{name}/map.yaml": o.config_map(name) for name in "abc"}
        repo.commit(
            files | {"config/all.yaml": [git_repo("a"), git_repo("b", webhookSecret="hook"), *secrets]}
        )
        running = daemon("--config", url, "--path", "config", "--namespace", namespace, "--interval", "1h")
        running.until_state("", "Ready")
        assert push(running, url, "own") == ["b"]

        repo.commit({"config/more.yaml": git_repo("c")})
        assert "b" not in push(running, url, "common")
        running.until_state("c", "Ready")


def test_a_private_chart_with_encrypted_values_leaks_nothing(
    daemon, cli, repo, server, namespace, tmp_path, state_dir
):
    space, key = Space(server, namespace), tmp_path / "key"

    def secrets(age):
        manifest = o.manifest("v1", "Secret", "plain", stringData={"key": f"{age}-hush"})
        return {
            "shop/values.yaml": encrypted({"word": f"{age}-hush"}, key),
            "plain/secret.yaml": encrypted(manifest, key),
        }

    with ChartServer(tmp_path, private=True) as charts:
        charts.publish(
            "1.0.0", files=chart_files({"templates/map.yaml": config_map("word: '{{ .Values.word }}'")})
        )
        helm = {
            "repo": f"{charts.url}/stable",
            "chart": "app",
            "version": "1.0.0",
            "valuesFiles": ["values.yaml"],
        }
        repo.commit({"shop/fleet.yaml": {"helm": helm}, "plain/fleet.yaml": "{}"} | secrets("old"))
        access = {
            "helmSecretName": "charts",
            "helmRepoURLRegex": f"{charts.url}/",
            "decryption": {"secretName": "keys"},
        }
        documents = [
            document("GitRepo", "repo", repo=repo.url, **access),
            o.secret("charts", username=USER, password=PASSWORD, cacerts=AUTHORITY.certificate.decode()),
            o.secret("keys", data={"main.agekey": key.read_text()}),
        ]
        write_files(tmp_path, {"config.yaml": documents})
        arguments = ("--config", tmp_path / "config.yaml", "--namespace", namespace, "--log-level", "debug")
        first = cli("sync", *arguments)
    assert first.returncode == 0
    assert (space.data("settings"), space.secret("plain")) == ({"word": "old-hush"}, {"key": "old-hush"})

    repo.commit(secrets("new"))  # An exact version needs its server only once.
    diff = cli("diff", *arguments)
    assert diff.returncode == 1
    running = daemon(*arguments)
    running.until_state("", "Ready", repo.head)
    assert space.data("settings") == {"word": "new-hush"}

    shown = [first.stdout, first.stderr, diff.stdout, diff.stderr, running.log, running.metrics()]
    text = "".join([*shown, json.dumps(running.status()), stored(state_dir)])
    for secret in ("old-hush", "new-hush", PASSWORD, "AGE-SECRET-KEY"):
        assert secret not in text and base64.b64encode(secret.encode()).decode() not in text


def test_a_version_range_is_resolved_again_at_the_full_check(daemon, repo, server, namespace, tmp_path):
    space = Space(server, namespace)
    with ChartServer(tmp_path, tls=False) as charts:
        charts.publish("1.0.0")
        helm = {"repo": f"{charts.url}/stable", "chart": "app", "version": "^1.0"}
        repo.commit({"shop/fleet.yaml": {"helm": helm}} | raw("other", o.config_map("other")))
        daemon(repo.url, "--namespace", namespace, "--resync", "1s")
        assert until(lambda: space.data("app")) == {"version": "1.0.0"}

        charts.publish("2.0.0")
        charts.publish("1.1.0")
        until(lambda: space.data("app") == {"version": "1.1.0"})
