"""A secret value shows in no output, whatever slip it is written with, and whichever side it is on."""

import json
import os
import random
import re
import subprocess

import pytest
import urllib3

from tests.support import objects as o
from tests.support.admission import webhook
from tests.support.bundles import chart, raw
from tests.support.git_servers import program
from tests.support.slips import SLIPS, carriers, leaked, new_secret
from tests.support.wait import until

SECRET = "Xk3vPq9wLm2zRt7bNc5d"
DEBUG = ("--log-level", "debug")


def everything_served(running):
    """The log, the metrics, and every answer of the API."""

    def get(path, **fields):
        headers = {"Authorization": f"Bearer {running.token}"}
        return urllib3.request("GET", running.url + path, fields=fields, headers=headers).data.decode()

    status = running.status()
    texts = [json.dumps(status), get("/api/matrix"), get("/api/history"), running.metrics()]
    for target in status["targets"]:
        place = {"id": status["repos"][0]["id"], "bundle": target["bundle"], "cluster": "default/local"}
        texts += [get("/api/target", **place), get("/api/diff", **place)]
        texts.append(get("/api/explain", bundle=target["bundle"]))
    return "\n".join([*texts, running.log])


def until_settled(running, commit):
    def settled():
        status = running.status()
        waiting = [
            t for t in status["targets"] if t["state"] in ("Pending", "WaitApplied") and not t["message"]
        ]
        return status["repos"][0]["commit"] == commit and status["targets"] and not waiting

    until(settled, 120, describe=running.status)


def bundles_with(slips, secrets):
    """The files of one bundle for each carrier and its slip."""
    files = {}
    for carrier, slip in slips.items():
        for path, text in ({"fleet.yaml": "{}"} | carriers(slip)[carrier]).items():
            files[f"{carrier}/{path}"] = text.replace("NAME", carrier).replace("VALUE", secrets[carrier])
    return files


@pytest.mark.parametrize("seed", range(int(os.environ.get("SLIP_SEEDS", "2"))))
def test_planted_secrets_are_in_no_output(app, tools, seed):
    """As many seeds as there are slips try every slip in every carrier."""
    generator = random.Random(seed)
    names = list(carriers(""))
    secrets = {name: new_secret(generator) for name in names}
    correct = bundles_with(dict.fromkeys(names, SLIPS[0]), secrets)
    slipped = bundles_with(
        {name: SLIPS[(seed + 5 * i + 1) % len(SLIPS)] for i, name in enumerate(names)}, secrets
    )
    printed = []

    def run(*arguments):
        done = app._cli(arguments[0], *app.source, *DEBUG, *arguments[1:])
        printed.append(done.stdout + done.stderr)

    base = app.repo.commit(correct)
    run("sync")
    for files in (slipped, correct):
        head = app.repo.commit(files)
        run("validate")
        run("plan", "--base", base)
        run("diff")
        running = app.start(*DEBUG)
        until_settled(running, head)
        printed.append(everything_served(running))
        running.stop()
        base = head

    lines = "\n".join(printed).replace("}, {", "\n").splitlines()
    assert [line for line in lines if leaked(secrets.values(), line)] == []
    assert "Traceback" not in "".join(lines)
    assert app.get("Secret", "raw", "data").keys() == {"pw"}


def test_a_slip_is_named_by_file_and_line_and_ordinary_keys_are_shown(app):
    head = "apiVersion: v1\nkind: Secret\nmetadata: {name: db}\nstringData:\n"
    app.repo.commit({"s.yaml": head + f"  {{user: ada,\n  pw:{SECRET}}}\n"})
    assert "s.yaml:6: a key in stringData of Secret db is not a valid name" in app.cli("sync", status=1)

    app.repo.commit({"s.yaml": head + f"  {{tls.key: a,{SECRET}}}\n"})
    printed = app.cli("diff", status=1)
    assert "+  tls.key: (hidden)" in printed
    assert "+  (hidden key): (hidden)" in printed


def test_a_repaired_key_that_was_a_value_is_not_named(app, cli):
    app.commit(o.secret("db", data={"user": "ada", SECRET: ""}))
    app.run()

    app.patch("Secret", "db", {"data": None})

    explained = until(lambda: "Drift repaired" in (text := cli("explain", "repo").stdout) and text)
    assert "data.(hidden key), data.user" in explained
    assert not leaked([SECRET], everything_served(app.daemon) + cli("history").stdout)


@pytest.mark.parametrize("ledger", ["kept", "lost"])
def test_a_field_that_no_longer_holds_a_secret_hides_its_live_value(app, tools, ledger):
    def release(value, **helm):
        template = "{apiVersion: v1, kind: ConfigMap, metadata: {name: app}, data: {url: '%s'}}"
        files = chart("app", {"map": template % value}, fleet={"helm": helm})
        return app.repo.commit(files)

    app.server.create(o.secret("values", app.namespace, data={"values.yaml": f"url: {SECRET}"}))
    release("{{ .Values.url }}", valuesFrom=[{"secretKeyRef": {"name": "values"}}])
    app.cli("sync")
    assert app.get("ConfigMap", "app", "data") == {"url": SECRET}
    if ledger == "lost":
        app.kubectl("delete", "secrets", "--selector", "reconciler.gitops/ledger")
    release("plain")

    printed = app.cli("diff", status=1)
    assert "-  url: (hidden, old value)\n+  url: plain" in printed
    app.run()
    assert not leaked([SECRET], printed + everything_served(app.daemon))

    app.daemon.stop()
    release("later")
    assert "-  url: plain\n+  url: later" in app.cli("diff", status=1)


def test_a_value_that_an_encrypted_patch_wrote_is_hidden_in_its_targets_diff(app, tools, tmp_path):
    key = tmp_path / "key"
    subprocess.run([program("age-keygen", "age"), "-o", key], check=True, capture_output=True)
    recipient = re.search(r"age1\w+", key.read_text())[0]
    operation = {"op": "add", "path": "/data/token", "value": SECRET}
    target = {"apiVersion": "v1", "kind": "ConfigMap", "ops": [operation]}
    encrypted = subprocess.run(
        ["sops", "--encrypt", f"--age={recipient}", "--input-type=json", "--output-type=json", "/dev/stdin"],
        input=json.dumps(o.manifest("reconciler.gitops/v1", "Patch", "app", patch=target)),
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    app.source += ("--age-key-file", key)
    app.repo.commit(raw("app", o.config_map("app", size="1")))
    app.cli("sync")
    app.repo.commit({"edit/fleet.yaml": "{}", "edit/patch.json": encrypted})
    app.cli("sync")
    assert app.get("ConfigMap", "app", "data", "token") == SECRET
    app.repo.commit(raw("app", o.config_map("app", size="2")))

    printed = app.cli("diff", status=1)

    assert "token: (hidden)" in printed
    assert not leaked([SECRET], printed)


def test_kubectls_copy_of_a_secret_is_not_shown(app):
    app.kubectl(
        "apply", "-f", "-", input=json.dumps(o.manifest("v1", "Secret", "db", stringData={"a": SECRET}))
    )
    app.commit(o.secret("db", a="new"))

    printed = app.cli("diff", status=1)

    assert "a: (hidden, old value)" in printed
    assert not leaked([SECRET], printed)


def test_a_webhook_that_echoes_a_secret_or_a_ledger_is_not_quoted(app, tmp_path):
    refused = {"db"}

    def echo(obj):
        return f"echo {json.dumps(obj)}" if obj["metadata"]["name"].startswith(tuple(refused)) else None

    with webhook(app.server, app.namespace, tmp_path, o.secret("probe"), echo):
        app.commit(o.secret("db", pw=SECRET))
        of_the_secret = app.cli("sync", status=1)
        refused.add("reconciler")
        app.commit(o.secret("db", pw=SECRET, user="ada"))
        of_the_ledger = app.cli("sync", status=1)

    for printed in (of_the_secret, of_the_ledger):
        assert 'admission webhook "test.example.com" denied the request' in printed
        assert "echo" not in printed


@pytest.mark.parametrize(
    "text",
    [
        *(f"kind: Secret\nstringData:{slip}" for slip in (" {pw:VALUE}", " {VALUE==}", " {pw: a,VALUE}")),
        "kind: Secret\ndata: {pw: VALUE!}",
        "kind: Secret\nstringData: {}\npw=VALUE: x",
        "kind: Secret\nstringData: {}\nVALUE:",
        "kind: Secret\n  pw:VALUE",
        "kind: GitRepo\nspec: {repo:https://ada:VALUE@git.invalid/a}",
        "kind: GitRepo\nspec: {repo: 'https://ada:VALUEgit.invalid/a'}",
        "kind: GitRepo\nspec: {repo: ' https://ada:VALUE@git.invalid/a'}",
    ],
)
def test_a_slip_in_the_configuration_is_not_quoted(cli, tmp_path, text):
    path = tmp_path / "config.yaml"
    api_version = "v1" if "Secret" in text else "reconciler.gitops/v1"
    cluster = "{apiVersion: reconciler.gitops/v1, kind: Cluster, metadata: {name: a}}"
    path.write_text(
        f"{cluster}\n---\napiVersion: {api_version}\nmetadata: {{name: a}}\n{text}\n".replace("VALUE", SECRET)
    )

    done = cli("validate", "--config", path, "--strict")

    assert done.returncode == 1
    assert "config.yaml:" in done.stdout
    assert not leaked([SECRET], done.stdout + done.stderr)


def test_a_refused_argument_is_shown_without_its_password(cli):
    done = cli("validate", ".", f"https://ada:{SECRET}@git.invalid/a")

    assert "unrecognized arguments: https://git.invalid/a" in done.stderr
