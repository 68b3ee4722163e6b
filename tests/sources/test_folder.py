import asyncio
import errno
import os
import shutil
import threading
import time

import pytest

from reconciler.api import limits
from reconciler.api.errors import ReconcilerError, TransientError
from reconciler.sources.folder import scan, source
from tests.sources.reading import files
from tests.support.repo import write_files

pytestmark = pytest.mark.slow  # A poll waits in real time for the folder to settle.


@pytest.fixture
def folder(tmp_path):
    write_files(tmp_path / "folder", {"a.yaml": "one", "sub/b.yaml": "two"})
    return tmp_path / "folder"


@pytest.fixture
def hurried(monkeypatch):
    for name, seconds in [
        ("QUIET_SECONDS", 0.02),
        ("QUIET_AFTER_LOSS_SECONDS", 0.05),
        ("PATIENCE_SECONDS", 0.3),
    ]:
        monkeypatch.setattr(source, name, seconds)


def swap(link, target):
    link.with_name("..tmp").symlink_to(target)
    link.with_name("..tmp").rename(link)


def update_volume(volume, number, content):
    """As the kubelet does it."""
    write_files(volume / f"..version{number}", content)
    swap(volume / "..data", f"..version{number}")
    for name in {path.split("/")[0] for path in content}:
        if not (volume / name).is_symlink():
            (volume / name).symlink_to(f"..data/{name}")
    shutil.rmtree(volume / f"..version{number - 1}", ignore_errors=True)


def test_ids_are_those_of_git(follow, repo):
    names = ["a.b", "a/x", "a0", "a-b/c/d/e", "a-b/f", ".github/ci.yaml", "caf\u00e9", "run"]
    write_files(repo.path, {name: name for name in names} | {os.fsdecode(b"odd\xff"): ""})
    (repo.path / "run").chmod(0o755)
    (repo.path / "link").symlink_to("./a/")
    (repo.path / "empty/too").mkdir(parents=True)
    repo.git("add", "--all")
    os.mkfifo(repo.path / "pipe")
    snapshot = follow(repo.path)()
    assert snapshot.commit == snapshot.tree.id == repo.git("write-tree")
    assert snapshot.tree.read(".github/ci.yaml") == b".github/ci.yaml"


def test_a_snapshot_never_changes_and_only_changed_files_are_read(follow, folder, hurried, monkeypatch):
    poll = follow(folder)
    first, read, original = poll(), [], scan._read
    monkeypatch.setattr(scan, "_read", lambda item: read.append(item.location) or original(item))
    assert poll() is first and not read
    (folder / "a.yaml").touch()
    assert poll() is first

    times = (folder / "a.yaml").stat()
    (folder / "a.yaml").write_text("ONE")
    os.utime(folder / "a.yaml", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert (files(poll())["a.yaml"], files(first)["a.yaml"]) == ("ONE", "one")
    assert set(read) == {str(folder / "a.yaml")}


def test_junk_and_the_state_directory_are_left_out(follow, folder):
    junk = ["node_modules/x/y", ".venv/z", "env/pyvenv.cfg", "env/lib/x", "state/x", ".git/HEAD"]
    write_files(folder, dict.fromkeys(junk, "x"))
    assert set(files(follow(folder, ignore=[folder / "state"])())) == {"a.yaml", "sub/b.yaml"}


def test_large_files_are_read_only_on_demand(follow, folder, monkeypatch):
    monkeypatch.setattr(scan, "HELD_FILE_BYTES", 10)
    (folder / "large").write_text("x" * 11)
    (folder / "huge").touch()
    os.truncate(folder / "huge", limits.BUNDLE_BYTES + 1)
    tree = follow(folder)().tree
    assert tree.read("large") == b"x" * 11
    with pytest.raises(ReconcilerError, match="is larger than"):
        tree.read("huge")
    (folder / "large").write_text("y" * 11)
    with pytest.raises(TransientError, match="being written"):
        tree.read("large")


def test_a_missing_folder_is_an_error(follow, folder, hurried):
    poll = follow(folder)
    poll()
    shutil.rmtree(folder)
    for attempt in (poll, follow(folder)):
        with pytest.raises(TransientError, match="No such file"):
            attempt()


def test_what_cannot_be_read_is_an_error_for_its_reader_until_it_can(follow, folder, hurried, monkeypatch):
    write_files(folder, {"fine": "1"})
    real = os.open

    def deny(path, *arguments, **options):  # Permissions mean nothing when the tests run as root.
        if str(path).endswith(("sub", "a.yaml")):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *arguments, **options)

    poll = follow(folder)
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", deny)
        denied = poll()
        assert poll() is denied
    assert denied.tree.read("fine") == b"1"
    for path in ("a.yaml", "sub/b.yaml"):
        with pytest.raises(TransientError, match="Permission denied"):
            denied.tree.read(path)
    assert files(poll()) == {"a.yaml": "one", "fine": "1", "sub/b.yaml": "two"}


@pytest.mark.parametrize("begin", [lambda path: path.write_text(""), lambda path: path.unlink()])
def test_a_save_in_two_steps_is_not_a_removal(begin, follow, folder):
    poll = follow(folder)
    poll()
    begin(folder / "a.yaml")
    threading.Timer(0.3, (folder / "a.yaml").write_text, ["new"]).start()
    assert files(poll())["a.yaml"] == "new"


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux's /proc")  # noqa: PTH112
def test_a_file_that_a_slow_command_is_filling_is_not_empty(follow, folder, hurried):
    poll = follow(folder)
    poll()
    with (folder / "a.yaml").open("w") as output:
        for part in ("first ", "second"):
            with pytest.raises(TransientError, match="being written"):
                poll().tree.read("a.yaml")
            print(part, end="", file=output, flush=True)
    assert files(poll())["a.yaml"] == "first second"


def test_a_half_finished_checkout_is_waited_for(follow, repo, hurried):
    repo.commit({"a": "1", "b": "2"})
    poll = follow(repo.path)
    poll()
    (repo.path / ".git/index.lock").touch()
    (repo.path / "a").unlink()
    with pytest.raises(TransientError, match=r"index\.lock"):
        poll()
    (repo.path / ".git/index.lock").unlink()
    assert files(poll()) == {"b": "2"}


def test_a_busy_log_holds_nothing_else_up(follow, folder, hurried):
    done = threading.Event()

    def log():
        with (folder / "log").open("ab", buffering=0) as file:
            while not done.wait(0.001):
                file.write(b"line\n")

    (folder / "log").touch()
    threading.Thread(target=log).start()
    try:
        poll = follow(folder)
        poll()
        (folder / "a.yaml").write_text("new")
        assert poll().tree.read("a.yaml") == b"new"
    finally:
        done.set()


def test_a_single_file_is_alone_in_its_tree(follow, folder):
    assert files(follow(folder / "a.yaml")()) == {"a.yaml": "one"}


def edited(root):
    def change(number):
        shutil.rmtree(root / "deep", ignore_errors=True)
        write_files(root, {"deep/er/a": str(number)})

    return root, change, "deep/er/a"


def replaced(root):
    def change(number):
        write_files(root / "next", {"a": str(number)})
        if number:
            (root / "live").rename(root / f"old{number}")
        (root / "next").rename(root / "live")

    return root / "live", change, "a"


def synced(below, name):
    def layout(root):
        def change(number):
            write_files(root / f".worktrees/{number}", {"apps/a": str(number)})
            swap(root / "current", f".worktrees/{number}")
            shutil.rmtree(root / f".worktrees/{number - 1}", ignore_errors=True)

        return root / "current" / below, change, name

    return layout


def mounted(below, name):
    return lambda root: (root / below, lambda n: update_volume(root / "volume", n, {"sub/a": str(n)}), name)


LAYOUTS = {
    "edited": edited,
    "replaced": replaced,
    "git-sync": synced("", "apps/a"),
    "below git-sync": synced("apps", "a"),
    "volume": mounted("volume", "sub/a"),
    "above a volume": mounted("", "volume/sub/a"),
    "file in a volume": mounted("volume/sub/a", "a"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_change_is_announced(layout, follow, run, tmp_path, hurried):
    path, change, name = LAYOUTS[layout](tmp_path / "root")
    change(0)
    followed = follow(path).source

    async def story():
        changed = asyncio.Event()
        watching = asyncio.create_task(followed.watch(changed.set))
        for number in range(4):
            if number:
                change(number)
            async with asyncio.timeout(5):  # Sooner than a watch would call for a poll anyway.
                seen = None
                while seen != {name: str(number)}:
                    await changed.wait()
                    changed.clear()
                    seen = files(await followed.poll())
            if number % 2:
                await asyncio.sleep(0.4)  # So that the next change meets watches that have been renewed.
                changed.clear()
        began = time.monotonic()
        watching.cancel()
        await asyncio.wait([watching])
        assert time.monotonic() - began < 2

    run(story())
    assert not any(thread.name.startswith("watch:") for thread in threading.enumerate())
