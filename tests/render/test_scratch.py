import asyncio
import os

import pytest

from reconciler.api.errors import InputError
from reconciler.render.scratch import Scratch


def test_a_starting_process_clears_only_what_the_dead_left(tmp_path):
    async def main():
        async with Scratch(tmp_path).folder({"a/b": b"1"}) as folder:
            (tmp_path / "scratch/left/over").mkdir(parents=True)
            Scratch(tmp_path)
            assert list((tmp_path / "scratch").iterdir()) == [folder]
            assert ((folder / "a/b").read_bytes(), folder.stat().st_mode & 0o77) == (b"1", 0)
        assert not folder.exists()

    asyncio.run(main())


@pytest.mark.parametrize("name", ["../a", "a/../../b", ""])
def test_files_stay_inside(tmp_path, name):
    async def main():
        async with Scratch(tmp_path).folder({name: b""}):
            pass

    with pytest.raises(InputError):
        asyncio.run(main())
    assert not list((tmp_path / "scratch").iterdir())


def test_a_secret_is_a_pipe_that_can_be_read_again(tmp_path):
    async def main():
        async with Scratch(tmp_path).folder({}, secret={"s": b"x" * 100_000}) as folder:
            assert (folder / "s").is_fifo()
            return [len((folder / "s").read_bytes()) for _ in range(20)]

    assert asyncio.run(main()) == [100_000] * 20


def test_one_folder_is_in_use_for_each_core(tmp_path):
    async def use(scratch):
        async with scratch.folder({}):
            return len(list((tmp_path / "scratch").iterdir()))

    async def main():
        return await asyncio.gather(*(use(Scratch(tmp_path)) for _ in range(os.cpu_count() * 3)))

    assert max(asyncio.run(main())) <= os.cpu_count()
