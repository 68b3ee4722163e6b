"""Writers whose settings are equal, on a real server."""

import asyncio
from dataclasses import replace

from reconciler.ledger.entries import Entry, Writer
from reconciler.ledger.journal import Journal
from reconciler.ledger.writer_lock import Contested, WriterLock
from reconciler.runtime.tasks import Activity
from tests.ledger.test_journal import stores


class Process:
    """It offers one commit again and again, as a daemon does whenever another has written the ledger."""

    def __init__(self, store, commit):
        self.commit = commit
        self.journal = Journal(store, Activity())
        self.lock = WriterLock(self.journal)
        self.lock.me = Writer(process=commit, host=commit, cluster="local", ref="a folder", settings="equal")

    def advanced(self, ledger):
        return replace(ledger, commit=self.commit, entries={"app": Entry(release=None, commit=self.commit)})

    async def offer(self):
        await self.journal.load()
        try:
            await self.lock.acquire(self.advanced, self.commit)
        except Contested as refusal:
            return str(refusal)
        await self.journal.change(lambda ledger: self.lock.signed(self.advanced(ledger)))
        return "written"


def test_the_second_of_two_writers_that_keep_undoing_each_other_stops(server, namespace):
    async def fight():
        async with stores(server, namespace, 2) as (one, two):
            first, second = Process(one, "first"), Process(two, "second")
            rounds = [(await first.offer(), await second.offer()) for _ in range(3)]
            await first.offer()
            challenge = asyncio.create_task(second.offer())
            while not challenge.done():
                await first.lock.defend()
            return rounds, challenge.result()

    rounds, refusal = asyncio.run(fight())

    assert rounds == [("written", "written")] * 3
    assert "keeps undoing this commit" in refusal
