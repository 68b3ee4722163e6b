"""The commands that write to clusters: `run`, `sync` and `uninstall`."""

import asyncio
import contextlib
import logging
import sys
from argparse import Namespace

from reconciler.api.errors import ReconcilerError
from reconciler.cli import output, questions
from reconciler.cli.inputs import execute, inputs_from
from reconciler.cli.remote import ask
from reconciler.converge.bundles.report import is_applied
from reconciler.kube.kubeconfig import Address
from reconciler.pipeline.commands import passes
from reconciler.pipeline.commands import uninstall as uninstalling
from reconciler.pipeline.engine import Engine, started
from reconciler.pipeline.reports import status
from reconciler.runtime.logs import printable
from reconciler.sharding.options import ReplicaOptions

_PROGRESS_SECONDS = 0.2


def run(args: Namespace) -> int:
    from reconciler.server import run as daemon

    options = daemon.DaemonOptions(
        listen=args.listen,
        interval=args.interval,
        resync=args.resync,
        watch_timeout=args.watch_timeout,
        token_file=args.token_file,
        read_token_file=args.read_token_file,
        replicas=ReplicaOptions(
            home=args.home or "",
            address=Address(paths=args.home_kubeconfig or "", context=args.home_context or ""),
            instance=args.instance,
            shards=args.shards,
            shard=args.shard or "",
            shard_label=args.shard_label or "",
            pull=args.pull or "",
            lease_seconds=args.lease_duration,
        ),
    )
    execute(daemon.run(inputs_from(args), options))
    return 0


def sync(args: Namespace) -> int:
    return execute(_sync(args))


async def _sync(args: Namespace) -> int:
    async with started(inputs_from(args), "sync") as engine:
        progress = engine.tasks.start(_show_progress(engine), "progress") if sys.stderr.isatty() else None
        in_time = await passes.sync(engine, wait=args.wait, approve=args.approve, seconds=args.timeout)
        if progress:
            progress.cancel()
            await asyncio.wait([progress])
        described = status.describe(engine)
        if args.output == "json":
            output.print_json(described)
        elif described["targets"]:
            output.print_targets(described["targets"], everything=False)
            if output.print_held(described["targets"], described["approvals"]):
                print("Release them with `reconciler sync --approve`, or put them back in Git.")
        return int(output.complain(passes.failures(engine, wait=args.wait, in_time=in_time)))


async def _show_progress(engine: Engine) -> None:
    from tqdm.contrib.logging import tqdm_logging_redirect

    loggers = [logging.getLogger("reconciler")]  # Their lines go above the bar, not through it.
    with tqdm_logging_redirect(
        total=0, unit=" objects", desc="applying", leave=False, loggers=loggers
    ) as bar:
        while True:
            items = [
                item for delivery in engine.deliveries() for item in delivery.tenant.index.items.values()
            ]
            bar.total, bar.n = len(items), sum(map(is_applied, items))
            bar.refresh()
            await asyncio.sleep(_PROGRESS_SECONDS + len(items) / 100_000)


def uninstall(args: Namespace) -> int:
    return execute(_uninstall(args))


async def _uninstall(args: Namespace) -> int:
    async with started(inputs_from(args), "sync", Engine.without_repositories) as engine:
        installation = await uninstalling.find(engine, args.repo)
        for tenant in installation.tenants:
            _refuse_while_followed(args, tenant.identity.label)
            objects = output.counted(len(tenant.index.items), "object")
            summary = f"{tenant.cluster.name}: {objects} of {tenant.identity.label}"
            print(printable(summary), file=questions.stream_for_details(args))
        if installation.tenants:
            questions.confirm("Delete them?", args)
        await uninstalling.remove(engine, installation, approve=args.approve, seconds=args.timeout)
        remaining = list(uninstalling.remaining(installation))
        if args.output == "json":
            clusters = [tenant.cluster.name for tenant in installation.tenants]
            left = [{"cluster": name, **key._asdict(), "message": why} for name, key, why in remaining]
            output.print_json({"clusters": clusters, "remaining": left, "errors": installation.errors})
        else:
            for name, key, why in remaining:
                print(printable(f"{name}: {key}: {why}"))
        return int(output.complain(installation.errors))


def _refuse_while_followed(args: Namespace, label: str) -> None:
    repos = []
    with contextlib.suppress(ReconcilerError):
        repos = ask(Namespace(server=None, token_file=None, state_dir=args.state_dir), "/api/status")["repos"]
    if any(repo["id"] == label for repo in repos):
        raise ReconcilerError(
            "a running daemon would deploy it again; remove its GitRepo, or stop the daemon, first"
        )
