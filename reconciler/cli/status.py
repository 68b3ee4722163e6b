"""`reconciler status` and `reconciler history`."""

import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from reconciler.cli import output
from reconciler.cli.remote import ask
from reconciler.telemetry.logs import printable

_MOST_OBJECTS = 40


def selected(args: Namespace, entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """An entry that says nothing about a filter's subject passes it."""
    filters = {
        "bundle": [args.bundle] if args.bundle else (),
        "cluster": args.cluster,
        "clusters": args.cluster,
        "repo": args.repo,
        "state": getattr(args, "state", ()),
    }

    def fits(value: Any, patterns: Sequence[str]) -> bool:
        names = [
            name for name in (value if isinstance(value, list) else [value]) if name and isinstance(name, str)
        ]
        return not names or any(
            fnmatchcase(name.lower(), pattern.lower()) for name in names for pattern in patterns
        )

    return [
        e for e in entries if all(fits(e.get(key), patterns) for key, patterns in filters.items() if patterns)
    ]


def history(args: Namespace) -> int:
    events = selected(args, ask(args, "/api/history")["events"])
    if args.output == "json":
        output.print_json({"events": events})
        return 0
    rows = (
        (
            time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event["time"])),
            event["event"],
            event["bundle"] or event["repo"] or "(all)",
            event["commit"][:8],
            ": ".join(filter(None, (output.some(event["clusters"], event["count"]), event["message"]))),
        )
        for event in events
    )
    output.print_table(("TIME", "EVENT", "BUNDLE", "COMMIT", "DETAIL"), rows)
    return 0


def status(args: Namespace) -> int:
    answer = ask(args, "/api/status")
    answer |= {part: selected(args, answer[part]) for part in ("targets", "objects", "rollouts", "approvals")}
    if args.output == "json":
        output.print_json(answer)
        return 0
    output.print_targets(answer["targets"], everything=True)
    if 0 < len(answer["objects"]) <= _MOST_OBJECTS:
        print()
        for obj in answer["objects"]:
            clusters = f"{obj['clusters']} cluster{'s' * (obj['clusters'] != 1)}"
            print(printable(f"{output.name_of(obj)}: {obj['summary']} on {clusters}"))
    for rollout in (rollout for rollout in answer["rollouts"] if not rollout["finished"]):
        steps = " > ".join(f"{p['name']} {p['upToDate']}/{p['count']}" for p in rollout["partitions"])
        print(printable(f"Rollout of {rollout['bundle']}: {steps}. {rollout['message']}".rstrip()))
    if output.print_held(answer["targets"], answer["approvals"]):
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
