"""`plan` over a large fleet from a cold start, and how soon the quick commands answer."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.table import Row
from reconciler.runtime.installer import cache_dir
from reconciler.sandbox.daemon import COMMAND, isolated_environment
from tests.support import objects
from tests.support.fleets import document
from tests.support.repo import Repo

_ENVS, _REGIONS = ("dev", "test", "prod"), 20


def run(apps: int) -> Iterator[Row]:
    """1,000 apps mean 100 bundles on 10,000 clusters."""
    bundles, clusters = max(1, apps // 10), apps * 10
    with tempfile.TemporaryDirectory() as temporary:
        home = Path(temporary)
        env, repo = isolated_environment(os.environ, home, home / "none", cache_dir()), Repo(home / "repo")
        repo.commit(_configuration(clusters, "dev") | _bundles(range(bundles), "1"))
        changes = {
            "one bundle edited": _bundles(range(1), "2"),
            "one cluster relabelled": _configuration(clusters, "prod"),
            "every bundle edited": _bundles(range(bundles), "3"),
            "most objects deleted": {
                f"apps/{n}/all.yaml": objects.service(f"app-{n}") for n in range(bundles)
            },
        }
        for number, (name, files) in enumerate(changes.items()):
            repo.commit(files)
            words = ["plan", "--config", str(repo.path / "fleet"), "--base", "HEAD~1", "-o", "markdown"]
            seconds, megabytes = _measure([*words, "--state-dir", str(home / f"state-{number}")], env, 1)
            yield Row(f"`plan`, {bundles:,} bundles on {clusters:,} clusters, {name}", seconds, "s")
            yield Row("Its peak memory", megabytes, "MB")
        for words, status in ((["--help"], 0), (["status"], 1)):
            seconds = median(_measure(words, env, status)[0] for _ in range(9))
            yield Row(f"Start-up of `{words[0]}`", seconds * 1000, "ms")


def _measure(words: list[str], env: dict[str, str], expected: int) -> tuple[float, float]:
    start = time.perf_counter()
    with subprocess.Popen(
        [*COMMAND, *words], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as child:
        _, status, usage = os.wait4(child.pid, 0)
    assert os.waitstatus_to_exitcode(status) == expected, words
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def _configuration(count: int, first_env: str) -> dict[str, object]:
    clusters = [
        document("Cluster", f"c{n}", {"env": _ENVS[n % 3] if n else first_env, "region": f"r{n % _REGIONS}"})
        for n in range(count)
    ]
    source = document("GitRepo", "shop", repo="..", paths=["apps"], targets=[{"clusterSelector": {}}])
    return {"fleet/config.yaml": [*clusters, source]}


def _bundles(numbers: range, version: str) -> dict[str, object]:
    """Each has a namespace for each environment, and stays out of one region."""
    files: dict[str, object] = {}
    for n in numbers:
        name, region = f"app-{n}", {"matchLabels": {"region": f"r{n % _REGIONS}"}}
        by_env = [
            {"clusterSelector": {"matchLabels": {"env": env}}, "defaultNamespace": env} for env in _ENVS
        ]
        files[f"apps/{n}/fleet.yaml"] = {
            "targetCustomizations": [{"clusterSelector": region, "doNotDeploy": True}, *by_env]
        }
        files[f"apps/{n}/all.yaml"] = [
            objects.deployment(name, image=f"app:{version}"),
            *(make(name) for make in (objects.service, objects.config_map, objects.service_account)),
        ]
    return files
