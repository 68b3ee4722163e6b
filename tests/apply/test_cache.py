"""Judging live objects without holding up the event loop."""

import asyncio
import json
import threading
from types import SimpleNamespace

from reconciler.api.annotations import INTENT_MARK, PREFIX, REPO_LABEL
from reconciler.api.release import Settings, make_manifest
from reconciler.apply import body, health
from reconciler.apply.cache import ClusterCache
from reconciler.apply.objects import TrackedObject
from reconciler.apply.writer import desired_body
from reconciler.interpret.interpreters import Interpreters
from reconciler.kube.client import Client
from reconciler.kube.cluster import ClusterClient
from reconciler.kube.credentials import Credentials
from reconciler.kube.discovery import CONFIG_MAPS
from reconciler.kube.informer import Informers
from reconciler.kube.kubeconfig import Address
from reconciler.runtime.tasks import Activity
from tests.support import objects as o


def test_cel_runs_off_the_event_loop_and_an_old_verdict_does_not_outlive_its_manifest(tmp_path, monkeypatch):
    threads = []
    for module, name in ((health, "readiness_check"), (body, "override_expression")):
        real = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda text, real=real: threads.append(threading.current_thread()) or real(text)
        )
    overrides = json.dumps([{"path": "self.data.seen", "valueExpression": "self.data.key"}])
    annotations = {PREFIX + "readiness": "self.data.key == 'yes'", PREFIX + "overrides": overrides}
    manifest = make_manifest(o.config_map("a", "shop", annotations=annotations), Settings())
    tracked = TrackedObject(manifest.key, SimpleNamespace(label="repo", manager="us"))
    tracked.assign("bundle", manifest, Settings(), retains=False, fresh=True)

    async def main():
        activity = Activity()
        kube = ClusterClient(Client(Credentials(Address()), concurrency=1), "")
        cache = ClusterCache("local", kube, Interpreters(), activity, tmp_path, 70)
        for value, verdict in (("yes", "Healthy"), ("no", "Progressing")):
            live = o.config_map("a", "shop", annotations={INTENT_MARK: value}, key=value)
            cache.observe(tracked, live)
            assert tracked.health.status == "Progressing"
            await activity.until_idle()
            assert tracked.health.status == verdict
            assert (await desired_body(tracked, live, cache.interpreters))["data"] == {"seen": value}
        await cache.close()

    asyncio.run(main())
    assert threads and all(thread.name.startswith("workers") for thread in threads)


def test_a_full_check_passes_on_only_what_changed_or_is_distrusted(server, namespace):
    for name in ("changed", "distrusted", "same", "gone"):
        server.create(o.config_map(name, namespace, labels={REPO_LABEL: "repo"}))

    async def main():
        client, told = Client(Credentials(Address(paths=str(server.kubeconfig))), concurrency=1), {}
        informers = Informers(client, namespace, lambda key, _, live: told.update({key: live}), 70)
        await informers.get(CONFIG_MAPS)
        informers.distrust({key for key in told if key.name == "distrusted"})
        told.clear()
        server.patch("ConfigMap", "changed", namespace, {"data": {"key": "new"}})
        server.delete("ConfigMap", "gone", namespace)
        await informers.relist({("v1", "ConfigMap")})
        await client.close()
        return {key.name: bool(live) for key, live in told.items()}

    assert asyncio.run(main()) == {"changed": True, "distrusted": True, "gone": False}
