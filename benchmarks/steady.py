"""The running daemon: at rest, repairing an edit, applying a small commit, and restarting."""

import contextlib
import http.client
import json
import shutil
import time
from collections.abc import Callable, Iterator
from statistics import median

from benchmarks.table import Row
from benchmarks.workload import IMAGE, NAMESPACE, Workload, app, empty_cluster, workload
from reconciler.model.durations import parse_duration
from reconciler.sandbox.daemon import Daemon
from reconciler.sandbox.server import Server
from tests.support import objects

_POLL = "100ms"
_REST_SECONDS = 10
_QUIET_SECONDS = 1
_TRIALS = 15  # Each on another object: repeated edits of one would be a fight, which backs off.


def run(apps: int) -> Iterator[Row]:
    with workload(apps) as load, empty_cluster(audit=True) as server:
        arguments = [load.repository.url, "--interval", _POLL]
        daemon = Daemon(arguments, load.environment(server), load.folder / "daemon.log")
        try:
            scene = _Scene(load, server, daemon)
            scene.settle()
            load.check_deployed(server)
            yield scene.rest()
            bare = scene.bare_apply()
            yield Row("Drift repair, median", scene.drift(), "ms", "One bare apply", bare)
            yield from scene.commits(bare)
            yield from scene.restart(keep_state=True)
            yield from scene.restart(keep_state=False)
        finally:
            daemon.kill()


class _Scene:
    def __init__(self, load: Workload, server: Server, daemon: Daemon) -> None:
        self._load, self._server, self._daemon = load, server, daemon

    def settle(self) -> None:
        """Waits until every bundle is applied at the newest commit, and the requests have ceased."""
        self._daemon.process.until(self._applied, "every bundle to be applied", seconds=900)
        self._daemon.process.until(self._quiet, "the requests to cease")

    def rest(self) -> Row:
        mark = self._server.audit_mark()
        time.sleep(_REST_SECONDS)
        asked = [request for request in self._server.requests(since=mark) if request.verb != "watch"]
        return Row(f"Requests in {_REST_SECONDS} s at rest, other than watch renewals", len(asked))

    def bare_apply(self) -> float:
        timings = []
        for trial in range(_TRIALS):
            started = time.perf_counter()
            self._server.apply(objects.deployment("bare", "default", replicas=0, image=f"nginx:{trial}"))
            timings.append(_milliseconds_since(started))
        return median(timings)

    def drift(self) -> float:
        """From the server's answer to an edit until a watch shows it undone."""
        timings = []
        edit = [{"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "edited"}]
        for name in self._load.names[:_TRIALS]:
            with self._watch(name) as until_image:
                self._server.patch("Deployment", name, NAMESPACE, edit, type="json")
                started = time.perf_counter()
                until_image(IMAGE)
                timings.append(_milliseconds_since(started))
        self.settle()
        return median(timings)

    def commits(self, bare: float) -> Iterator[Row]:
        timings, requests = [], []
        for trial, name in enumerate(self._load.names[-_TRIALS:]):
            # Spread the commits over the polling period, or each would fall at the same point in it.
            time.sleep(parse_duration(_POLL) * trial / _TRIALS)
            mark = self._server.audit_mark()
            with self._watch(name) as until_image:
                self._load.repository.edit(self._load.path(app(name)[0]), IMAGE, "nginx:next")
                started = time.perf_counter()
                until_image("nginx:next")
                timings.append(_milliseconds_since(started))
            self.settle()
            requests.append(len(self._server.requests(since=mark)))
        measure = f"One-file commit to applied, median, polling every {_POLL}"
        yield Row(measure, median(timings), "ms", "One bare apply", bare)
        yield Row("Requests for that commit, median", median(requests))

    def restart(self, *, keep_state: bool) -> Iterator[Row]:
        self._daemon.stop()
        if not keep_state:
            shutil.rmtree(self._daemon.state_dir)
        mark = self._server.audit_mark()
        self._daemon.start()
        self.settle()
        restart = f"a restart with the state directory {'kept' if keep_state else 'lost'}"
        yield Row(f"Writes after {restart}", len(self._server.writes(since=mark)))
        yield Row(f"Requests after {restart}", len(self._server.requests(since=mark)))

    def _applied(self) -> bool:
        # With no controllers, no Deployment or Ingress ever becomes ready.
        targets = self._daemon.status()["targets"]
        done = [
            t["state"] in ("Ready", "NotReady") and t["commit"] == self._load.repository.head for t in targets
        ]
        return done == [True] * len(self._load.names)

    def _quiet(self) -> bool:
        mark = self._server.audit_mark()
        time.sleep(_QUIET_SECONDS)
        return not self._server.requests(since=mark)

    @contextlib.contextmanager
    def _watch(self, name: str) -> Iterator[Callable[[str], None]]:
        """Yields a function that waits for a Deployment to change to an image."""
        server = self._server
        query = f"watch=1&resourceVersion=0&fieldSelector=metadata.name={name}"
        path = f"{server.path('Deployment', None, NAMESPACE)}?{query}"
        connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=server.tls, timeout=60)
        with contextlib.closing(connection):
            connection.request("GET", path, headers={"Authorization": f"Bearer {server.token}"})
            events = connection.getresponse()
            events.readline()  # The object as it is now.

            def until_image(image: str) -> None:
                for line in events:
                    if (
                        json.loads(line)["object"]["spec"]["template"]["spec"]["containers"][0]["image"]
                        == image
                    ):
                        return
                raise SystemExit(f"the watch of {name} ended early")

            yield until_image


def _milliseconds_since(started: float) -> float:
    return (time.perf_counter() - started) * 1000
