"""A folder as a Source. Nothing on disk is atomic, so a change counts only once it has settled."""

import asyncio
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from reconciler.api.errors import TransientError
from reconciler.api.tree import Snapshot
from reconciler.sources.folder import writers
from reconciler.sources.folder.contents import Content, being_written, build_tree, read_contents
from reconciler.sources.folder.survey import Item, Survey, survey
from reconciler.sources.git.checkout import lineage_of

QUIET_SECONDS = 0.15
QUIET_AFTER_LOSS_SECONDS = 1.0  # A file that is gone or shorter may delete something, so wait longer.
PATIENCE_SECONDS = 5.0
_COARSE_CLOCK_SECONDS = 2.0


class FolderSource:
    def __init__(self, path: Path, ignore: Sequence[Path]) -> None:
        self._path, self._ignore = path, ignore
        self._polling = asyncio.Lock()
        self._contents: dict[str, Content] = {}
        self._items: dict[str, Item] = {}
        self._restless: set[str] = set()  # Files that never settle, such as a log.
        self._snapshot: Snapshot | None = None

    async def poll(self) -> Snapshot:
        async with self._polling:
            lineage = await asyncio.to_thread(lineage_of, self._path)
            found = await self._survey()
            if self._snapshot and found.items == self._items and lineage == self._snapshot.lineage:
                return self._snapshot
            while True:  # The files and the branch must be those of one moment.
                contents = await self._settle(found)
                before, lineage = lineage, await asyncio.to_thread(lineage_of, self._path)
                if lineage == before:
                    break
                found = await self._survey()
            tree = await asyncio.to_thread(build_tree, contents)
            if self._snapshot is None or (self._snapshot.tree.id, self._snapshot.lineage) != (
                tree.id,
                lineage,
            ):
                self._snapshot = Snapshot(tree, tree.id, lineage=lineage)
            self._contents = contents
            self._items = {path: content.item for path, content in contents.items()}
            return self._snapshot

    async def watch(self, changed: Callable[[], None]) -> None:
        from reconciler.sources.folder.watching import watch_folder

        await watch_folder(self._path, self._ignore, changed)

    async def close(self) -> None:
        """Nothing is open between polls."""

    async def _survey(self) -> Survey:
        try:
            return await asyncio.to_thread(survey, self._path, self._ignore)
        except TransientError:
            if self._snapshot is None:
                raise
        await asyncio.sleep(QUIET_AFTER_LOSS_SECONDS)  # It may be between the two renames of a swap.
        return await asyncio.to_thread(survey, self._path, self._ignore)

    async def _settle(self, before: Survey) -> dict[str, Content]:
        """Reads the files between two surveys that agree."""
        give_up, contents = time.monotonic() + PATIENCE_SECONDS, self._contents
        while True:
            await asyncio.sleep(await asyncio.to_thread(self._quiet_needed, before))
            contents = await asyncio.to_thread(read_contents, before.items, contents)
            lock = await asyncio.to_thread(writers.checkout_lock, before.root, before.changed_ns)
            # Before the second survey, which then shows the last bytes of a writer that has just finished.
            open_files = await asyncio.to_thread(self._open_for_writing, before)
            after = await self._survey()
            moving = {path for path, _ in before.items.items() ^ after.items.items()}
            late = time.monotonic() > give_up
            if not lock and before.items.keys() == after.items.keys() and (late or moving <= self._restless):
                self._restless = moving
                return await asyncio.to_thread(_without_unfinished, after, moving | open_files, contents)
            if late:
                reason = (
                    f"Git holds {lock}; remove that if no git is running" if lock else "files come and go"
                )
                raise TransientError(f"{self._path} is still being changed: {reason}")
            if lock:
                await asyncio.sleep(QUIET_SECONDS)
            before = after

    def _quiet_needed(self, found: Survey) -> float:
        lost = self._items.keys() - found.items.keys() or self._shrunk(found)
        if (
            self._snapshot is None
        ):  # Nothing says what the files held before, so an empty one may have shrunk.
            lost = {path for path, item in found.items.items() if item.size == 0 and not item.problem}
        quiet = QUIET_AFTER_LOSS_SECONDS if lost else QUIET_SECONDS
        if found.changed_ns % 10**9 == 0:  # Two writes in one tick of this file system would look alike.
            quiet = _COARSE_CLOCK_SECONDS
        if self._snapshot:  # Another machine's clock may have set the times, so do not rely on them.
            return quiet
        return min(quiet, max(0.0, quiet - (time.time() - found.changed_ns / 1e9)))

    def _shrunk(self, found: Survey) -> set[str]:
        """Files that are shorter than they were, or were unfinished then."""
        known = ((path, item, self._items.get(path)) for path, item in found.items.items())
        return {
            path for path, new, old in known if old and (new.size < old.size or old == being_written(new))
        }

    def _open_for_writing(self, found: Survey) -> set[str]:
        """`command > file` empties the file at once, and may take any time to fill it.

        Every file that is new or changed is checked, which at the first poll is every file.
        """
        changed = {item.location: path for path, item in found.items.items() if item != self._items.get(path)}
        return {changed[location] for location in writers.open_for_writing(changed.keys())}


def _without_unfinished(found: Survey, paths: set[str], contents: dict[str, Content]) -> dict[str, Content]:
    return contents | read_contents({path: being_written(found.items[path]) for path in paths}, {})
