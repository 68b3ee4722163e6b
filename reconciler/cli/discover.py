"""The `discover` command: writes live objects out as a bundle."""

import re
import sys
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from reconciler.api.errors import ReconcilerError, UsageError
from reconciler.cli import arguments

_OPTIONS = """\
# While this says `enabled`, the bundle is only compared with the cluster: see `reconciler diff`.
# Change it to `completed` to adopt the objects in place.
discovery: enabled
"""


def add_arguments(parser: arguments.Parser) -> None:
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a new or empty folder for the bundle")
    arguments.repeated(parser, "--kind", metavar="KIND", help="such as deployments or Widget.example.com")
    arguments.option(parser, "-l", "--selector", metavar="SELECTOR", help="a label selector, as for kubectl")
    arguments.switch(parser, "--all-namespaces", help="search the whole cluster, rather than --namespace")
    arguments.add_clusters(parser)


def discover(args: Namespace) -> int:
    from reconciler.cli.inputs import execute

    if bool(args.namespace) == args.all_namespaces:
        raise UsageError("give either --namespace or --all-namespaces")
    if args.folder.exists() and (not args.folder.is_dir() or any(args.folder.iterdir())):
        raise UsageError(f"{args.folder} is not an empty folder; name a new one")
    _write(args.folder, execute(_files(args)))
    return 0


async def _files(args: Namespace) -> dict[str, str]:
    from dataclasses import replace

    from reconciler.api.yaml_writer import write_documents
    from reconciler.cli.inputs import inputs_from
    from reconciler.config.current import Role
    from reconciler.controllers.manager import reading_clusters, running
    from reconciler.releases import export
    from reconciler.runtime.logs import printable

    inputs = replace(inputs_from(args), namespace="")
    async with running(inputs, Role(writes=False, follows_repos=False), reading_clusters) as (stores, _):
        if len(stores.clusters) > 1:
            raise UsageError(f"there are {len(stores.clusters)} clusters; choose one with --cluster")
        [cluster] = stores.clusters.values()
        offers = cluster.resolver.offers
        found = await export.discover(cluster.kube, args.kind, args.selector, args.namespace or "", offers)
    for key, reason in found.skipped.items():
        print(printable(f"left out {key}: {reason}"), file=sys.stderr)
    if not found.objects:
        raise ReconcilerError("there is nothing to export; check --namespace, --kind and --selector")
    grouped: dict[str, list[object]] = {}
    for key, obj in sorted(found.objects.items()):
        name = re.sub(r"[^a-z0-9.-]", "_", f"{key.kind}-{key.name}".lower())[:200]
        grouped.setdefault(f"{key.namespace}/{name}.yaml".lstrip("/"), []).append(obj)
    return {"fleet.yaml": _OPTIONS} | {path: write_documents(objects) for path, objects in grouped.items()}


def _write(folder: Path, files: Mapping[str, str]) -> None:
    """Writes the files in order. `fleet.yaml` is first, so a watched folder is never deployed without it."""
    for name, text in files.items():
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        except OSError as error:
            raise ReconcilerError(f"cannot write {folder / name}: {error.strerror}") from None
        print(folder / name)
