"""What a command or a running process costs."""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

# A child's peak memory starts from its parent's, so a small process does the measuring.
_METER = """
import resource, subprocess, sys, time
started = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdout=sys.stderr).returncode
used = resource.getrusage(resource.RUSAGE_CHILDREN)
peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.perf_counter() - started, used.ru_utime + used.ru_stime, peak / 1e6)
sys.exit(status)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float


def measure(command: Sequence[str | Path], env: Mapping[str, str], *, status: int = 0) -> Cost:
    done = subprocess.run(
        [sys.executable, "-S", "-c", _METER, *command], env=env, capture_output=True, text=True
    )
    if done.returncode != status:
        raise SystemExit(done.stderr[-4000:])
    return Cost(*map(float, done.stdout.split()))


def megabytes(pid: int, field: str = "VmHWM") -> float:
    """Peak memory so far, or with `VmRSS` the present. Needs Linux, as does `cpu_seconds`."""
    line = next(
        line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith(field)
    )
    return int(line.split()[1]) * 1024 / 1e6


def cpu_seconds(pid: int) -> float:
    """The processor time of all of a process's threads. /proc would give it only in steps of 10 ms."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)
