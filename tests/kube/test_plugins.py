"""Many clusters' credential plugins at once."""

import asyncio
import itertools
import json

import pytest

from reconciler.api.errors import TransientError
from reconciler.kube import auth_plugins
from reconciler.kube.credentials import Credentials
from reconciler.kube.kubeconfig import Address

EXEC = "client.authentication.k8s.io/v1"


@pytest.fixture
def cluster(server, tmp_path):
    """Makes the Credentials of one more cluster. Its plugin runs `script`, and logs its start and end."""
    answer = json.dumps({"apiVersion": EXEC, "kind": "ExecCredential", "status": {"token": server.token}})
    numbers = itertools.count()
    log = tmp_path / "log"

    def make(script="true", *, urgent=False, url=None, **more):
        logged = f"echo 1 >> {log}; {script}; echo -1 >> {log}; echo '{answer}'"
        user = {"exec": {"apiVersion": EXEC, "command": "sh", "args": ["-c", logged], **more}}
        path = server.write_kubeconfig(tmp_path / f"config-{next(numbers)}", user=user, url=url)
        return Credentials(Address(paths=str(path)), urgent=urgent)

    make.steps = lambda: [int(line) for line in log.read_text().split()] if log.exists() else []
    return make


def test_forty_different_plugins_run_a_few_at_a_time(cluster, kubeconfig):
    async def main():
        clusters = [cluster("sleep 0.3", env=[{"name": "CLUSTER", "value": str(n)}]) for n in range(40)]
        return await asyncio.gather(*map(kubeconfig.ask, clusters))

    assert asyncio.run(main()) == ["admin"] * 40
    assert cluster.steps().count(1) == 40
    assert 1 < max(itertools.accumulate(cluster.steps())) <= 8


def test_one_call_serves_forty_clusters_and_is_repeated_once_when_all_are_refused(cluster, kubeconfig):
    async def main():
        clusters = [cluster() for _ in range(40)]
        assert await asyncio.gather(*map(kubeconfig.ask, clusters)) == ["admin"] * 40
        assert cluster.steps() == [1, -1]
        for each in clusters:
            await each.login(rejected=await each.login())
        assert cluster.steps() == [1, -1, 1, -1]

    asyncio.run(main())


def test_a_plugin_that_is_told_its_cluster_is_shared_only_within_that_cluster(cluster, server):
    async def main():
        urls = [server.url, server.url, f"https://localhost:{server.port}"]
        clusters = [cluster(provideClusterInfo=True, url=url) for url in urls]
        await asyncio.gather(*(each.login() for each in clusters))

    asyncio.run(main())
    assert cluster.steps().count(1) == 2


@pytest.mark.parametrize("urgent", [False, True])
def test_plugins_that_hang_do_not_stop_another_cluster(urgent, cluster, kubeconfig, monkeypatch):
    if not urgent:
        monkeypatch.setattr(auth_plugins, "_SLOW_PLUGIN_SECONDS", 0.5)

    async def main():
        hung = [asyncio.create_task(cluster(f"sleep 10{n}").login()) for n in range(8)]
        async with asyncio.timeout(10):
            while len(cluster.steps()) < 8:
                await asyncio.sleep(0.02)
            assert await kubeconfig.ask(cluster(urgent=urgent)) == "admin"
        assert not any(task.done() for task in hung)

    asyncio.run(main())


def test_a_missing_plugin_shows_its_install_hint(cluster):
    with pytest.raises(TransientError, match=r"absent cannot be started .*; Get it from your cloud"):
        asyncio.run(cluster(command="absent", installHint="Get it\nfrom your cloud").login())
