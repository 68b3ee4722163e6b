"""Looking at a large fleet: `status`, a scrape and the page's first paint, and repairs in the meantime."""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from benchmarks.table import Row
from benchmarks.workload import empty_cluster
from reconciler.runtime.programs import cache_dir
from reconciler.sandbox.daemon import COMMAND, Daemon, isolated_environment
from reconciler.sandbox.demo import Repository
from reconciler.sandbox.processes import scratch_folder
from reconciler.sandbox.server import Server
from tests.support import objects
from tests.support.browser import chromium, tab
from tests.support.fleets import Fleet
from tests.support.repo import write_files

_TRIALS = 5
_REPAIRS = 15


def run(apps: int) -> Iterator[Row]:
    """At the default of 1,000: 100 bundles of one ConfigMap, on 2,000 clusters that are namespaces of one server."""
    bundles, clusters = max(2, apps // 10), 2 * apps
    with scratch_folder() as folder, empty_cluster() as server:
        for number in range(bundles):
            files = {"fleet.yaml": {}, "app.yaml": objects.config_map(f"app-{number}", version="1")}
            write_files(folder / "bench" / f"app-{number}", files)
        fleet = Fleet(server, folder, Repository(folder / "bench"), {f"c{n}": {} for n in range(clusters)})
        env = isolated_environment(os.environ, server.folder, server.kubeconfig, cache_dir())
        daemon = Daemon(["--config", fleet.path], env, folder / "daemon.log")
        try:
            ready = f'reconciler_targets{{repo="shop",state="Ready"}} {float(bundles * clusters)}\n'
            daemon.process.until(
                lambda: time.sleep(1) or ready in daemon.metrics(), "every target", seconds=7200
            )
            size = f"{bundles:,} bundles by {clusters:,} clusters"
            status = partial(subprocess.run, [*COMMAND, "status"], env=env, check=True, capture_output=True)
            yield Row(f"`status`, {size}", median(_timings(status)), "s")
            yield Row(f"A scrape, {size}", median(_timings(daemon.metrics)), "s")
            yield Row(f"The page's first paint, {size}", _first_paint(daemon), "s")
            yield _repairs(server, fleet, daemon)
        finally:
            daemon.kill()


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _timings(work: Callable[[], object]) -> list[float]:
    return [_seconds(work) for _ in range(_TRIALS)]


def _first_paint(daemon: Daemon) -> float:
    """From the start of navigation, through signing in, to the frame after the matrix is drawn."""
    timings = []
    with chromium() as browser:
        for _ in range(_TRIALS):
            with tab(browser, daemon.url) as page:
                page.goto(f"{daemon.url}/#token={daemon.token}")
                page.wait_for_selector("#matrix td", state="attached")
                frame = "new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
                timings.append(page.evaluate(frame) / 1000)
    return median(timings)


def _repairs(server: Server, fleet: Fleet, daemon: Daemon) -> Row:
    def repair(cluster: str) -> None:
        server.patch("ConfigMap", "app-0", fleet.namespaces[cluster], {"data": {"version": "edited"}})
        while fleet.get(cluster, "app-0")["data"]["version"] != "1":
            time.sleep(0.001)

    def typical(clusters: list[str]) -> float:
        return 1000 * median(_seconds(partial(repair, cluster)) for cluster in clusters)

    names = list(fleet.labels)
    at_rest = typical(names[:_REPAIRS])
    with ThreadPoolExecutor() as pool:
        busy = pool.submit(typical, names[-_REPAIRS:])
        while not busy.done():
            daemon.metrics()
            # In a process of its own, so that parsing the answer does not hold up the stopwatch.
            subprocess.run(
                [*COMMAND, "status", "--state-dir", daemon.state_dir], check=True, capture_output=True
            )
    return Row("Drift repair during scrapes and `status`, median", busy.result(), "ms", "At rest", at_rest)
