"""Puts a plan into words: as text, and as Markdown for a pull request."""

import difflib
import json
import re
from collections.abc import Iterator, Sequence

from reconciler.api.data import Json, Object
from reconciler.api.secrecy import HIDDEN
from reconciler.api.yaml_writer import write_documents
from reconciler.cli.output import counted, name_of, some
from reconciler.runtime.logs import printable

COMMENT_BYTES = 60_000  # GitHub takes 65,536 characters. The rest is for what a workflow adds.
_LINE_LENGTH = 300
_MOST_NOTES = 20
_SIGNS = {"create": "+", "delete": "-", "hold": "!", "keep": "=", "hook": "*"}
_URGENCY = {"delete": 0, "hold": 0}


def headline(plan: Object) -> str:
    summary = plan["summary"]
    if not summary["bundles"]:
        return "The plan is incomplete." if plan["errors"] else "No object changes on any cluster."
    actions = ", ".join(f"{count:,} to {action}" for action, count in summary["actions"].items())
    scope = f"{counted(summary['bundles'], 'bundle')} on {counted(summary['clusters'], 'cluster')}"
    if not actions:
        return f"{scope}."
    return f"{scope}: {actions}.".replace("to hold", "held").replace("to hook", "to run")


def bundle_lines(bundle: Object, *, fields: bool = True) -> Iterator[str]:
    """Yields a bundle's part of the plan. The first character of a line says what it is, as in a diff."""
    yield f"# bundle {bundle['bundle']}, of {bundle['repo']}"
    for group in bundle["groups"]:
        verb = {"added": "added to", "removed": "removed from", "": "on"}[group["placement"]]
        yield f"@@ {verb} {counted(len(group['clusters']), 'cluster')}: {some(group['clusters'])} @@"
        yield from (f"! error: {line}" for line in group["error"].splitlines())
        yield from (f"  {note}" for note in group["notes"])
        yield from (f"? unknown: {note}" for note in group["unknown"])
        for change in sorted(group["changes"], key=lambda change: _URGENCY.get(change["action"], 1)):
            title = f"{_SIGNS.get(change['action'], '~')} {change['action']} {name_of(change)}"
            yield f"{title}: {change['note']}" if change["note"] else title
            if fields:
                for field in change["fields"]:
                    yield from _field_lines(field)
        if group["options"]:
            yield "~ options"
            for field in group["options"]:
                yield from _field_lines(field)
    if bundle["paused"]:
        yield f"! paused, so not yet on {counted(len(bundle['paused']), 'cluster')}: {some(bundle['paused'])}"
    if bundle["rollout"]:
        yield "  rollout: " + " > ".join(map(_partition, bundle["rollout"]))


def _partition(stage: Object) -> str:
    facts = [
        f"{stage['changed']:,} of {stage['count']:,}",
        stage["maxUnavailable"] < stage["count"] and f"{max(1, stage['maxUnavailable']):,} at a time",
        stage["approval"] and "needs approval",
        stage["soakSeconds"] and f"soaks {stage['soakSeconds']:g}s",
        stage["query"] and "has a query",
    ]
    return f"{stage['name']} ({', '.join(filter(None, facts))})"


def _field_lines(field: Object) -> Iterator[str]:
    path = field["path"]
    sides = {sign: field[key] for sign, key in (("-", "before"), ("+", "after")) if key in field}
    mark = next(iter(sides)) if len(sides) == 1 else " "
    blocks = {sign: _block(value) for sign, value in sides.items()}
    if list(sides.values()) == [HIDDEN, HIDDEN]:
        yield f"      {path}: changed {HIDDEN}"
    elif not any(blocks.values()):
        shown = " -> ".join(v if v == HIDDEN else json.dumps(v, ensure_ascii=False) for v in sides.values())
        yield f"{mark}     {path}: {shown}"
    else:
        lines = {sign: blocks[sign] or [json.dumps(value)] for sign, value in sides.items()}
        old = lines.get("-", [])
        new = lines.get("+", [])
        yield f"{mark}     {path}:"
        for line in list(difflib.unified_diff(old, new, n=2, lineterm=""))[3:]:
            yield "        ..." if line.startswith("@@") else f"{line[0]}       {line[1:]}"


def _block(value: Json) -> list[str]:
    """Returns the lines of a value, or none if the value fits on the line of its path."""
    if isinstance(value, str):
        return value.split("\n") if "\n" in value else []
    if value and isinstance(value, dict | list):
        return write_documents([value]).rstrip("\n").split("\n")
    return []


def note_lines(plan: Object) -> list[str]:
    lines = list(plan["notes"][:_MOST_NOTES])
    if more := len(plan["notes"]) - len(lines):
        lines.append(f"and {more:,} more")
    return lines


def markdown(plan: Object, limit: int = COMMENT_BYTES) -> str:
    """Returns the plan as a comment that is shortened to fit in `limit` bytes.

    Only our own words stand outside a code block, so no name or value can format, link or mention.
    """
    parts = [f"### reconciler plan\n\n{headline(plan)}\n"]
    errors = [line for error in plan["errors"] for line in error.splitlines()]
    for title, lines in (("Errors", errors), ("Configuration", note_lines(plan))):
        if lines:
            parts.append(f"**{title}**\n\n{_fenced(lines, limit // 8)}")
    room = limit - sum(len(part.encode()) + 1 for part in parts) - 200
    bundles = sorted(plan["bundles"], key=_urgency)
    sections = [_fenced(list(bundle_lines(bundle)), limit * 2) for bundle in bundles]
    abridged = sum(len(section.encode()) + 1 for section in sections) > room
    if abridged:
        share = max(limit // 30, room // len(bundles) - 1)
        for index, bundle in enumerate(bundles):
            if len(sections[index].encode()) > share:
                sections[index] = _fenced(list(bundle_lines(bundle, fields=False)), share)
    shown = []
    for section in sections:
        room -= len(section.encode()) + 1
        if room < 0:
            break
        shown.append(section)
    if abridged:
        omitted = len(bundles) - len(shown)
        left_out = f" {counted(omitted, 'bundle')} left out." if omitted else ""
        shown.append(f"Shortened to fit a comment.{left_out} Run `reconciler plan` for all of it.\n")
    return "\n".join([*parts, *shown])


def _urgency(bundle: Object) -> int:
    """Returns a sort key that puts the bundles that delete first, so that they are the last to be left out."""
    actions = [change["action"] for group in bundle["groups"] for change in group["changes"]]
    return min((_URGENCY.get(action, 1) for action in actions), default=1)


def _fenced(lines: Sequence[str], limit: int) -> str:
    """Returns a code block of at most `limit` bytes, in which no line can close the fence."""
    kept: list[str] = []
    room = limit - 60
    for line in lines:
        if len(line) > _LINE_LENGTH:
            line = f"{line[:_LINE_LENGTH]}..."
        line = printable(line).replace("\n", "\\n")
        line = re.sub(r"^(?=\s*`)", "> ", line)
        room -= len(line.encode()) + 1
        if room < 0:
            kept.append(f"... and {counted(len(lines) - len(kept), 'more line')}")
            break
        kept.append(line)
    return "\n".join(["```diff", *kept, "```", ""])
