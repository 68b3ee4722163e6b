"""A script reaches nothing but its object, and a bad one harms nothing but its own answer."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.interpret.documents import kiln, thing

pytestmark = pytest.mark.slow  # Worker processes run until they reach their limits.

KILN, WHEEL = "pottery.example/Kiln/health.lua", "pottery.example/Wheel/health.lua"
FINE = "return {status = 'Healthy'}"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def children(pid):
    return {
        int(each)
        for file in Path(f"/proc/{pid}/task").glob("*/children")
        for each in file.read_text().split()
    }


def running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def children_cpu():
    return sum(os.times()[2:4])


@pytest.mark.parametrize(
    ("hazard", "reason"),
    [
        ("while true do pcall(function() while true do end end) end", "stopped after"),
        ("local function f() return 1 + f() end f()", "stack overflow"),
        ("local s = 'x' while true do s = s .. s end", "memory"),
        ("local s = ('x'):rep(2^30)", "memory"),
        ("string.find(('a'):rep(200), ('a*'):rep(50) .. 'b')", "stopped after"),
        ("local t = {} for _ = 1, 60 do t = {t, t} end do return t end", "stopped after|memory"),
    ],
)
def test_a_runaway_script_is_stopped_and_the_next_call_works(using, hazard, reason):
    rules = using(argo={KILN: f"if obj.spec then {hazard} end {FINE}"})
    spent = children_cpu()
    health = rules.health(kiln({}))
    assert health.status == "Unknown"
    assert any(word in health.message for word in reason.split("|")), health
    assert children_cpu() - spent < 1  # Time on the clock would measure how busy the machine is.
    assert rules.health(kiln()).status == "Healthy"


def test_a_script_sees_no_files_processes_or_python(using):
    script = """local found = {}
        for _, name in ipairs{'io', 'debug', 'package', 'python', 'coroutine', 'load', 'loadstring',
            'loadfile', 'dofile', 'getfenv', 'setfenv', 'module', 'newproxy', 'collectgarbage'} do
          if _G[name] or pcall(require, name) then found[#found + 1] = name end
        end
        for name in pairs(os) do found[#found + 1] = name end
        local _, failure = pcall(require('kube').accuratePodRequirements, 1)
        return {status = 'Healthy', message = ('%s %s %s %s'):format(
          table.concat(found, ','), type(failure), getmetatable(''), ('').dump)}"""
    assert using(argo={KILN: script}).health(kiln()) == ("Healthy", "clock,date,difftime,time string nil nil")


def test_a_call_leaves_nothing_for_the_next(using):
    script = f"assert(not mark and not string.mark) mark, string.mark, table.insert = 1, 1, nil {FINE}"
    rules = using(argo={KILN: script, WHEEL: f"table.insert({{}}, 1) {FINE}"})
    objects = (kiln(), kiln(), thing("pottery.example/v1", "Wheel"))
    assert {rules.health(obj).status for obj in objects} == {"Healthy"}


def test_a_looping_script_starves_no_other(using):
    rules = using(argo={KILN: "while true do end", WHEEL: FINE})
    spent = children_cpu()
    with ThreadPoolExecutor(8) as threads:
        looping = [threads.submit(rules.health, kiln()) for _ in range(40)]
        sound = threads.submit(rules.health, thing("pottery.example/v1", "Wheel"))
    assert sound.result().status == "Healthy"
    assert {each.result().status for each in looping} == {"Unknown"}
    assert children_cpu() - spent < 8  # Running all 40 to their deadline would take 20 s.


def test_threads_get_their_own_answers(using):
    echo = "return {status = 'Healthy', message = obj.metadata.name}"
    rules = using(argo={KILN: echo, WHEEL: echo})
    objects = [thing("pottery.example/v1", ("Kiln", "Wheel")[n % 2], name=str(n)) for n in range(200)]
    with ThreadPoolExecutor(8) as threads:
        assert [health.message for health in threads.map(rules.health, objects)] == list(map(str, range(200)))


@linux_only
def test_workers_start_on_need_and_end_on_close(using):
    before = children(os.getpid())
    rules = using(argo={KILN: FINE})
    assert children(os.getpid()) == before
    rules.health(kiln())
    assert len(children(os.getpid()) - before) == 1
    rules.close()
    assert rules.health(kiln()).status == "Healthy"  # A reload may close it under a caller.
    assert children(os.getpid()) == before


@linux_only
@pytest.mark.parametrize("then", ["input()", "rules.health(kiln({}))"])
def test_a_killed_parent_leaves_no_worker(then):
    program = f"""
from tests.interpret.documents import kiln, using
rules = using(argo={{"{KILN}": "while obj.spec do end {FINE}"}})
print(rules.health(kiln()).status, flush=True)
{then}"""
    root, pipe = Path(__file__).parents[2], subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", program], cwd=root, stdin=pipe, stdout=pipe) as parent:
        assert parent.stdout.readline() == b"Healthy\n"
        [worker] = children(parent.pid)
        parent.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 20
    while running(worker):
        assert time.monotonic() < deadline
        time.sleep(0.02)
