"""The commands that write nothing: `render` and `diff`."""

import sys
from argparse import Namespace

from reconciler.api.yaml_writer import write_documents
from reconciler.cli import output
from reconciler.cli.inputs import execute, inputs_from
from reconciler.commands.diff import run_diff
from reconciler.commands.render import run_render
from reconciler.preview.diff import Difference
from reconciler.runtime.logs import printable

_LINE_COLOURS = {"+": output.GREEN, "-": output.RED}


def render(args: Namespace) -> int:
    objects, errors = execute(run_render(inputs_from(args), fetch=args.fetch))
    for obj in objects:
        sys.stdout.write("---\n" + write_documents([obj]))
    sys.stdout.flush()  # The errors come last, also where both streams go to one file.
    return int(output.complain(errors))


def diff(args: Namespace) -> int:
    changes, errors = execute(run_diff(inputs_from(args), fetch=args.fetch))
    if args.output == "json":
        output.print_json({"differences": [_describe(cluster, each) for cluster, each in changes]})
    else:
        for cluster, each in changes:
            _print(cluster, each)
    if output.complain(errors):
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
