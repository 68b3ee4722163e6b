"""What a folder lacks although nobody removed it is unreadable, and not absent."""

import os
import shutil
import subprocess
import sys

import pytest

from reconciler.api.errors import TransientError
from reconciler.sandbox.daemon import COMMAND
from tests.support.objects import config_map
from tests.support.repo import write_files

pytestmark = pytest.mark.slow  # A poll waits in real time for the folder to settle.

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")


@on_linux
@pytest.mark.parametrize("first_poll", [True, False])
@pytest.mark.parametrize(("name", "mode"), [("a.yaml", "w"), ("a.yaml", "a"), ("new.yaml", "w")])
def test_a_file_is_unreadable_until_its_writer_closes_it(follow, tmp_path, name, mode, first_poll):
    folder = tmp_path / "folder"
    write_files(folder, {"a.yaml": "one", "b.yaml": "two"})
    poll = follow(folder)
    if not first_poll:
        poll()
    with (folder / name).open(mode) as output, (folder / "b.yaml").open():
        print("the first half", file=output, flush=True)
        tree = poll().tree
        assert tree.read("b.yaml") == b"two"
        with pytest.raises(TransientError, match="being written"):
            tree.read(name)
    assert poll().tree.read(name).endswith(b"the first half\n")


@on_linux
def test_a_command_may_write_its_output_into_the_folder_that_it_reads(environment, tmp_path):
    folder = tmp_path / "folder"
    write_files(folder, {"a.yaml": config_map("a")})
    with (folder / "out.yaml").open("w") as output:
        subprocess.run([*COMMAND, "render", str(folder)], stdout=output, env=environment(), check=True)
    assert "name: a" in (folder / "out.yaml").read_text()


@pytest.mark.parametrize("options", [["--cone"], ["--cone", "--sparse-index"], ["--no-cone"]])
@pytest.mark.parametrize("version", ["3", "4"])
def test_what_a_sparse_checkout_leaves_out_is_unreadable(follow, repo, options, version):
    repo.commit({"apps/kept/a": "1", "apps/left/out/b": "2", "apps/kept/removed": "3"})
    repo.git("sparse-checkout", "set", *options, "apps/kept")
    repo.git("update-index", "--index-version", version)
    (repo.path / "apps/kept/removed").unlink()
    poll = follow(repo.path / "apps")
    tree = poll().tree
    assert (tree.read("kept/a"), tree.read("kept/removed")) == (b"1", None)
    with pytest.raises(TransientError, match="sparse checkout leaves it out"):
        tree.read("left/out/b")
    repo.git("sparse-checkout", "disable")
    assert poll().tree.read("left/out/b") == b"2"


def test_a_damaged_index_matters_only_to_a_sparse_checkout(follow, repo):
    repo.commit({"a": "1"})
    (repo.path / ".git/index").write_bytes(b"DIRC\0\0\0\2\0\0\0\1")
    assert follow(repo.path)().tree.read("a") == b"1"
    write_files(repo.path, {".git/info/sparse-checkout": "/a\n"})
    with pytest.raises(TransientError, match="cannot tell"):
        follow(repo.path)()


@pytest.mark.parametrize("removed", [None, ".git", ".gitmodules"])
def test_a_submodule_that_is_not_checked_out_is_unreadable(follow, repo, make_repo, tmp_path, removed):
    module = make_repo("module")
    module.commit({"a": "1"})
    repo.git("-c", "protocol.file.allow=always", "submodule", "add", module.url, "apps/module")
    repo.commit()
    assert follow(repo.path)().tree.read("apps/module/a") == b"1"

    clone = tmp_path / "clone"
    repo.git("clone", repo.url, str(clone))
    write_files(clone, {removed: None} if removed else {})
    with pytest.raises(TransientError, match="submodule is not checked out"):
        follow(clone)().tree.read("apps/module/a")
    if removed != ".git":
        with pytest.raises(TransientError, match="submodule is not checked out"):
            follow(clone / "apps/module")()
    shutil.rmtree(clone / "apps/module")
    assert follow(clone)().tree.read("apps/module/a") is None


def test_a_link_checked_out_as_text_is_unreadable_until_a_real_file_replaces_it(follow, repo, tmp_path):
    (repo.path / "link").symlink_to("a")
    repo.commit({"a": "1"})
    repo.git("clone", "--config", "core.symlinks=false", repo.url, str(tmp_path / "clone"))
    poll = follow(tmp_path / "clone")
    with pytest.raises(TransientError, match="checked out as a text file"):
        poll().tree.read("link")
    (tmp_path / "clone/link").write_text("2")
    assert poll().tree.read("link") == b"2"


def test_a_pipe_with_a_manifests_name_is_unreadable(follow, tmp_path):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "folder/a.yaml")
    with pytest.raises(TransientError, match="pipe"):
        follow(tmp_path / "folder")().tree.read("a.yaml")
