import subprocess
import sys


def test_the_first_sync_benchmark_runs(tools, environment, pytestconfig):
    command = [sys.executable, "-m", "benchmarks", "first-sync", "--apps", "2"]
    done = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("| First sync of 8 objects") == 5
