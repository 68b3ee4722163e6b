"""The commands that write nothing: `render` and `diff`."""

import sys
from argparse import Namespace

from reconciler.api.errors import UsageError
from reconciler.api.kinds import wave
from reconciler.api.release import Release
from reconciler.api.yaml_writer import write_documents
from reconciler.cli import output
from reconciler.cli.inputs import execute, inputs_from
from reconciler.commands.sync import run_diff
from reconciler.config.current import Role
from reconciler.controllers.manager import offline, reading_clusters, running
from reconciler.ledger.entries import Ledger
from reconciler.preview.diff import Difference
from reconciler.releases.staging import desired_state
from reconciler.runtime.logs import printable

_LINE_COLOURS = {"+": output.GREEN, "-": output.RED}


def render(args: Namespace) -> int:
    return execute(_render(args))


async def _render(args: Namespace) -> int:
    async with offline(inputs_from(args)) as (stores, _):
        clusters = list(stores.config.chosen.values())
        if len(clusters) > 1:
            names = ", ".join(cluster.name for cluster in clusters[:10])
            raise UsageError(
                f"there are {len(clusters)} clusters; choose one with --cluster, such as {names}"
            )
        await stores.activity.until_idle()
        errors = []
        for label in stores.config.repos_for(clusters[0].ref):
            if revision := stores.repos[label].revision:
                desired = await desired_state(revision, Ledger(), stores.resolver(clusters[0]), "")
                for name, unknown in sorted(desired.unknown.items()):
                    errors.append(f"bundle {name}: {unknown.message}")
                for name in sorted(desired.wanted):
                    _print_release(desired.wanted[name].release)
        return int(output.complain([*stores.problems(), *errors]))


def _print_release(release: Release | None) -> None:
    if release:
        for manifest in (*sorted(release.manifests, key=lambda m: wave(m.key)), *release.hooks):
            sys.stdout.write("---\n" + write_documents([manifest.parse()]))


def diff(args: Namespace) -> int:
    return execute(_diff(args))


async def _diff(args: Namespace) -> int:
    async with running(inputs_from(args), Role(writes=False), reading_clusters) as (stores, _):
        found, unrendered = await run_diff(stores)
        changes = [(cluster, each) for cluster, each in found if each.action != "error"]
        if args.output == "json":
            output.print_json({"differences": [_describe(cluster, each) for cluster, each in changes]})
        else:
            for cluster, each in changes:
                _print(cluster, each)
        errors = [f"{cluster}: {each.key}: {each.note}" for cluster, each in found if each.action == "error"]
        if output.complain([*stores.problems(), *unrendered, *errors]):
            return 2
        return 1 if changes else 0


def _describe(cluster: str, difference: Difference) -> dict[str, str]:
    facts = {
        "cluster": cluster,
        "bundle": difference.bundle,
        "action": difference.action,
        "note": difference.note,
    }
    return facts | difference.key._asdict() | {"diff": "\n".join(difference.lines())}


def _print(cluster: str, difference: Difference) -> None:
    title = f"{cluster}: {difference.action} {difference.key} (bundle {difference.bundle})"
    print(output.paint(printable(f"{title}: {difference.note}" if difference.note else title), output.BOLD))
    for line in map(printable, difference.lines()):
        print(output.paint(line, _LINE_COLOURS[line[0]]) if line[0] in _LINE_COLOURS else line)
