"""Rollouts over generated fleets, with failures, outages, restarts and new commits."""

import random
from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.rollout import Partition, Strategy
from reconciler.rollout.partitions import lay_out, next_pass
from reconciler.rollout.targets import ABSENT, RolloutStatus, TargetStatus

amounts = st.one_of(st.none(), st.integers(0, 30), st.integers(0, 100).map(lambda percent: f"{percent}%"))
strategies = st.builds(
    Strategy,
    max_unavailable=amounts,
    max_unavailable_partitions=st.sampled_from([None, 0, 1]),
    auto_partition_size=st.sampled_from([None, 0, 40, "10%"]),
    auto_partition_threshold=st.sampled_from([1, 200]),
    max_new=st.sampled_from([7, 50]),
    partitions=st.lists(
        st.builds(Partition, cluster_group=st.sampled_from("abcd"), max_unavailable=amounts), max_size=4
    ),
    progress_deadline=st.just("0"),
    auto_rollback=st.just(False),
)


@dataclass
class Cluster:
    groups: set
    released: str
    healthy: bool = True
    offline: bool = False


class World:
    def __init__(self, strategy, size, dice):
        self.dice, self.version = dice, "v1"
        self.clusters = {
            ("default", f"c{n}"): Cluster(
                set(dice.sample("abcde", dice.choice([1, 1, 2]))), dice.choice(["v0"] * 9 + [ABSENT])
            )
            for n in range(size)
        }
        self.layout = lay_out(strategy, frozenset(self.clusters), self.matching)
        self.restart()

    def matching(self, criteria):
        return {ref for ref, cluster in self.clusters.items() if criteria.cluster_group in cluster.groups}

    def report(self, ref):
        cluster = self.clusters[ref]
        self.status.put(ref, TargetStatus(self.version, cluster.released, cluster.healthy, cluster.offline))

    def restart(self):
        """Nothing is known of a cluster until it reports, and they report one after another."""
        self.status, self.unread = (
            RolloutStatus(),
            self.dice.sample(sorted(self.clusters), len(self.clusters)),
        )
        for ref in self.clusters:
            self.status.put(ref, TargetStatus())

    def read_some(self, count):
        for _ in range(min(count, len(self.unread))):
            self.report(self.unread.pop())

    def disturb(self):
        roll = self.dice.random()
        if roll < 0.05:
            self.restart()
        elif roll < 0.12:
            self.version = f"v{int(self.version[1:]) + 1}"
            self.unread = self.dice.sample(sorted(self.clusters), len(self.clusters))
            for ref, target in list(self.status.targets.items()):
                self.status.put(ref, target._replace(staged=None))
        for ref, cluster in self.clusters.items():
            roll = self.dice.random()
            if roll < 0.004:
                cluster.offline = True
            elif roll < 0.008:
                cluster.healthy = cluster.released == ABSENT
            elif roll < 0.6 and (cluster.offline or not cluster.healthy):
                cluster.healthy, cluster.offline = True, False
            else:
                continue
            if self.status.targets[ref].staged is not None:
                self.report(ref)
            else:
                self.status.put(ref, TargetStatus())
        self.read_some(self.dice.randint(0, len(self.clusters)))

    def step(self):
        releases = next_pass(self.layout, self.status).releases
        disrupted = {ref for ref in releases if self.clusters[ref].healthy and self.clusters[ref].released}
        in_flight = {r for r, c in self.clusters.items() if c.released == self.version and not c.healthy}
        self.check_gates(releases)
        for ref in releases:
            assert not self.clusters[ref].offline
            self.clusters[ref].released, self.clusters[ref].healthy = self.version, False
            self.report(ref)
        self.check_budgets(disrupted, in_flight)

    def check_gates(self, releases):
        """Judged on the truth, not on what the board knows."""
        closed, reached = 0, set()
        for partition in self.layout.partitions:
            if closed <= self.layout.tolerated_partitions:
                reached |= partition.members
            closed += len(self.behind(partition)) > partition.tolerance
        assert set(releases) <= reached

    def behind(self, partition):
        return [
            r
            for r in partition.members
            if not (self.clusters[r].released == self.version and self.clusters[r].healthy)
        ]

    def check_budgets(self, disrupted, in_flight):
        """A healthy cluster is taken down only within the budgets. First installs take nothing down."""
        down = disrupted | in_flight
        assert not disrupted or len(down) <= max(1, self.layout.budget)
        for partition in self.layout.partitions:
            assert not disrupted & partition.members or len(down & partition.members) <= max(
                1, partition.budget
            )


@settings(derandomize=True, max_examples=120, deadline=None)
@given(strategies, st.sampled_from([1, 2, 3, 8, 25, 60, 250, 1000]), st.integers(0, 2**32))
def test_no_budget_is_exceeded_no_closed_gate_is_passed_and_a_healthy_fleet_finishes(strategy, size, seed):
    world = World(strategy, size, random.Random(seed))
    for _ in range(30):
        world.disturb()
        world.step()

    recovering = list(world.clusters)
    while recovering:
        for ref in recovering:
            world.clusters[ref].healthy, world.clusters[ref].offline = True, False
            world.report(ref)
        recovering = next_pass(world.layout, world.status).releases
        for ref in recovering:
            world.clusters[ref].released = world.version
    assert {cluster.released for cluster in world.clusters.values()} == {world.version}
