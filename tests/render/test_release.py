"""Turning rendered objects into a release."""

import asyncio
import json
import threading

import pytest

from reconciler.api.annotations import PREFIX
from reconciler.api.release import Settings
from reconciler.render import release
from reconciler.render.job import Rendered
from reconciler.render.objects import read_objects
from tests.support.objects import config_map

OVERRIDES = json.dumps([{"path": "self.data.key", "valueExpression": "'a' + 'b'"}])


@pytest.mark.parametrize(
    ("count", "annotations", "thread"),
    [
        (1, {PREFIX + "readiness-group": "1"}, "MainThread"),
        (20, {}, "asyncio"),
        (1, {PREFIX + "readiness": "1 + 1 == 2"}, "workers"),
        (1, {"eno.azure.io/readiness-synced": "true"}, "workers"),
        (20, {PREFIX + "overrides": OVERRIDES}, "workers"),
    ],
)
def test_compiling_cel_holds_up_neither_the_loop_nor_its_executor(monkeypatch, count, annotations, thread):
    threads, finish = [], release.finish
    monkeypatch.setattr(
        release, "finish", lambda *given: threads.append(threading.current_thread().name) or finish(*given)
    )
    text = "\n---\n".join(json.dumps(config_map(f"map-{n}", annotations=annotations)) for n in range(count))
    rendered = Rendered(objects=read_objects(text.encode(), "maps.yaml"))
    made, _ = asyncio.run(release.finish_without_blocking(rendered, (), Settings(), "fleet.yaml"))
    assert len(made.manifests) == count
    assert [name.partition("_")[0] for name in threads] == [thread]
