"""`reconciler status`."""

from argparse import Namespace
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from reconciler.cli import output
from reconciler.cli.remote import ask
from reconciler.telemetry.logs import printable

_MOST_OBJECTS = 40


def selected(args: Namespace, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    filters = {
        "bundle": [args.bundle] if args.bundle else (),
        "cluster": args.cluster,
        "repo": args.repo,
        "state": getattr(args, "state", ()),
    }
    for key, patterns in filters.items():
        if patterns:
            entries = [
                e
                for e in entries
                if key not in e or any(fnmatchcase(e[key].lower(), p.lower()) for p in patterns)
            ]
    return entries


def status(args: Namespace) -> int:
    answer = ask(args, "/api/status")
    answer["targets"], answer["objects"] = (
        selected(args, answer["targets"]),
        selected(args, answer["objects"]),
    )
    if args.output == "json":
        output.print_json(answer)
        return 0
    output.print_targets(answer["targets"], everything=True)
    if 0 < len(answer["objects"]) <= _MOST_OBJECTS:
        print()
        for obj in answer["objects"]:
            clusters = f"{obj['clusters']} cluster{'s' * (obj['clusters'] != 1)}"
            print(printable(f"{output.name_of(obj)}: {obj['summary']} on {clusters}"))
    if output.print_held(answer["targets"]):
        print("Release them with `reconciler approve`.")
    for problem in _problems(answer):
        print(output.paint(printable(problem), output.RED))
    return 0


def _problems(answer: dict[str, Any]) -> Iterator[str]:
    if answer["configError"]:
        yield f"configuration: {answer['configError']}"
    for section, word in (("repos", "repository"), ("clusters", "cluster")):
        yield from (
            f"{word} {entry['name']}: {entry['error']}" for entry in answer[section] if entry["error"]
        )
