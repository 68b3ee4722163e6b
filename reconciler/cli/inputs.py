"""Turns parsed arguments into the controllers' inputs, and runs a command in an event loop."""

import contextlib
import gc
import resource
import sys
from argparse import Namespace
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

from reconciler.api.errors import UsageError
from reconciler.cli.arguments import labels
from reconciler.config.inputs import Inputs

T = TypeVar("T")


def inputs_from(args: Namespace) -> Inputs:
    source = getattr(args, "source", None)
    if hasattr(args, "source") and bool(source) == bool(args.config):
        raise UsageError("give either SOURCE (a Git URL or a folder) or --config")
    if args.config and getattr(args, "name", None):
        raise UsageError("--name goes with a SOURCE; with --config, each GitRepo has its own")
    if args.git_secret and args.git_token_file:
        raise UsageError("give either --git-secret or --git-token-file")
    if args.config and getattr(args, "format", None):
        raise UsageError("--format goes with a SOURCE; with --config, set spec.format in each GitRepo")
    return Inputs(
        state_dir=args.state_dir,
        source=source or "",
        config=args.config or "",
        branch=args.branch or "",
        revision=args.revision or "",
        format=getattr(args, "format", None) or "",
        paths=args.path,
        name=getattr(args, "name", None) or "",
        namespace=args.namespace or "",
        labels=labels(args.label),
        git_secret=args.git_secret,
        git_username=args.git_username or "",
        git_token_file=args.git_token_file,
        ssh_key_file=args.ssh_key_file,
        known_hosts=args.known_hosts,
        ca_file=args.ca_file,
        age_key_file=args.age_key_file,
        webhook_secret_file=getattr(args, "webhook_secret_file", None),
        kubeconfig=args.kubeconfig or "",
        context=args.context or "",
        clusters=args.cluster,
        bundles=getattr(args, "bundle", ()),
    )


def execute(work: Coroutine[Any, Any, T]) -> T:
    """Tunes the process's limits and garbage collector, and runs `work` to its end."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each watch is a connection.
    gc.freeze()  # Everything that has been imported stays.
    sys.setswitchinterval(0.001)  # After each system call, a repair waits this long for a rendering thread.
    try:
        return uvloop.run(work)
    finally:
        gc.freeze()  # Spares the exit a last pass over everything.
