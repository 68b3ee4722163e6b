import asyncio
import errno
import os
import shutil
import time
import tracemalloc

import pytest

from reconciler.api.errors import TransientError
from reconciler.sources.git import store
from tests.sources.reading import files


def cache_file(git_cache):
    [file] = git_cache.glob("*/*")
    return file


def test_the_cache_is_private_and_outlives_a_restart(web, follow, repo, run, git_cache):
    text = os.urandom(20_000).hex()
    repo.commit({"large": text})
    poll = follow(web.url(repo))
    poll()
    run(poll.source.close())
    file = cache_file(git_cache)
    assert [path.stat().st_mode & 0o777 for path in (file.parent, file)] == [0o700, 0o600]

    web.bytes_sent = 0
    repo.commit({"small": "1"})
    assert files(follow(web.url(repo))()) == {"large": text, "small": "1"}
    assert web.bytes_sent < 2000


def test_the_cache_stays_bounded_under_old_snapshots(web, follow, repo, git_cache, monkeypatch):
    monkeypatch.setattr(store, "SLACK_BYTES", 1000)
    still = os.urandom(5000).hex()
    poll, seen = follow(web.url(repo)), []
    for _ in range(25):
        content = {"still": still, "moving": os.urandom(2000).hex()}
        repo.commit(content)
        web.bytes_sent = 0
        seen.append((poll(), content))
        assert cache_file(git_cache).stat().st_size < 22_000
        assert len(seen) == 1 or web.bytes_sent < 5000
    assert all(files(snapshot) == content for snapshot, content in seen)


def test_a_deleted_cache_is_rebuilt(web, follow, repo, git_cache):
    repo.commit({"a": "1"})
    poll = follow(web.url(repo))
    first = poll()
    shutil.rmtree(git_cache.parent)
    assert files(poll()) == {"a": "1"}
    repo.commit({"b": "2"})
    assert (files(poll()), files(first)) == ({"a": "1", "b": "2"}, {"a": "1"})
    assert cache_file(git_cache).exists()


DAMAGE = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "flipped": lambda data: data[:1000] + bytes([data[1000] ^ 1]) + data[1001:],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("restart", [False, True])
def test_a_damaged_cache_never_gives_wrong_content_and_heals(damage, restart, follow, repo, run, git_cache):
    content = {"a": os.urandom(5000).hex()}
    repo.commit(content)
    poll = follow(repo.url)
    first, file = poll(), cache_file(git_cache)
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    if restart:
        run(poll.source.close())
        poll = follow(repo.url)
    else:
        with pytest.raises(TransientError, match="damaged"):
            files(first)
    assert files(poll()) == content


def test_a_full_disk_is_an_outage(web, follow, repo, monkeypatch):
    repo.commit({"a": "1"})
    poll = follow(web.url(repo))
    first = poll()
    repo.commit({"b": "2"})
    write, room = os.pwrite, iter([1000, 10])

    def fill(fd, data, offset):
        if not (size := next(room, 0)):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(fd, data[:size], offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", fill)
        with pytest.raises(TransientError, match="free some space"):
            poll()
    assert (files(first), files(poll())) == ({"a": "1"}, {"a": "1", "b": "2"})


def test_sources_that_share_a_state_directory_leave_each_other_alone(web, follow, repo, run):
    sources = [follow(web.url(repo)).source for _ in range(3)]

    async def poll_all():
        return await asyncio.gather(*(source.poll() for source in sources))

    seen = []
    for number in range(5):
        repo.commit({"a": str(number)})
        seen += [(snapshot, {"a": str(number)}) for snapshot in run(poll_all())]
    assert all(files(snapshot) == content for snapshot, content in seen)


def test_a_long_unused_cache_is_removed(follow, make_repo, git_cache):
    old, new = make_repo("old"), make_repo("new")
    old.commit({"a": "1"})
    new.commit({"a": "2"})
    follow(old.url)()
    unused = cache_file(git_cache)
    for path in (unused, unused.parent):
        os.utime(path, (0, time.time() - 40 * 24 * 3600))
    store._remove_unused.cache_clear()
    follow(new.url)()
    assert cache_file(git_cache) != unused


def test_memory_does_not_grow_with_each_commit_to_a_wide_folder(follow, repo):
    repo.commit({f"file-{number}": "same" for number in range(500)})
    poll, held = follow(repo.url), []
    tracemalloc.start()
    try:
        for number in range(12):
            repo.commit({"file-0": str(number)})
            assert len(poll().tree.listing("")) == 500
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[-1] - held[1] < 400_000  # Ten listings take over 1 MB.
