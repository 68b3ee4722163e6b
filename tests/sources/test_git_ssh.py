import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from reconciler.api.errors import TransientError
from tests.sources.reading import files
from tests.support.git_servers import SshServer, program, ssh_key
from tests.support.wait import until


@pytest.fixture
def sshd(started, tmp_path, repo):
    repo.commit({"a": "1"})
    return started(SshServer(tmp_path / "sshd"))


def test_keys_work_as_editors_save_them_and_leave_nothing_behind(sshd, follow, repo, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    saved = {k: v.decode().strip().replace("\n", "\r\n").encode("utf-8-sig") for k, v in sshd.secret.items()}
    assert files(follow(sshd.url(repo), {"gitcredential": saved})()) == {"a": "1"}
    assert not list(Path(tempfile.tempdir).iterdir())
    assert not [fd for fd in Path("/proc/self/fd").glob("*") if "memfd:ssh" in os.path.realpath(fd)]


def test_an_unknown_or_changed_host_key_is_refused(sshd, follow, repo, tmp_path):
    changed = f"[127.0.0.1]:{sshd.port} {ssh_key(tmp_path / 'other')}".encode()
    for known_hosts in (b"", changed):
        with pytest.raises(TransientError, match="put the server's key in known_hosts"):
            follow(sshd.url(repo), {"gitcredential": sshd.secret | {"known_hosts": known_hosts}})()


def test_the_agent_is_used_only_when_the_secret_has_no_key(sshd, follow, repo, tmp_path, monkeypatch):
    ssh_key(tmp_path / "other")
    wrong = sshd.secret | {"ssh-privatekey": (tmp_path / "other").read_bytes()}
    with tempfile.TemporaryDirectory() as short:
        monkeypatch.setenv("SSH_AUTH_SOCK", f"{short}/agent")
        with subprocess.Popen([program("ssh-agent", "openssh"), "-D", "-a", f"{short}/agent"]) as agent:
            try:
                until(lambda: subprocess.run(["ssh-add", "-q", tmp_path / "sshd/client"]).returncode == 0)
                hosts_only = {"known_hosts": sshd.secret["known_hosts"]}
                assert files(follow(sshd.url(repo), {"gitcredential": hosts_only})()) == {"a": "1"}
                with pytest.raises(TransientError, match="check ssh-privatekey"):
                    follow(sshd.url(repo), {"gitcredential": wrong})()
            finally:
                agent.terminate()


def test_a_path_stays_a_path(sshd, follow, make_repo):
    odd = make_repo("it's $HOME; a repo!")
    odd.commit({"b": "2"})
    assert files(follow(sshd.url(odd), {"gitcredential": sshd.secret})()) == {"b": "2"}
