"""The commands that need neither a repository nor a cluster of the user's."""

import json
import sys
from argparse import Namespace
from pathlib import Path


def interpret(args: Namespace) -> int:
    from reconciler.cli.interpret import run

    return run(args.operation, args.file, [Path(path) for path in args.interpreters])


def demo(args: Namespace) -> int:
    from reconciler.sandbox.demo import run_demo

    return run_demo(stay=args.stay or (sys.stdin.isatty() and not args.exit))


def tools(args: Namespace) -> int:
    from reconciler.runtime.installer import install_renderers

    print(f"helm, kustomize and sops are in {install_renderers()}, where reconciler finds them.")
    return 0


def schema(args: Namespace) -> int:
    from reconciler.config import schemas

    print(json.dumps(getattr(schemas, args.document)(), indent=1, sort_keys=True))
    return 0
