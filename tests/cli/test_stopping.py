"""The daemon ends cleanly, and logs no error that needs no action."""

import asyncio
import subprocess
import sys
from unittest.mock import Mock

import pytest

from reconciler.server.run import report_loop_error

SIGNAL_WHILE_IMPORTING = """
import os, signal, sys
from reconciler.cli.main import main

def hook(event, arguments):
    if event == "import" and arguments[0] == "uvloop":
        os.kill(os.getpid(), signal.SIGTERM)

sys.addaudithook(hook)
main(["run"])
"""


@pytest.mark.slow
def test_run_ends_with_zero_on_a_signal_during_its_imports():
    assert subprocess.run([sys.executable, "-c", SIGNAL_WHILE_IMPORTING]).returncode == 0


@pytest.mark.parametrize(
    ("kind", "error", "logged"),
    [
        (asyncio.Future, ConnectionResetError(), False),
        (asyncio.Future, ValueError(), True),
        (asyncio.Task, ConnectionResetError(), True),
    ],
)
def test_only_an_unread_reset_is_left_out_of_the_log(kind, error, logged):
    loop = Mock()
    report_loop_error(loop, {"future": Mock(spec=kind), "exception": error})
    assert loop.default_exception_handler.called == logged
