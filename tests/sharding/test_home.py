"""Leases, the fence and the record of decisions, on a real server."""

import asyncio
import contextlib
import random

import pytest

from reconciler.api.errors import TransientError
from reconciler.kube.kubeconfig import Address
from reconciler.ledger.decisions import Decision, Decisions, Subject
from reconciler.rollout.targets import Grant
from reconciler.sharding.config_maps import MOST_PACKED_BYTES, StoredMap, pack
from reconciler.sharding.decisions import DecisionExchange, HomeStorage
from reconciler.sharding.home import Home
from reconciler.sharding.options import ReplicaOptions
from reconciler.sharding.protocol import MOST_PUBLISHED_GRANTS, read_grants, write_grants


@pytest.fixture
def two_homes(server, namespace):
    options = ReplicaOptions(home=namespace, address=Address(paths=str(server.kubeconfig)), lease_seconds=3)

    def run(story):
        async def main():
            async with contextlib.AsyncExitStack() as stack:
                homes = [Home(options), Home(options)]
                for home in homes:
                    stack.push_async_callback(home.close)
                    await home.open()
                await story(*homes)

        asyncio.run(main())

    return run


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def test_one_wins_a_race_and_its_deadline_stops_writes_before_another_can_follow(
    two_homes, server, namespace
):
    async def story(*homes):
        leases = [home.lease("reconciler-leader") for home in homes]
        won = await asyncio.gather(*(lease.acquire() for lease in leases))
        assert sorted(won) == [False, True]
        home, winner, loser = homes[won.index(True)], leases[won.index(True)], leases[won.index(False)]
        client = home.connect(winner.check)
        await home.config_maps.write(client, "in-time", StoredMap(holder="x"))

        async with contextlib.AsyncExitStack() as crowd:  # The write begins in time, and waits for a slot.
            for _ in range(client.budget.limit):
                crowd.callback(client.budget.release, await client.budget.acquire())
            late = asyncio.create_task(home.config_maps.write(client, "late", StoredMap(holder="x")))
            await until(lambda: not winner.held)
            assert not await loser.acquire()
        with pytest.raises(TransientError, match="does not hold the Lease"):
            await late
        assert await client.get(f"{home.config_maps.path}/in-time")
        await home.persist(loser.acquire)

    mark = server.audit_mark()
    two_homes(story)
    assert [
        w.name for w in server.writes(mark) if (w.resource, w.namespace) == ("configmaps", namespace)
    ] == ["in-time"]


def test_the_record_holds_a_large_fleet_and_loses_no_concurrent_decision(
    two_homes, server, namespace, tmp_path
):
    chance = random.Random(1)
    rollbacks = {
        Subject("rollback", "shop", bundle, f"default/cluster-{n}"): Decision(
            {"undo": chance.randbytes(32).hex(), "input": chance.randbytes(8).hex()}, 1e9 + chance.random()
        )
        for bundle in ("web", "db")
        for n in range(10_000)
    }

    async def story(*homes):
        first, second = records = [Decisions(HomeStorage(home)) for home in homes]
        for home, record in zip(homes, records, strict=True):
            DecisionExchange(home, record.storage, record)
        first.merge(rollbacks)
        for n in range(50):
            second.set(Subject("approval", cluster=f"default/cluster-{n}"), "input")
        await until(lambda: len(second.about("rollback")) == 20_000 and len(first.about("approval")) == 50)
        sizes = [len(stored_map.packed) for stored_map in homes[0].config_maps.all.values()]
        assert sum(sizes) > MOST_PACKED_BYTES > 20 * max(sizes)

        for subject in first.about("approval"):
            first.set(subject, None)
        await until(lambda: not second.about("approval"))

    two_homes(story)


def test_the_most_grants_that_are_published_fit_in_one_object():
    chance = random.Random(1)
    many = [
        Grant(1e9 + n // 7, "shop", "web", chance.randbytes(32).hex(), ("default", chance.randbytes(8).hex()))
        for n in range(30_000)
    ]
    written = write_grants(many)
    assert len(pack(written)) < MOST_PACKED_BYTES
    assert len(read_grants(written)) == MOST_PUBLISHED_GRANTS
