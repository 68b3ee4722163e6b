import contextlib
import os
import pty
import re
import subprocess
import termios

from reconciler.sandbox.daemon import COMMAND
from tests.support import objects as o


def test_sync_on_a_terminal_shows_a_bar_that_log_lines_do_not_run_into(server, namespace, repo, environment):
    repo.commit({"all.yaml": [o.config_map(f"map-{n}") for n in range(20)]})
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [*COMMAND, "sync", repo.url, "--namespace", namespace]
    shown = b""
    with subprocess.Popen(command, env=environment(), stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        with contextlib.suppress(OSError), os.fdopen(screen, "rb", buffering=0) as stream:
            while chunk := stream.read(4096):
                shown += chunk

    assert process.returncode == 0
    assert b"\rapplying:" in shown
    assert re.search(rb"\r[\d:]{8} info +repository repo is at", shown)
    assert re.search(rb"\rBUNDLE +CLUSTER", shown)
