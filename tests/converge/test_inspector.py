"""Judging live objects without holding up the event loop."""

import asyncio
import json
import threading
from types import SimpleNamespace

from reconciler.api.annotations import INTENT_MARK, PREFIX, REPO_LABEL
from reconciler.api.release import Settings, make_manifest
from reconciler.converge import health, overriding
from reconciler.converge.applying.desired import desired_body
from reconciler.converge.confirmations import Confirmations
from reconciler.converge.inspector import Inspector
from reconciler.converge.item import Item
from reconciler.converge.observer import Observer
from reconciler.interpret.interpreters import Interpreters
from reconciler.kube.client import Client
from reconciler.kube.credentials import Credentials
from reconciler.kube.discovery import CONFIG_MAPS
from reconciler.kube.kubeconfig import Address
from reconciler.runtime.tasks import Tasks
from tests.support import objects as o


def test_cel_runs_off_the_event_loop_and_an_old_verdict_does_not_outlive_its_manifest(tmp_path, monkeypatch):
    threads = []
    for module, name in ((health, "readiness_check"), (overriding, "override_expression")):
        real = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda text, real=real: threads.append(threading.current_thread()) or real(text)
        )
    overrides = json.dumps([{"path": "self.data.seen", "valueExpression": "self.data.key"}])
    annotations = {PREFIX + "readiness": "self.data.key == 'yes'", PREFIX + "overrides": overrides}
    manifest = make_manifest(o.config_map("a", "shop", annotations=annotations), Settings())
    item = Item(manifest.key, SimpleNamespace(label="repo", manager="us"))
    item.assign("bundle", manifest, Settings(), retains=False, fresh=True)

    async def main():
        judged = asyncio.Queue()
        site = SimpleNamespace(
            interpreters=Interpreters(),
            tasks=Tasks(),
            confirmations=Confirmations(tmp_path),
            activity=lambda _: None,
        )
        inspector = Inspector(site, judged.put_nowait)
        for value, verdict in (("yes", "Healthy"), ("no", "Progressing")):
            live = o.config_map("a", "shop", annotations={INTENT_MARK: value}, key=value)
            inspector.observe(item, live)
            assert item.health.status == "Progressing"
            await judged.get()
            assert item.health.status == verdict
            assert (await desired_body(item, live, site.interpreters))["data"] == {"seen": value}

    asyncio.run(main())
    assert threads and all(thread.name.startswith("workers") for thread in threads)


def test_a_full_check_passes_on_only_what_changed_or_is_distrusted(server, namespace):
    for name in ("changed", "distrusted", "same", "gone"):
        server.create(o.config_map(name, namespace, labels={REPO_LABEL: "repo"}))

    async def main():
        client, told = Client(Credentials(Address(paths=str(server.kubeconfig))), concurrency=1), {}
        observer = Observer(client, namespace, lambda key, _, live: told.update({key: live}), Tasks(), 70)
        await observer.feed(CONFIG_MAPS)
        observer.distrust({key for key in told if key.name == "distrusted"})
        told.clear()
        server.patch("ConfigMap", "changed", namespace, {"data": {"key": "new"}})
        server.delete("ConfigMap", "gone", namespace)
        await observer.relist({("v1", "ConfigMap")})
        await client.close()
        return {key.name: bool(live) for key, live in told.items()}

    assert asyncio.run(main()) == {"changed": True, "distrusted": True, "gone": False}
