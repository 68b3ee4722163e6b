"""Operators' decisions, sent to the running daemon."""

import contextlib
import sys
from argparse import Namespace

from reconciler.cli import output
from reconciler.cli.remote import ask
from reconciler.cli.status import selected
from reconciler.model.errors import ReconcilerError


def approve(args: Namespace) -> int:
    """Sends the ids of what it has shown, so that nothing held in the meantime is covered."""
    targets = selected(args, ask(args, "/api/status")["targets"])
    if args.id:
        targets = [target | {"held": [h for h in target["held"] if h["id"] in args.id]} for target in targets]
    with contextlib.redirect_stdout(sys.stderr if args.output == "json" else sys.stdout):
        ids = output.print_held(targets)
        if missing := set(args.id) - set(ids):
            raise ReconcilerError(f"nothing is held with the id {min(missing)}; see `reconciler status`")
        if ids:
            output.confirm(f"Approve these {len(ids)}?", assumed=args.yes)
    answer = ask(args, "/api/approve", {"ids": ids})
    if args.output == "json":
        output.print_json(answer)
    else:
        print(f"Approved {len(answer['approved'])} of {len(ids)}." if ids else "Nothing is held.")
    return int(len(answer["approved"]) < len(ids))
