import subprocess
import tempfile
from pathlib import Path

import pytest

from reconciler.api.errors import ReconcilerError
from tests.support.git_servers import program, ssh_key


@pytest.fixture
def verifying(follow, repo):
    """A poll that trusts what its `trusted` holds."""
    trusted = {}
    poll = follow(repo.url, {"signers": trusted}, verify={"secretName": "signers"})
    poll.trusted = trusted
    return poll


def refused(poll, message):
    with pytest.raises(ReconcilerError, match=message):
        poll()


def tamper(repo):
    forged = repo.git("cat-file", "commit", "HEAD") + " and more\n"
    repo.git("update-ref", "HEAD", repo.git("hash-object", "-w", "-t", "commit", "--stdin", input=forged))


def test_ssh_signatures(verifying, repo, tmp_path):
    ada, eve = ssh_key(tmp_path / "ada"), ssh_key(tmp_path / "eve")
    repo.commit({"a": "0"})
    refused(verifying, "is not signed")

    for name, value in [
        ("gpg.format", "ssh"),
        ("commit.gpgsign", "true"),
        ("user.signingkey", tmp_path / "ada"),
    ]:
        repo.git("config", name, value)
    signed = repo.commit({"a": "1"}, "Subject\n\ngpgsig in the message\n indented")
    for line, message in [
        (f"eve@example.com {eve}", "unknown"),
        (f'ada@example.com valid-before="20200101" {ada}', "expired"),
        (f'ada@example.com namespaces="file" {ada}', "does not match"),
    ]:
        verifying.trusted["allowed_signers"] = line.encode()
        refused(verifying, message)
    verifying.trusted["allowed_signers"] = f"ada@example.com {ada}\r\neve@example.com {eve}".encode(
        "utf-8-sig"
    )
    assert verifying().commit == signed

    subprocess.run(["ssh-keygen", "-q", "-k", "-f", tmp_path / "krl", tmp_path / "ada.pub"], check=True)
    for revoked in (ada.encode("utf-16"), (tmp_path / "krl").read_bytes()):
        verifying.trusted["revoked_keys"] = revoked
        refused(verifying, "revoked")
    verifying.trusted["revoked_keys"] = eve.encode()
    assert verifying().commit == signed
    tamper(repo)
    refused(verifying, "does not match")


@pytest.fixture
def gpg(monkeypatch):
    def call(*arguments):
        command = [program("gpg", "gnupg"), "--batch", "--passphrase", "", *arguments]
        return subprocess.run(command, check=True, capture_output=True).stdout

    program("gpg-agent", "gnupg")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # A socket's path must be short.
        monkeypatch.setenv("GNUPGHOME", home)
        call.home = Path(home)
        yield call
        subprocess.run(["gpgconf", "--homedir", home, "--kill", "gpg-agent"], check=True)


def test_gpg_signatures(verifying, repo, gpg):
    gpg("--quick-generate-key", "test@example.com", "ed25519")
    repo.git("config", "commit.gpgsign", "true")
    repo.git("config", "user.signingkey", "test@example.com")
    signed = repo.commit({"a": "1"})
    refused(verifying, "unknown key")
    verifying.trusted["test.asc"] = gpg("--export", "--armor").replace(b"\n", b"\r\n")
    assert verifying().commit == signed

    [revocation] = (gpg.home / "openpgp-revocs.d").iterdir()
    for content, message in [(revocation.read_bytes(), "revoked key"), (b"nonsense", "cannot import")]:
        verifying.trusted["a-revocation.asc"] = content
        refused(verifying, message)
    del verifying.trusted["a-revocation.asc"]
    tamper(repo)
    refused(verifying, "does not match")


def test_a_backdated_signature_by_an_expired_gpg_key(verifying, repo, gpg):
    (gpg.home / "gpg.conf").write_text("faked-system-time 20200101T000000!\n")
    gpg("--quick-generate-key", "test@example.com", "ed25519", "sign", "1d")
    repo.git("commit", "--allow-empty", "--gpg-sign=test@example.com", "--message", "Old")
    verifying.trusted["test.asc"] = gpg("--export", "--armor")
    refused(verifying, "expired key")


def test_a_missing_secret_trusts_nobody(follow, repo):
    repo.commit({"a": "1"})
    refused(follow(repo.url, verify={"secretName": "signers"}), "'signers', which is missing")
