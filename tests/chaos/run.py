"""python -m tests.chaos.run --faults N --seed S

The seed fixes the faults and their order. Where each one catches the daemon depends on timing.
"""

import argparse
import contextlib
import os
import random
import time
from collections import Counter
from typing import NamedTuple

from reconciler.runtime.installer import install_renderers
from reconciler.sandbox.processes import scratch_folder
from reconciler.sandbox.server import control_plane
from tests.chaos.promises import Promises
from tests.chaos.world import World

_FAULTS_BETWEEN_CHECKS = 50
_LONGEST_PAUSE_SECONDS = 0.2
_LONGEST_OUTAGE = 6  # In faults.


class Fault(NamedTuple):
    weight: int
    begin: object
    end: object = None


def faults_of(world):
    content, proxy = world.content, world.proxy
    return {
        "edit commit": Fault(10, content.edit),
        "add commit": Fault(6, content.add),
        "removal commit": Fault(7, content.remove),
        "mass removal": Fault(1, content.remove_most),
        "new bundle": Fault(5, content.add_bundle),
        "deleted bundle": Fault(3, content.remove_bundle),
        "moved objects": Fault(7, content.move),
        "renamed folder": Fault(7, content.rename),
        "revert": Fault(6, content.revert),
        "force push": Fault(2, content.force_push),
        "broken file": Fault(3, content.break_file, content.mend_file),
        "manual edit": Fault(8, world.edit_by_hand),
        "manual deletion": Fault(5, world.delete_by_hand),
        "kill -9": Fault(4, world.kill_daemon),
        "deleted state": Fault(2, world.delete_state),
        "corrupt state": Fault(2, world.corrupt_state),
        "full disk": Fault(3, world.fill_disk, world.free_disk),
        "server restart": Fault(1, world.restart_server),
        "429s": Fault(3, world.throttle, world.stop_throttling),
        "cut connections": Fault(9, proxy.cut),
        "refused connections": Fault(3, proxy.refuse, proxy.restore),
        "Git outage": Fault(3, world.lose_git, world.restore_git),
        "rollback": Fault(4, world.roll_back, content.release_anew),
        "moved chart": Fault(3, content.move_chart),
        "option edit": Fault(3, content.edit_option),
        "configuration edit": Fault(2, world.edit_configuration),
        "old branch": Fault(2, world.follow_old_branch, world.follow_main),
        "second writer": Fault(1, world.start_second_writer, world.stop_second_writer),
        "failing API": Fault(2, world.api.fail, world.api.recover),
    }


def schedule(faults, count, chance):
    """Every kind once, so that a short run has them all, and the rest by weight."""
    names = list(faults)[:count]
    names += chance.choices(list(faults), [fault.weight for fault in faults.values()], k=count - len(names))
    chance.shuffle(names)
    return names


def strike(world, faults, names, chance):
    ends = {}  # Outages overlap the faults that follow them.
    for number, name in enumerate(names):
        faults[name].begin()
        if faults[name].end:
            ends[name] = number + chance.randint(1, _LONGEST_OUTAGE)
        time.sleep(chance.uniform(0, _LONGEST_PAUSE_SECONDS))  # To catch the daemon at any point of its work.
        assert world.daemon.process.running, f"the daemon ended after: {names[: number + 1][-5:]}"
        for over in [name for name, end in ends.items() if end <= number or number == len(names) - 1]:
            faults[over].end()
            del ends[over]


def run(server, folder, count, seed):
    """Returns how often each fault struck. Raises AssertionError once a promise is broken."""
    chance, began = random.Random(seed), time.monotonic()
    with contextlib.ExitStack() as stack:
        world = World(server, folder, chance, stack)
        faults, promises = faults_of(world), Promises(world)
        names = schedule(faults, count, chance)
        try:
            promises.check()
            for start in range(0, count, _FAULTS_BETWEEN_CHECKS):
                batch = names[start : start + _FAULTS_BETWEEN_CHECKS]
                strike(world, faults, batch, chance)
                calm = time.monotonic()
                promises.check()
                now = time.monotonic()
                print(
                    f"{start + len(batch)} faults, {now - began:.0f} s; settled in {now - calm:.1f} s",
                    flush=True,
                )
        except Exception:
            print(f"seed {seed}; the daemon's log ends:\n{world.daemon.log[-8000:]}")
            raise
        print(f"{promises.throttled} requests got 429, and {promises.approved} held removals were approved")
        print(f"{world.rollbacks} releases were rolled back")
    return Counter(names)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    os.environ["PATH"] = f"{install_renderers()}{os.pathsep}{os.environ['PATH']}"
    with control_plane(audit=True) as server, scratch_folder() as folder:
        struck = run(server, folder, args.faults, args.seed)
    print(", ".join(f"{name}: {count}" for name, count in struck.most_common()))
    print(f"{args.faults} faults with seed {args.seed}, and no promise was broken")


if __name__ == "__main__":
    main()
