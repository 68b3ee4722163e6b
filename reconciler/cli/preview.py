"""The commands that write nothing: `render` and `diff`."""

import sys
from argparse import Namespace

from reconciler.api.errors import UsageError
from reconciler.api.kinds import wave
from reconciler.api.yaml_writer import write_documents
from reconciler.cli import output
from reconciler.cli.inputs import execute, inputs_from
from reconciler.converge.diff import Difference
from reconciler.pipeline.commands import passes
from reconciler.pipeline.engine import started
from reconciler.runtime.logs import printable

_LINE_COLOURS = {"+": output.GREEN, "-": output.RED}


def render(args: Namespace) -> int:
    return execute(_render(args))


async def _render(args: Namespace) -> int:
    async with started(inputs_from(args), "offline") as engine:
        clusters = engine.chosen_clusters()
        if len(clusters) > 1:
            names = ", ".join(cluster.name for cluster in clusters[:10])
            raise UsageError(
                f"there are {len(clusters)} clusters; choose one with --cluster, such as {names}"
            )
        errors = []
        for repository in engine.repositories_for(clusters[0]).values():
            if desired := await passes.offline(engine, repository, clusters[0]):
                errors += [
                    f"bundle {name}: {unknown.error}" for name, unknown in sorted(desired.unknown.items())
                ]
                for release in (
                    entry.release for _, entry in sorted(desired.wanted.items()) if entry.release
                ):
                    for manifest in (*sorted(release.manifests, key=lambda m: wave(m.key)), *release.hooks):
                        sys.stdout.write("---\n" + write_documents([manifest.parse()]))
        return int(output.complain([*passes.problems(engine), *errors]))


def diff(args: Namespace) -> int:
    return execute(_diff(args))


async def _diff(args: Namespace) -> int:
    async with started(inputs_from(args), "preview") as engine:
        found = [(cluster, each) for cluster, some in (await passes.diff(engine)).items() for each in some]
        changes = [(cluster, each) for cluster, each in found if each.action != "error"]
        if args.output == "json":
            output.print_json({"differences": [_describe(cluster, each) for cluster, each in changes]})
        else:
            for cluster, each in changes:
                _print(cluster, each)
        errors = [f"{cluster}: {each.key}: {each.note}" for cluster, each in found if each.action == "error"]
        return (
            2
            if output.complain([*passes.problems(engine), *passes.render_failures(engine), *errors])
            else int(bool(changes))
        )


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
