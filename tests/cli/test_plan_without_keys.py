"""`plan` and `validate` need no decryption key: an encrypted value is changed or unchanged."""

import json
import os
import subprocess

import pytest

from tests.support import objects as o
from tests.support.bundles import chart
from tests.support.charts import config_map_if
from tests.support.sops import ONLY_DATA


def edit(sops, path, pointer, value):
    """Changes one value as `sops edit` does, which keeps the ciphertext of the others."""
    env = os.environ | {"SOPS_AGE_KEY_FILE": str(sops.key_file)}
    subprocess.run(["sops", "set", path, pointer, json.dumps(value)], env=env, check=True)


def planned(cli, repo):
    done = cli("plan", repo.path, "--base", "HEAD")
    assert (done.returncode, done.stderr) == (1, "")
    assert "ENC[" not in done.stdout
    return done.stdout


def test_only_the_value_that_was_edited_is_changed(cli, repo, sops):
    secret = o.manifest("v1", "Secret", "login", stringData={"user": "ada", "password": "one"})
    repo.commit({"secret.yaml": sops.encrypt(secret, ONLY_DATA)})
    assert cli("plan", repo.path, "--base", "HEAD").returncode == 0

    edit(sops, repo.path / "secret.yaml", '["stringData"]["password"]', "two")

    printed = planned(cli, repo)
    assert "data.password: changed (hidden)" in printed
    assert "data.user" not in printed
    assert "there is no key" in cli("render", repo.path).stderr


def test_encrypted_values_show_where_they_flow_or_that_their_effect_is_unknown(cli, repo, sops):
    template = o.config_map(
        "app", url="db://{{ .Values.password }}", size="{{ .Values.size }}", host="{{ .Values.host }}"
    )
    files = chart("app", {"map": template}, fleet={"helm": {"valuesFiles": ["secret.yaml"]}})
    schema = {"properties": {"password": {"pattern": "^[a-z]{3}$"}}}
    values = sops.encrypt({"password": "one", "size": 3, "host": "db"})
    repo.commit(files | {"app/secret.yaml": values, "app/values.schema.json": json.dumps(schema)})
    assert cli("validate", repo.path, "--strict").returncode == 0

    edit(sops, repo.path / "app/secret.yaml", '["size"]', 4)
    assert "unknown: /size in app/secret.yaml has changed" in planned(cli, repo)

    edit(sops, repo.path / "app/secret.yaml", '["password"]', "two")
    printed = planned(cli, repo)
    assert "data.url: changed (hidden)" in printed
    assert "data.host" not in printed


def test_a_manifest_that_is_encrypted_as_a_whole_is_changed_or_unchanged(cli, repo, sops):
    repo.commit(
        {"secret.yaml": sops.encrypt(o.secret("login", password="one")), "map.yaml": o.config_map("a")}
    )
    assert cli("plan", repo.path, "--base", "HEAD").returncode == 0

    edit(sops, repo.path / "secret.yaml", '["data"]["password"]', "dHdv")

    assert "unknown: secret.yaml has changed" in planned(cli, repo)


@pytest.mark.parametrize(
    ("field", "name", "format", "text"),
    [
        ("envs", "a.env", "dotenv", "# note\nPASSWORD=one\n"),
        ("files", "a.ini", "ini", "[db]\n; note\nPASSWORD = one\n"),
        ("files", "a.pem", "binary", "one"),
        ("files", "a.json", "json", '{"password": "one"}'),
    ],
)
def test_a_generators_encrypted_file_is_changed(cli, repo, sops, field, name, format, text):
    generator = {"name": "app", field: [name], "options": {"disableNameSuffixHash": True}}
    repo.commit(
        {"kustomization.yaml": {"configMapGenerator": [generator]}, name: sops.encrypt(text, format=format)}
    )

    (repo.path / name).write_text(sops.encrypt(text.replace("one", "two"), format=format))

    [field_line] = [line for line in planned(cli, repo).splitlines() if line.startswith("      ")]
    assert field_line.endswith(": changed (hidden)")


def test_stand_ins_invent_no_deletion_and_no_error(cli, repo, sops):
    templates = {
        "map": o.config_map("{{ .Values.name }}"),
        "shared": config_map_if(".Values.shares", "shared"),
    }
    values = {"name": "web", "shares": False}
    for folder in "ab":
        files = chart(folder, templates, fleet={"helm": {"valuesFiles": ["secret.yaml"]}})
        repo.commit(files | {f"{folder}/secret.yaml": sops.encrypt(values)})
    checked = cli("validate", repo.path)
    assert (checked.returncode, "warning" in checked.stdout, "stand-ins" in checked.stdout) == (0, True, True)

    (repo.path / "a/secret.yaml").write_text(sops.encrypt(values))

    printed = planned(cli, repo)
    assert "a ConfigMap is named after an encrypted value" in printed
    assert "delete" not in printed
