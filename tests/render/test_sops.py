import base64
import json
import re
import subprocess

import pytest

from reconciler.api.errors import InputError
from reconciler.api.yaml_writer import write_documents
from reconciler.render import scratch
from tests.support.git_servers import Listener, program
from tests.support.objects import config_map, manifest

MARKER = "hunter2-marker"
ONLY_DATA = "--encrypted-regex=^(data|stringData)$"


def secret(name):
    return manifest("v1", "Secret", name, stringData={"password": MARKER})


def text_of(*documents):
    return write_documents(documents)


def age_key():
    """The recipient, and the text of the key file."""
    text = subprocess.run([program("age-keygen", "age")], capture_output=True, check=True).stdout
    return re.search(rb"age1\w+", text)[0].decode(), text


@pytest.fixture(scope="module")
def key():
    return age_key()


@pytest.fixture
def encrypt(shop, tools, key):
    shop.configure({"keys": {"a.agekey": key[1]}}, decryption={"secretName": "keys"})

    def run(text, *flags, format="yaml"):
        types = [f"--input-type={format}", f"--output-type={format}"]
        command = ["sops", "--encrypt", f"--age={key[0]}", *types, *flags, "/dev/stdin"]
        return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout

    return run


def test_raw_manifests_are_decrypted_in_every_form(shop, encrypt):
    commented = "# é note\nwhen: 2024-01-02\nflag: yes\n" + text_of(secret("b"), secret("c"))
    files = {
        "a.yaml": encrypt(text_of(secret("a"))),
        "b.yaml": encrypt(commented, ONLY_DATA).replace("\n", "\r\n").encode("utf-16"),
        "d.json": encrypt(json.dumps(secret("d")), format="json"),
        "e.yaml": encrypt(text_of(secret("e")), format="binary"),
        "joined.yaml": "---\n".join(
            [encrypt(text_of(secret("f"))), text_of(secret("g")), encrypt(text_of(secret("h")))]
        ),
        "i.yaml": manifest("v1", "Secret", "i"),
        "overlays/x/i_patch.yaml": encrypt(text_of({"stringData": {"password": MARKER}})),
    }
    rendered = shop.render(files, yaml={"overlays": ["x"]})
    found = {d.value["metadata"]["name"]: d.value["stringData"] for d in rendered.objects}
    assert found == {name: {"password": MARKER} for name in "abcdefghi"}
    assert rendered.sensitive
    assert not any("sops" in document.value for document in rendered.objects)


def test_kustomize_inputs_are_decrypted_without_touching_disk(shop, encrypt, monkeypatch):
    written, write = [], scratch._write
    monkeypatch.setattr(
        scratch, "_write", lambda to, files: (written.extend(files.values()), write(to, files))
    )
    generator = {
        "name": "g",
        "envs": ["a.env"],
        "files": ["key.pem", "c.ini"],
        "options": {"disableNameSuffixHash": True},
    }
    files = {
        "kustomization.yaml": {
            "resources": ["one", "two"],
            "secretGenerator": [generator],
            "patches": [{"path": "p.yaml"}],
        },
        "one/kustomization.yaml": "resources: [../base]\nnamePrefix: one-",
        "two/kustomization.yaml": "resources: [../base]\nnamePrefix: two-",
        "base/kustomization.yaml": "resources: [s.yaml]",
        "base/s.yaml": encrypt(text_of(secret("s")), ONLY_DATA),
        "p.yaml": encrypt(text_of(manifest("v1", "Secret", "two-s", stringData={"more": MARKER})), ONLY_DATA),
        "a.env": encrypt(f"TOKEN={MARKER}\n", format="dotenv"),
        "c.ini": encrypt(f"[main]\ntoken = {MARKER}\n", format="ini"),
        "key.pem": encrypt(f"{MARKER}\r\n", format="binary"),
    }
    rendered = shop.render(files)
    found = {document.value["metadata"]["name"]: document.value for document in rendered.objects}
    assert found["one-s"]["stringData"] == {"password": MARKER}
    assert found["two-s"]["stringData"] == {"password": MARKER, "more": MARKER}
    generated = {name: base64.b64decode(value).decode() for name, value in found["g"]["data"].items()}
    assert generated == {"TOKEN": MARKER, "key.pem": f"{MARKER}\r\n", "c.ini": f"[main]\ntoken = {MARKER}\n"}
    assert rendered.sensitive
    assert written and not any(MARKER.encode() in data for data in written)


def test_values_files_are_decrypted(shop, encrypt):
    files = {
        "fleet.yaml": "helm: {valuesFiles: [secret.yaml]}",
        "secret.yaml": encrypt(f"token: {MARKER}"),
        "Chart.yaml": "apiVersion: v2\nname: app\nversion: 1.0.0",
        "templates/a.yaml": config_map("a", token="{{ .Values.token }}"),
    }
    rendered = shop.render(files)
    assert (rendered.objects[0].value["data"], rendered.sensitive) == ({"token": MARKER}, True)
    assert MARKER not in repr(shop.bundle) + repr(shop.prepare())


@pytest.mark.parametrize(
    "beside",
    [{}, {"kustomization.yaml": "resources: [a.yaml]"}, {"fleet.yaml": "helm: {valuesFiles: [a.yaml]}"}],
)
def test_without_the_right_key_a_file_is_an_error(shop, encrypt, key, beside, monkeypatch):
    monkeypatch.setenv("SOPS_AGE_KEY", key[1].decode())  # The daemon's own key is not the repository's.
    shop.scan({"a.yaml": encrypt(text_of(secret("a")), ONLY_DATA), **beside})
    named = {"decryption": {"secretName": "keys"}}
    for secrets, spec, problem in (
        ({}, {}, "spec.decryption.secretName"),
        ({}, named, "a Secret 'keys'"),
        ({"keys": {"b.agekey": age_key()[1]}}, named, "no key in Secret 'keys'"),
    ):
        shop.configure(secrets, **spec)
        with pytest.raises(InputError, match=f"a.yaml: .*{problem}"):
            shop.render()


def test_a_file_edited_after_encryption_is_refused(shop, encrypt):
    with pytest.raises(InputError, match="changed after"):
        shop.render({"a.yaml": encrypt(text_of(secret("a")), ONLY_DATA).replace("name: a", "name: b")})


def test_ciphertext_is_never_applied(shop, encrypt):
    whole = encrypt(text_of(secret("a")), ONLY_DATA)
    with pytest.raises(InputError, match="still encrypted"):
        shop.render({"a.yaml": whole.partition("sops:")[0]})
    with pytest.raises(InputError, match="still encrypted"):
        shop.render({"templates/a.yaml": whole, "Chart.yaml": "apiVersion: v2\nname: app\nversion: 1.0.0"})


def test_an_encrypted_file_that_is_not_deployed_needs_no_key(shop, encrypt):
    values = encrypt("token: a")
    shop.configure()
    assert (
        shop.objects({"v.yaml": values, "a.yaml": config_map("a", file=values)})["a"]["data"]["file"]
        == values
    )


def test_a_render_is_not_shared_with_a_repository_that_has_other_keys(shop, encrypt):
    first = shop.prepare({"a.yaml": encrypt(text_of(secret("a")))})
    shop.configure({"keys": {"b.agekey": age_key()[1]}}, decryption={"secretName": "keys"})
    assert shop.prepare().digest != first.digest


@pytest.mark.parametrize("format", ["yaml", "json", "dotenv"])
def test_metadata_cannot_make_sops_call_a_server(shop, encrypt, format):
    calls = []
    with Listener(lambda connection: calls.append(1)) as vault:
        entry = {"vault_address": f"http://127.0.0.1:{vault.port}", "engine_path": "a", "key_name": "b"}
        entry |= {"created_at": "2024-01-01T00:00:00Z", "enc": "vault:v1:x"}
        text = encrypt("A=1\n" if format == "dotenv" else '{"a": 1}', format=format)
        text = text.replace("sops:\n", f"sops:\n    hc_vault: [{json.dumps(entry)}]\n")
        text = text.replace('"sops": {', f'"sops": {{"hc_vault": [{json.dumps(entry)}],')
        if format == "dotenv":
            text += "".join(f"sops_hc_vault__list_0__map_{name}={value}\n" for name, value in entry.items())
        shop.configure({"keys": {"b.agekey": age_key()[1]}}, decryption={"secretName": "keys"})
        with pytest.raises(InputError, match="no key in Secret"):
            shop.render({"kustomization.yaml": "secretGenerator: [{name: a, files: [a]}]", "a": text})
    assert not calls


def test_pgp_keys_decrypt(shop, tools, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GNUPGHOME", str(tmp_path_factory.mktemp("gpg")))

    def run(*command, text=""):
        return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout

    gpg = (program("gpg", "gnupg"), "--batch", "--passphrase=")
    try:
        run(*gpg, "--quick-generate-key", "test@example.com", "future-default")
        fingerprint = re.search(r"fpr:+(\w+)", run(*gpg, "--list-keys", "--with-colons"))[1]
        armoured = run(*gpg, "--armor", "--comment=note", "--export-secret-keys")
        types = ("--input-type=yaml", "--output-type=yaml")
        encrypted = run("sops", "-e", f"--pgp={fingerprint}", *types, "/dev/stdin", text=text_of(secret("a")))
    finally:
        run(program("gpgconf", "gnupg"), "--kill", "gpg-agent")
    shop.configure({"keys": {"a.asc": armoured.encode()}}, decryption={"secretName": "keys"})
    assert shop.objects({"a.yaml": encrypted}) == {"a": secret("a")}
