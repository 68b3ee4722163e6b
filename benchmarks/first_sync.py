"""A first sync, beside kubectl, helm and the bare requests. Each gets a new etcd and API server."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import replay
from benchmarks.meter import Cost, measure
from benchmarks.table import Row
from benchmarks.workload import NAMESPACE, Workload, empty_cluster, workload
from reconciler.api.yaml_writer import write_documents
from reconciler.runtime.installer import install_renderers
from reconciler.sandbox.daemon import COMMAND
from reconciler.sandbox.programs import install_control_plane
from tests.support.proxy import Proxy
from tests.support.repo import write_files

KUBECTL = "`kubectl apply --server-side`"


def run(apps: int) -> Iterator[Row]:
    with workload(apps) as load:
        ours, kubectl = deploy(load, sync_command(load)), deploy(load, kubectl_command(load))
        helm = deploy(load, _helm_command(load))
        with empty_cluster() as server:
            limit = replay.replay(load.objects, server)
            load.check_deployed(server)
    what = f"First sync of {len(load.objects):,} objects"
    for baseline, seconds in (
        (KUBECTL, kubectl.seconds),
        ("`helm install`", helm.seconds),
        (replay.NAME, limit),
    ):
        yield Row(f"{what}, start to exit", ours.seconds, "s", baseline, seconds)
    yield Row(f"{what}, client CPU", ours.cpu_seconds, "s", KUBECTL, kubectl.cpu_seconds)
    yield Row(f"{what}, peak memory", ours.megabytes, "MB", KUBECTL, kubectl.megabytes)


def deploy(load: Workload, command: Sequence[str | Path], delay: float = 0) -> Cost:
    with empty_cluster() as server, contextlib.ExitStack() as stack:
        env = load.environment(server)
        if delay:
            env["KUBECONFIG"] = str(stack.enter_context(Proxy(server, delay)).kubeconfig)
        cost = measure(command, env)
        load.check_deployed(server)
    return cost


def sync_command(load: Workload) -> list[str | Path]:
    return [*COMMAND, "sync", load.repository.url]


def kubectl_command(load: Workload) -> list[str | Path]:
    stream = load.folder / "all.yaml"
    stream.write_text(write_documents(load.objects))
    return [install_control_plane() / "kubectl", "apply", "--server-side", "-f", stream]


def _helm_command(load: Workload) -> list[str | Path]:
    """One release of them all, which is helm's quickest way."""
    chart = {"apiVersion": "v2", "name": "all", "version": "1.0.0"}
    write_files(load.folder / "chart", {"Chart.yaml": chart, "templates/all.yaml": load.objects})
    return [install_renderers() / "helm", "install", "all", load.folder / "chart", "--namespace", NAMESPACE]
