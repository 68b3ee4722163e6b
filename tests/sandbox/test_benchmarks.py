import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("name", "row", "count"),
    [("first-sync", "First sync of 8 objects", 5), ("large-bundle", "Written to etcd", 1)],
)
def test_a_benchmark_runs(tools, environment, pytestconfig, name, row, count):
    command = [sys.executable, "-m", "benchmarks", name, "--apps", "2"]
    done = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(f"| {row}") == count
